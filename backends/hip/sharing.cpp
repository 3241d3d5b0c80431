// HipDriver: memory and events for other processes.

#include <utility>

#include "backends/hip/driver.hpp"
#include "backends/release.hpp"

namespace drv_gpu_lib::detail {

SharedAllocation HipDriver::AllocateShareable(std::size_t bytes) {
    std::shared_ptr<void> owner =
        Own(Allocate(Space::Device, bytes, false),
            [self = shared_from_this()](void* dying) { self->Free(Space::Device, dying); });
    void* const pointer = owner.get();
    hipIpcMemHandle_t handle{};
    Call("hipIpcGetMemHandle", bytes, api_.IpcGetMemHandle, &handle, pointer);
    return {{{pointer}, bytes, std::move(owner)},
            {SharedKind::Hip, bytes, -1, CastBits<IpcHandle>(handle)}};
}

SharedAllocation HipDriver::OpenShared(const SharedPages& pages) {
    const auto handle = CastBits<hipIpcMemHandle_t>(pages.handle);
    void* pointer = nullptr;
    // The one flag that it takes is 0 in the first releases of ROCm 5, and 1 everywhere else.
    hipError_t result = Try(api_.IpcOpenMemHandle, &pointer, handle, 1U);
    if (result == hipErrorInvalidValue && !IsAtLeast(6, 0))
        result = Try(api_.IpcOpenMemHandle, &pointer, handle, 0U);
    Check(result, "hipIpcOpenMemHandle", pages.size);
    std::shared_ptr<void> owner = Own(pointer, [self = shared_from_this()](void* dying) {
        self->Release("hipIpcCloseMemHandle", self->api_.IpcCloseMemHandle, dying);
    });

    hipDeviceptr_t base{};
    std::size_t size = 0;
    Call("hipMemGetAddressRange", 0, api_.MemGetAddressRange, &base, &size,
         CastBits<hipDeviceptr_t>(pointer));
    size -= CastBits<std::uintptr_t>(pointer) - CastBits<std::uintptr_t>(base);
    return {{{pointer}, size, std::move(owner)}, {SharedKind::Hip, size, -1, pages.handle}};
}

void* HipDriver::CreateIpcEvent() {
    hipEvent_t event = nullptr;
    Call("hipEventCreateWithFlags", 0, api_.EventCreateWithFlags, &event,
         unsigned{hipEventInterprocess | hipEventDisableTiming});
    return event;
}

IpcHandle HipDriver::GetIpcHandle(void* event) {
    hipIpcEventHandle_t handle{};
    Call("hipIpcGetEventHandle", 0, api_.IpcGetEventHandle, &handle, Event(event));
    return CastBits<IpcHandle>(handle);
}

void* HipDriver::OpenIpcEvent(const IpcHandle& handle) {
    hipEvent_t event = nullptr;
    Call("hipIpcOpenEventHandle", 0, api_.IpcOpenEventHandle, &event,
         CastBits<hipIpcEventHandle_t>(handle));
    return event;
}

}  // namespace drv_gpu_lib::detail
