// The functions behind torch.cuda.memory.CUDAPluggableAllocator.

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"

namespace drv_gpu_lib {
namespace {

class TorchPlugin {
public:
    /// Never destroyed: PyTorch frees tensors at any point of the exit.
    static TorchPlugin& Get() {
        detail::RequireRunningProcess();
        static auto* const plugin = new TorchPlugin;
        return *plugin;
    }

    void* Allocate(std::size_t bytes, int device, void* handle) {
        std::unique_lock lock(mutex_);
        Device& owner = GetDevice(device);
        const Stream& stream = GetStream(owner, handle);
        lock.unlock();
        // PyTorch keys its blocks by address, so an empty one needs its own too.
        return owner.gpu.GetMemoryManager().Allocate(std::max<std::size_t>(bytes, 1), stream);
    }

    void Free(void* pointer, int device, void* handle) {
        std::unique_lock lock(mutex_);
        Device& owner = GetDevice(device);
        const Stream& own = GetStream(owner, handle);
        const auto recorded = recorded_.extract(pointer);
        std::vector<Stream> others;
        if (recorded) {
            for (void* const other : recorded.mapped()) BorrowRecorded(owner, other, others);
        }
        lock.unlock();
        if (others.empty()) {
            owner.gpu.GetMemoryManager().Free(pointer, own);
            return;
        }
        std::vector<StreamRef> streams(others.begin(), others.end());
        streams.emplace_back(own);
        owner.gpu.GetMemoryManager().FreeAfter(pointer, streams);
    }

    void RecordStream(void* pointer, void* handle) {
        const std::lock_guard lock(mutex_);
        // PyTorch also passes memory that it only borrowed, and that will never be freed here.
        const auto owns = [&](const auto& entry) {
            return entry.second.gpu.GetMemoryManager().Owns(pointer);
        };
        if (std::none_of(devices_.begin(), devices_.end(), owns)) return;
        std::vector<void*>& streams = recorded_[pointer];
        if (std::count(streams.begin(), streams.end(), handle) == 0) streams.push_back(handle);
    }

    void Trim() {
        std::vector<MemoryManager*> managers;
        std::unique_lock lock(mutex_);
        managers.reserve(devices_.size());
        for (const auto& entry : devices_) managers.push_back(&entry.second.gpu.GetMemoryManager());
        lock.unlock();
        for (MemoryManager* const memory : managers) memory->Trim();
    }

    MemoryManager& GetManager(int device) {
        const std::lock_guard lock(mutex_);
        return GetDevice(device).gpu.GetMemoryManager();
    }

private:
    struct Device {
        DrvGPU gpu;
        /// Those that were allocated on. PyTorch never destroys its own, so each is borrowed for
        /// good, which is the fast path.
        std::unordered_map<void*, Stream> streams;
    };

    Device& GetDevice(int index) {
        const auto known = devices_.find(index);
        if (known != devices_.end()) return known->second;
        return devices_.emplace(index, Device{DrvGPU(CreateBackend(BackendType::CUDA, index)), {}})
            .first->second;
    }

    static const Stream& GetStream(Device& device, void* handle) {
        const auto known = device.streams.find(handle);
        if (known != device.streams.end()) return known->second;
        return device.streams.emplace(handle, Stream::Borrow(device.gpu.GetBackend(), handle))
            .first->second;
    }

    /// Only for one free, since the owner of an ExternalStream may destroy it after that. After a
    /// copy between devices the stream may be another's, and 0 is the default stream of any of
    /// them.
    void BorrowRecorded(Device& likely, void* handle, std::vector<Stream>& streams) {
        const auto borrow = [&](Device& device) {
            streams.push_back(Stream::Borrow(device.gpu.GetBackend(), handle));
        };
        if (handle == nullptr) {
            for (auto& entry : devices_) borrow(entry.second);
            return;
        }
        for (auto& entry : devices_) {
            if (&entry.second != &likely && detail::Succeeds([&] { borrow(entry.second); })) return;
        }
        borrow(likely);
    }

    std::mutex mutex_;
    std::map<int, Device> devices_;
    std::unordered_map<void*, std::vector<void*>> recorded_;
};

}  // namespace
}  // namespace drv_gpu_lib

using drv_gpu_lib::TorchPlugin;
using drv_gpu_lib::detail::Attempt;

extern "C" {

/// Throws on failure: PyTorch does not check for null, and turns the exception into a Python one.
void* DrvGpuTorchAllocate(std::size_t bytes, int device, void* stream) {
    return TorchPlugin::Get().Allocate(bytes, device, stream);
}

void DrvGpuTorchFree(void* pointer, std::size_t /*bytes*/, int device, void* stream) noexcept {
    if (drv_gpu_lib::detail::IsProcessHalted()) return;
    Attempt("freeing a tensor", [&] { TorchPlugin::Get().Free(pointer, device, stream); });
}

void DrvGpuTorchRecordStream(void* pointer, void* stream) {
    TorchPlugin::Get().RecordStream(pointer, stream);
}

void DrvGpuTorchTrim() {
    TorchPlugin::Get().Trim();
}

/// JSON, valid until this thread's next call; or null, after a message to the error handler.
const char* DrvGpuTorchStatistics(int device, bool reset) noexcept {
    thread_local std::string json;
    const bool read = Attempt("reading statistics", [&] {
        drv_gpu_lib::MemoryManager& memory = TorchPlugin::Get().GetManager(device);
        json = ToJson(memory.GetSnapshot());
        if (reset) memory.ResetStatistics();
    });
    return read ? json.c_str() : nullptr;
}

}  // extern "C"
