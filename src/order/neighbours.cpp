#include "src/order/neighbours.hpp"

#include <algorithm>
#include <mutex>

#include "DrvGPU/core/errors.hpp"
#include "src/system/text.hpp"

namespace drv_gpu_lib::detail {
namespace {

struct Holder {
    const void* context;
    std::string pci_address;
    std::weak_ptr<IMemoryHolder> holder;
};

struct Holders {
    std::mutex mutex;
    std::vector<Holder> all;
};

/// Never destroyed: static objects may allocate at exit.
Holders& GetHolders() {
    static auto* const holders = new Holders;
    return *holders;
}

/// Drivers differ in the case of the address, and in the width of its domain.
std::string GetPciAddress(const IBackend& backend) {
    const std::string address = ToLower(backend.GetDeviceInfo().pci_address);
    return address.substr(std::min(address.find_first_not_of('0'), address.size()));
}

}  // namespace

void Neighbours::Register(const IBackend& backend, const std::shared_ptr<IMemoryHolder>& holder) {
    Holders& holders = GetHolders();
    const std::lock_guard lock(holders.mutex);
    std::vector<Holder>& all = holders.all;
    if (all.size() == all.capacity()) {
        all.erase(std::remove_if(all.begin(), all.end(),
                                 [](const Holder& known) { return known.holder.expired(); }),
                  all.end());
    }
    all.push_back({backend.GetNativeContext(), GetPciAddress(backend), holder});
}

Neighbours::Neighbours(const IBackend& backend, const IMemoryHolder* self) : self_(self) {
    const std::string address = GetPciAddress(backend);
    Holders& holders = GetHolders();
    const std::lock_guard lock(holders.mutex);
    holders_.reserve(holders.all.size());
    for (const Holder& known : holders.all) {
        const bool same = address.empty() || known.pci_address.empty()
                              ? known.context == backend.GetNativeContext()
                              : known.pci_address == address;
        auto holder = same ? known.holder.lock() : nullptr;
        if (holder && holder.get() != self) holders_.push_back(std::move(holder));
    }
}

void Neighbours::ReleaseIdle(bool wait) const noexcept {
    // A neighbour's fault is not the caller's, and its own next call will report it.
    for (const auto& holder : holders_) Succeeds([&] { holder->ReleaseIdle(wait); });
}

std::string Neighbours::Describe() const {
    constexpr std::size_t kMostNamed = 8;
    std::string text;
    std::size_t count = 0;
    for (const auto& holder : holders_) {
        const std::string holding = holder->DescribeHolding();
        if (holding.empty() || ++count > kMostNamed) continue;
        text += (self_ == nullptr ? " A " : " Another ") + holding;
    }
    if (count > kMostNamed) text += " So do " + std::to_string(count - kMostNamed) + " more.";
    return text;
}

}  // namespace drv_gpu_lib::detail
