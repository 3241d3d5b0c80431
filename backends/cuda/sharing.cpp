// CudaDriver: memory and events for other processes.

#include <string>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "backends/cuda/driver.hpp"
#include "backends/cuda/virtual_memory.hpp"
#include "src/system/keep_together.hpp"
#include "src/system/shared_memory.hpp"

namespace drv_gpu_lib::detail {
namespace {

SharedAllocation WithDescriptor(const Allocation& mapped, Descriptor descriptor) {
    const SharedPages pages{SharedKind::Cuda, mapped.size, descriptor.Get()};
    return {{mapped.block, mapped.size, KeepTogether(std::move(descriptor), mapped.owner)}, pages};
}

}  // namespace

std::size_t CudaDriver::GetSharedPageSize() {
    const CUmemAllocationProp properties = DescribeDevicePages(*this);
    return properties.requestedHandleTypes == kAsDescriptor ? FindPageSize(*this, properties) : 0;
}

SharedAllocation CudaDriver::AllocateShareable(std::size_t bytes) {
    const auto pages = CudaPages::Create(shared_from_this(), bytes, DescribeDevicePages(*this));
    Descriptor descriptor = pages->Export();
    return WithDescriptor(pages->MapAnywhere(), std::move(descriptor));
}

/// The driver cannot be asked for the size of pages, but it maps none at any other.
SharedAllocation CudaDriver::OpenShared(const SharedPages& pages) {
    Descriptor descriptor = Descriptor::Duplicate(pages.descriptor);
    const std::string refusal = description_ + " cannot open the descriptor as shared pages of " +
                                std::to_string(pages.size) + " bytes";
    if (pages.size % GetSharedPageSize() != 0 || pages.size > info_.total_memory)
        throw InvalidArgument(refusal);
    try {
        const Allocation mapped =
            CudaPages::Import(shared_from_this(), pages.size, descriptor.Get())->MapAnywhere();
        return WithDescriptor(mapped, std::move(descriptor));
    } catch (const DeviceError& error) {
        const int code = error.GetCode();
        if (code != CUDA_ERROR_INVALID_VALUE && code != CUDA_ERROR_NOT_SUPPORTED &&
            code != CUDA_ERROR_UNKNOWN)
            throw;
        throw InvalidArgument(refusal + ": " + error.what());
    }
}

void* CudaDriver::CreateIpcEvent() {
    const Scope scope(*this);
    CUevent event = nullptr;
    Check(api_.EventCreate(&event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING),
          "cuEventCreate");
    return event;
}

IpcHandle CudaDriver::GetIpcHandle(void* event) {
    const Scope scope(*this);
    CUipcEventHandle handle{};
    Check(api_.IpcGetEventHandle(&handle, static_cast<CUevent>(event)), "cuIpcGetEventHandle");
    return CastBits<IpcHandle>(handle);
}

void* CudaDriver::OpenIpcEvent(const IpcHandle& handle) {
    const Scope scope(*this);
    CUevent event = nullptr;
    Check(api_.IpcOpenEventHandle(&event, CastBits<CUipcEventHandle>(handle)),
          "cuIpcOpenEventHandle");
    return event;
}

}  // namespace drv_gpu_lib::detail
