#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"

namespace drv_gpu_lib {

/// PyTorch's allocator calls, on one manager for each device. Thread-safe. A stream that was
/// allocated on must outlive it.
class TorchPlugin {
public:
    using OpenBackend = std::function<std::shared_ptr<IBackend>(int device)>;

    /// `open` is called at a device's first use, with the plug-in's lock held.
    explicit TorchPlugin(OpenBackend open) : open_(std::move(open)) {}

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
        return devices_.emplace(index, Device{DrvGPU(open_(index)), {}}).first->second;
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

    OpenBackend open_;
    std::mutex mutex_;
    std::map<int, Device> devices_;
    std::unordered_map<void*, std::vector<void*>> recorded_;
};

}  // namespace drv_gpu_lib
