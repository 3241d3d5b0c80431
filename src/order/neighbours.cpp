#include "src/order/neighbours.hpp"

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <unordered_map>

#include "DrvGPU/core/errors.hpp"
#include "src/system/text.hpp"

namespace drv_gpu_lib::detail {

struct Neighbours::Entry {
    std::uint64_t serial;
    const void* context;
    std::string pci_address;
    /// These two need the mutex.
    std::weak_ptr<IMemoryHolder> holder;
    unsigned visits = 0;
};

namespace {

struct Holders {
    std::mutex mutex;
    std::condition_variable visit_ended;
    std::unordered_map<const IMemoryHolder*, std::shared_ptr<Neighbours::Entry>> all;
    std::uint64_t registered = 0;
};

/// A visit runs deferred releases, and those can run any destructor.
thread_local unsigned own_visits = 0;

/// Never destroyed: static objects may allocate at exit.
Holders& GetHolders() {
    static auto* const holders = new Holders;
    return *holders;
}

/// Calls `use(holder)`, unless that has gone. A neighbour's fault is not the caller's, and its own
/// next call will report it.
template <typename Use>
void Visit(Neighbours::Entry& entry, Use use) noexcept {
    Holders& holders = GetHolders();
    std::unique_lock lock(holders.mutex);
    std::shared_ptr<IMemoryHolder> holder = entry.holder.lock();
    if (!holder) return;
    ++entry.visits;
    lock.unlock();
    ++own_visits;
    Succeeds([&] { use(*holder); });
    holder.reset();
    --own_visits;
    lock.lock();
    --entry.visits;
    holders.visit_ended.notify_all();
}

}  // namespace

std::string GetPciAddress(const DeviceInfo& device) {
    const std::string address = ToLower(device.pci_address);
    return address.substr(std::min(address.find_first_not_of('0'), address.size()));
}

void Neighbours::Register(const IBackend& backend, const std::shared_ptr<IMemoryHolder>& holder) {
    Holders& holders = GetHolders();
    const std::lock_guard lock(holders.mutex);
    holders.all[holder.get()] =
        std::make_shared<Entry>(Entry{holders.registered++, backend.GetNativeContext(),
                                      GetPciAddress(backend.GetDeviceInfo()), holder});
}

void Neighbours::Unregister(const IMemoryHolder& holder) noexcept {
    Holders& holders = GetHolders();
    std::unique_lock lock(holders.mutex);
    const auto node = holders.all.extract(&holder);
    if (node.empty()) return;
    Entry& entry = *node.mapped();
    entry.holder.reset();
    if (own_visits == 0) holders.visit_ended.wait(lock, [&] { return entry.visits == 0; });
}

Neighbours::Neighbours(const IBackend& backend, const IMemoryHolder* self) : self_(self) {
    const std::string address = GetPciAddress(backend.GetDeviceInfo());
    Holders& holders = GetHolders();
    const std::lock_guard lock(holders.mutex);
    for (const auto& [holder, entry] : holders.all) {
        const bool same = address.empty() || entry->pci_address.empty()
                              ? entry->context == backend.GetNativeContext()
                              : entry->pci_address == address;
        if (same && holder != self) entries_.push_back(entry);
    }
    std::sort(entries_.begin(), entries_.end(),
              [](const auto& a, const auto& b) { return a->serial < b->serial; });
}

void Neighbours::ReleaseIdle(bool wait) const noexcept {
    for (const auto& entry : entries_) {
        Visit(*entry, [&](IMemoryHolder& holder) { holder.ReleaseIdle(wait); });
    }
}

std::string Neighbours::Describe() const {
    constexpr std::size_t kMostNamed = 8;
    std::string text;
    std::size_t count = 0;
    for (const auto& entry : entries_) {
        Visit(*entry, [&](IMemoryHolder& holder) {
            const std::string holding = holder.DescribeHolding();
            if (holding.empty() || ++count > kMostNamed) return;
            text += (self_ == nullptr ? " A " : " Another ") + holding;
        });
    }
    if (count > kMostNamed) text += " So do " + std::to_string(count - kMostNamed) + " more.";
    return text;
}

}  // namespace drv_gpu_lib::detail
