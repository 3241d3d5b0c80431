#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"

namespace drv_gpu_lib {
namespace {

/// Never destroyed: the libraries that use these devices free memory at any point of the exit.
struct SharedDevices {
    static SharedDevices& Get() {
        detail::RequireRunningProcess();
        static auto* const shared = new SharedDevices;
        return *shared;
    }

    bool Relieve(MemoryManager& memory) {
        std::unique_lock lock(mutex);
        const auto all = reliefs;
        lock.unlock();
        bool freed = false;
        for (const auto& relieve : all) freed = relieve(memory) || freed;
        return freed;
    }

    std::mutex mutex;
    std::map<std::pair<BackendType, int>, DrvGPU> devices;
    std::vector<std::function<bool(MemoryManager&)>> reliefs;
};

}  // namespace

DrvGPU& GetSharedDevice(BackendType type, int device_index) {
    SharedDevices& shared = SharedDevices::Get();
    const std::pair key(type == BackendType::AUTO ? ProbeBackend(type).type : type, device_index);
    std::unique_lock lock(shared.mutex);
    auto known = shared.devices.find(key);
    if (known == shared.devices.end()) {
        MemoryOptions options;
        options.on_out_of_memory = [&shared, key](const Shortage& /*shortage*/) {
            return shared.Relieve(GetSharedDevice(key.first, key.second).GetMemoryManager());
        };
        known = shared.devices.try_emplace(key, key.first, key.second, std::move(options)).first;
    }
    lock.unlock();
    known->second.Initialize();
    return known->second;
}

void detail::OnSharedShortage(std::function<bool(MemoryManager&)> relieve) {
    SharedDevices& shared = SharedDevices::Get();
    const std::lock_guard lock(shared.mutex);
    shared.reliefs.push_back(std::move(relieve));
}

}  // namespace drv_gpu_lib
