// CudaDriver: captures and their graphs.

#include "backends/cuda/driver.hpp"

namespace drv_gpu_lib::detail {

std::optional<GpuCapture> CudaDriver::FindCapture(void* stream) {
    const Scope scope(*this, Scope::Mode::Enqueue);
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t id = 0;
    CUgraph graph = nullptr;
    const CUgraphNode* nodes = nullptr;
    const void* edges = nullptr;
    std::size_t count = 0;
    auto* const native = static_cast<CUstream>(stream);
    const CUresult result =
        api_.StreamGetCaptureInfoAndEdges != nullptr
            ? api_.StreamGetCaptureInfoAndEdges(native, &status, &id, &graph, &nodes, &edges,
                                                &count)
            : api_.StreamGetCaptureInfo(native, &status, &id, &graph, &nodes, &count);
    if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return std::nullopt;
    Check(result, "cuStreamGetCaptureInfo");
    if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return std::nullopt;
    return GpuCapture{graph, {id, std::vector<void*>(nodes, nodes + count)}};
}

/// An edge that lets a kernel start early counts as any other, as its launch does on a stream.
std::vector<void*> CudaDriver::ListDependencies(void* node) {
    const Scope scope(*this);
    return ReadNodes([&](void** data, std::size_t* count) {
        auto* const native = static_cast<CUgraphNode>(node);
        auto* const nodes = reinterpret_cast<CUgraphNode*>(data);
        std::vector<std::uint64_t> edges(*count);
        Check(api_.GraphNodeGetDependenciesAndEdges != nullptr
                  ? api_.GraphNodeGetDependenciesAndEdges(
                        native, nodes, data == nullptr ? nullptr : edges.data(), count)
                  : api_.GraphNodeGetDependencies(native, nodes, count),
              "cuGraphNodeGetDependencies");
    });
}

void CudaDriver::AddDependencies(void* stream, std::vector<void*> nodes) {
    const Scope scope(*this, Scope::Mode::Enqueue);
    Check(api_.StreamUpdateCaptureDependencies(static_cast<CUstream>(stream),
                                               reinterpret_cast<CUgraphNode*>(nodes.data()),
                                               nodes.size(), CU_STREAM_ADD_CAPTURE_DEPENDENCIES),
          "cuStreamUpdateCaptureDependencies");
}

void* CudaDriver::CreateUserObject(void* data, void (*on_end)(void*)) {
    const Scope scope(*this);
    CUuserObject object = nullptr;
    Check(api_.UserObjectCreate(&object, data, on_end, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
          "cuUserObjectCreate");
    return object;
}

void CudaDriver::GiveToGraph(void* graph, void* object) {
    const Scope scope(*this, Scope::Mode::Release);
    auto* const native = static_cast<CUuserObject>(object);
    const CUresult kept = api_.GraphRetainUserObject(static_cast<CUgraph>(graph), native, 1,
                                                     CU_GRAPH_USER_OBJECT_MOVE);
    if (kept != CUDA_SUCCESS) api_.UserObjectRelease(native, 1);
    Check(kept, "cuGraphRetainUserObject");
}

}  // namespace drv_gpu_lib::detail
