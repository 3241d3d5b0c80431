// HipDriver: captures and their graphs.

#include "backends/hip/driver.hpp"

namespace drv_gpu_lib::detail {

std::optional<GpuCapture> HipDriver::FindCapture(void* stream) {
    if (api_.StreamGetCaptureInfo_v2 == nullptr || api_.GraphNodeGetDependencies == nullptr ||
        api_.StreamUpdateCaptureDependencies == nullptr) {
        if (!IsCapturing(stream)) return std::nullopt;
        throw Unsupported("the runtime of " + description_ +
                          " tells too little of a graph capture");
    }
    hipStreamCaptureStatus status = hipStreamCaptureStatusNone;
    unsigned long long id = 0;
    void* graph = nullptr;
    void* const* nodes = nullptr;
    std::size_t count = 0;
    // AMD's runtime refuses the null stream here.
    if (Stream(stream) == nullptr) return std::nullopt;
    Call("hipStreamGetCaptureInfo", 0, api_.StreamGetCaptureInfo_v2, Stream(stream), &status, &id,
         &graph, &nodes, &count);
    if (status != hipStreamCaptureStatusActive) return std::nullopt;
    return GpuCapture{graph, {id, std::vector<void*>(nodes, nodes + count)}};
}

std::vector<void*> HipDriver::ListDependencies(void* node) {
    return ReadNodes([&](void** data, std::size_t* count) {
        Call("hipGraphNodeGetDependencies", 0, api_.GraphNodeGetDependencies, node, data, count);
    });
}

void HipDriver::AddDependencies(void* stream, std::vector<void*> nodes) {
    constexpr unsigned kAdd = 0;
    Call("hipStreamUpdateCaptureDependencies", 0, api_.StreamUpdateCaptureDependencies,
         Stream(stream), nodes.data(), nodes.size(), kAdd);
}

void* HipDriver::CreateUserObject(void* data, void (*on_end)(void*)) {
    constexpr unsigned kNoDestructorSync = 1;
    void* object = nullptr;
    Call("hipUserObjectCreate", 0, api_.UserObjectCreate, &object, data, on_end, 1U,
         kNoDestructorSync);
    return object;
}

void HipDriver::GiveToGraph(void* graph, void* object) {
    constexpr unsigned kMove = 1;
    const HipErrorShield shield(api_);
    const hipError_t kept = api_.GraphRetainUserObject(graph, object, 1U, kMove);
    if (kept != hipSuccess) static_cast<void>(api_.UserObjectRelease(object, 1U));
    Check(kept, "hipGraphRetainUserObject");
}

}  // namespace drv_gpu_lib::detail
