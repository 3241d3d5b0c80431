// What the plug-in's library exports: to abi/, to PyTorch's pluggable hooks, and to ctypes.

#include <string>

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

/// Throws on failure: PyTorch does not check for null, and turns the exception into a Python one.
/// The message starts as its own does, which is how libraries tell that a batch was too large.
void* DrvGpuTorchAllocate(std::size_t bytes, int device, void* stream) {
    try {
        return GetDeviceAllocator().Allocate(bytes, {stream, device}, nullptr, false).pointer;
    } catch (const OutOfMemory& error) {
        throw std::runtime_error(std::string("CUDA out of memory. DrvGPU: ") + error.what());
    }
}

void DrvGpuTorchFree(void* pointer, std::size_t /*bytes*/, int /*device*/,
                     void* /*stream*/) noexcept {
    GetDeviceAllocator().Free(pointer, nullptr);
}

void DrvGpuTorchRecordStream(void* pointer, void* stream) {
    GetDeviceAllocator().RecordStream(pointer,
                                      {stream, StreamName::kUnknownDevice, /*lasting=*/false});
}

void DrvGpuTorchTrim() {
    GetDeviceAllocator().EmptyCache({});
}

void DrvGpuTorchSetFraction(double fraction, int device) {
    GetDeviceAllocator().SetFraction(device, fraction);
}

/// JSON, valid until this thread's next call; or null, after a message to the error handler.
const char* DrvGpuTorchStatistics(int device, bool reset) noexcept {
    thread_local std::string json;
    const bool read = detail::Attempt("reading statistics", [&] {
        MemoryManager& memory = GetAllocators().devices.Get(device);
        json = ToJson(memory.GetSnapshot());
        if (reset) memory.ResetStatistics();
    });
    return read ? json.c_str() : nullptr;
}

/// `pool` may be null.
void DrvGpuTorchUsePool(const std::shared_ptr<MemoryManager>* pool) noexcept {
    Plugin::UseOnThisThread(pool == nullptr ? nullptr : *pool);
}

void DrvGpuTorchKeepFreesForGraphs(bool keep) noexcept {
    Plugin::KeepFreesForGraphs(keep);
}

}  // extern "C"

}  // namespace drv_gpu_lib::pytorch
