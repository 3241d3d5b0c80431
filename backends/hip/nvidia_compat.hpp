#pragma once

// Lets HIP 5's headers for the NVIDIA platform compile against CUDA 13, which removed or changed
// several things that they name. Include it before hip_runtime_api.h. Of what is declared
// here, the backend calls only the two migration overloads.

#include <cuda.h>
#include <cuda_runtime.h>

#if CUDART_VERSION >= 13000
// NOLINTBEGIN(readability-identifier-naming): these are CUDA's names.

inline cudaMemLocation DrvGpuLocationOf(int device) {
    cudaMemLocation location{};
    location.type = device == cudaCpuDeviceId ? cudaMemLocationTypeHost : cudaMemLocationTypeDevice;
    location.id = device == cudaCpuDeviceId ? 0 : device;
    return location;
}

inline cudaError_t cudaMemAdvise(const void* pointer, size_t bytes, cudaMemoryAdvise advice,
                                 int device) {
    return cudaMemAdvise(pointer, bytes, advice, DrvGpuLocationOf(device));
}

inline cudaError_t cudaMemPrefetchAsync(const void* pointer, size_t bytes, int device,
                                        cudaStream_t stream) {
    return cudaMemPrefetchAsync(pointer, bytes, DrvGpuLocationOf(device), 0, stream);
}

CUresult cuCtxCreate(CUcontext* context, unsigned flags, CUdevice device);

template <class T, int dimensions, cudaTextureReadMode mode>
struct texture;
struct textureReference;
struct cudaLaunchParams;
cudaError_t cudaBindTexture(...);
cudaError_t cudaBindTexture2D(...);
cudaError_t cudaGetTextureAlignmentOffset(...);
cudaError_t cudaLaunchCooperativeKernelMultiDevice(...);
inline constexpr cudaDeviceAttr cudaDevAttrCooperativeMultiDeviceLaunch =
    cudaDevAttrCooperativeLaunch;

/// cudaDeviceProp with the five fields that CUDA 13 dropped; they read as 0.
struct DrvGpuDeviceProp : cudaDeviceProp {
    int clockRate = 0;
    int memoryClockRate = 0;
    int computeMode = 0;
    int cooperativeMultiDeviceLaunch = 0;
    int kernelExecTimeoutEnabled = 0;
};
#define cudaDeviceProp DrvGpuDeviceProp

// NOLINTEND(readability-identifier-naming)
#endif
