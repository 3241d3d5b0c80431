// What the plug-in's library exports: to abi/, and to ctypes.

#include "python/torch/pinned.hpp"
#include "python/torch/plugin.hpp"

namespace drv_gpu_lib::pytorch {
namespace {

struct Allocators {
    Devices devices{[](int device) -> MemoryManager& {
        return GetSharedDevice(BackendType::CUDA, device).GetMemoryManager();
    }};
    Plugin plugin{devices};
    Pinned pinned{devices};
};

Allocators& GetAllocators() {
    static Allocators* const allocators = [] {
        auto* const made = new Allocators;
        detail::OnSharedShortage([made](MemoryManager& memory) {
            const bool pinned = made->pinned.Relieve();
            return made->plugin.Relieve(memory) || pinned;
        });
        return made;
    }();
    return *allocators;
}

}  // namespace

IDeviceAllocator& GetDeviceAllocator() {
    return GetAllocators().plugin;
}

IPinnedAllocator& GetPinnedAllocator() {
    return GetAllocators().pinned;
}

extern "C" {

/// 0 after a message to the error handler.
Scope DrvGpuTorchOpenScope(const std::shared_ptr<MemoryPool>* pool) noexcept {
    Scope scope = 0;
    detail::Attempt("use_pool", [&] { scope = GetAllocators().plugin.OpenScope(*pool); });
    return scope;
}

void DrvGpuTorchCloseScope(Scope scope) noexcept {
    if (detail::IsProcessHalted()) return;
    detail::Attempt("use_pool", [&] { GetAllocators().plugin.CloseScope(scope); });
}

void DrvGpuTorchKeepFreesForGraphs(bool keep) noexcept {
    Plugin::KeepFreesForGraphs(keep);
}

}  // extern "C"

}  // namespace drv_gpu_lib::pytorch
