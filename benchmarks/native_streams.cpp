#include "benchmarks/native_streams.hpp"

#include "DrvGPU/core/errors.hpp"

#ifdef DRVGPU_CUDA_PEERS
#include "benchmarks/cuda_check.hpp"
#endif
#ifdef DRVGPU_HAS_OPENCL
#include <CL/cl.h>
#include <dlfcn.h>
#endif

namespace drv_gpu_lib::benchmarks {
namespace {

/// The CPU backend has no vendor, and takes any address as the name of a stream.
tools::StreamHandle MakeCpuStream() {
    return {std::make_shared<char>(), [](void* /*stream*/) {}};
}

#ifdef DRVGPU_CUDA_PEERS
tools::StreamHandle MakeCudaStream() {
    cudaStream_t stream = nullptr;
    CheckRuntime(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return {std::shared_ptr<CUstream_st>(stream, cudaStreamDestroy), [](void* handle) {
                CheckRuntime(cudaStreamSynchronize(static_cast<cudaStream_t>(handle)));
            }};
}
#endif

#ifdef DRVGPU_HAS_OPENCL
/// The loader is not linked, so that the benchmarks start on a machine that has none.
template <typename Function>
Function* FindInClLoader(const char* name) {
    static void* const loader = dlopen("libOpenCL.so.1", RTLD_NOW);
    void* const function = loader == nullptr ? nullptr : dlsym(loader, name);
    if (function == nullptr) throw Unsupported(std::string("the OpenCL loader has no ") + name);
    return reinterpret_cast<Function*>(function);
}

tools::StreamHandle MakeClQueue(IBackend& backend) {
    auto* const create = FindInClLoader<decltype(clCreateCommandQueue)>("clCreateCommandQueue");
    auto* const release = FindInClLoader<decltype(clReleaseCommandQueue)>("clReleaseCommandQueue");
    auto* const finish = FindInClLoader<decltype(clFinish)>("clFinish");
    cl_int created = CL_SUCCESS;
    cl_command_queue queue =
        create(static_cast<cl_context>(backend.GetNativeContext()),
               static_cast<cl_device_id>(backend.GetNativeDevice()), 0, &created);
    if (created != CL_SUCCESS) throw DeviceError("clCreateCommandQueue failed", created);
    return {std::shared_ptr<_cl_command_queue>(queue, release), [finish](void* handle) {
                const cl_int finished = finish(static_cast<cl_command_queue>(handle));
                if (finished != CL_SUCCESS) throw DeviceError("clFinish failed", finished);
            }};
}
#endif

}  // namespace

std::function<tools::StreamHandle()> FindNativeStreamMaker(IBackend& backend) {
    const BackendType type = backend.GetType();
#ifdef DRVGPU_CUDA_PEERS
    if (type == BackendType::CUDA) return MakeCudaStream;
#ifdef DRVGPU_HIP_ON_NVIDIA
    if (type == BackendType::ROCm) return MakeCudaStream;
#endif
#endif
#ifdef DRVGPU_HAS_OPENCL
    if (type == BackendType::OPENCL) return [&backend] { return MakeClQueue(backend); };
#endif
    return type == BackendType::CPU ? MakeCpuStream : nullptr;
}

}  // namespace drv_gpu_lib::benchmarks
