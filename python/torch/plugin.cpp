// The functions behind torch.cuda.memory.CUDAPluggableAllocator.

#include "python/torch/plugin.hpp"

#include <string>

namespace drv_gpu_lib {
namespace {

/// Never destroyed: PyTorch frees tensors at any point of the exit.
TorchPlugin& GetPlugin() {
    detail::RequireRunningProcess();
    static auto* const plugin =
        new TorchPlugin([](int device) { return CreateBackend(BackendType::CUDA, device); });
    return *plugin;
}

}  // namespace
}  // namespace drv_gpu_lib

using drv_gpu_lib::GetPlugin;
using drv_gpu_lib::detail::Attempt;

extern "C" {

/// Throws on failure: PyTorch does not check for null, and turns the exception into a Python one.
void* DrvGpuTorchAllocate(std::size_t bytes, int device, void* stream) {
    return GetPlugin().Allocate(bytes, device, stream);
}

void DrvGpuTorchFree(void* pointer, std::size_t /*bytes*/, int device, void* stream) noexcept {
    if (drv_gpu_lib::detail::IsProcessHalted()) return;
    Attempt("freeing a tensor", [&] { GetPlugin().Free(pointer, device, stream); });
}

void DrvGpuTorchRecordStream(void* pointer, void* stream) {
    GetPlugin().RecordStream(pointer, stream);
}

void DrvGpuTorchTrim() {
    GetPlugin().Trim();
}

/// JSON, valid until this thread's next call; or null, after a message to the error handler.
const char* DrvGpuTorchStatistics(int device, bool reset) noexcept {
    thread_local std::string json;
    const bool read = Attempt("reading statistics", [&] {
        drv_gpu_lib::MemoryManager& memory = GetPlugin().GetManager(device);
        json = ToJson(memory.GetSnapshot());
        if (reset) memory.ResetStatistics();
    });
    return read ? json.c_str() : nullptr;
}

}  // extern "C"
