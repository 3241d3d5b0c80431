#include "tools/trace/address_backend.hpp"

#include "DrvGPU/core/errors.hpp"

namespace drv_gpu_lib::tools {
namespace {

class PastEvent final : public IEvent {
public:
    bool Query() override { return true; }
    void Wait() override {}
    double GetSecondsSince(IEvent& /*start*/) override {
        throw InvalidArgument("a device of addresses keeps no time");
    }
};

class IdleQueue final : public IQueue {
public:
    explicit IdleQueue(void* handle) noexcept : handle_(handle) {}

    [[nodiscard]] void* GetNative() const noexcept override { return handle_; }
    void Copy(const Region& /*dst*/, const Region& /*src*/, std::size_t /*bytes*/) override {
        throw Unsupported("a device of addresses has no bytes to copy");
    }
    void Fill(const Region& /*dst*/, std::size_t /*bytes*/, std::uint32_t /*pattern*/,
              std::size_t /*pattern_bytes*/) override {
        throw Unsupported("a device of addresses has no bytes to fill");
    }
    std::shared_ptr<IEvent> Record(bool /*timed*/) override { return past_; }
    bool Await(IEvent& /*event*/) override { return true; }
    void Finish() override {}
    bool IsIdle() override { return true; }

private:
    void* handle_;
    std::shared_ptr<IEvent> past_ = std::make_shared<PastEvent>();
};

}  // namespace

AddressBackend::AddressBackend(std::size_t total_memory) {
    info_.name = "addresses only";
    info_.total_memory = info_.max_allocation = total_memory;
    info_.memory_types = {MemoryType::Device, MemoryType::Shared, MemoryType::SVM,
                          MemoryType::Unified};
    info_.sharing.coarse_grain = info_.sharing.fine_grain = true;
}

std::vector<AddressRange> AddressBackend::ListHeld(Side side) const {
    std::vector<AddressRange> ranges;
    for (const auto& [begin, bytes] : (*held_)[side].ranges) {
        if (!ranges.empty() && ranges.back().begin + ranges.back().bytes == begin) {
            ranges.back().bytes += bytes;
        } else {
            ranges.push_back({begin, bytes});
        }
    }
    return ranges;
}

Allocation AddressBackend::ReserveAddresses(std::size_t bytes) {
    // A page is left out after each, so that two allocations never look like one range.
    const std::size_t step = detail::AlignUp(bytes, GetPageSize()) + GetPageSize();
    std::uintptr_t end = 0;
    if (__builtin_add_overflow(next_address_, step, &end))
        throw OutOfMemory("no addresses are left");
    void* const address = reinterpret_cast<void*>(next_address_);
    next_address_ = end;
    return {{address}, bytes, nullptr};
}

Allocation AddressBackend::CommitPages(void* address, std::size_t bytes) {
    return Hold(Side::Device, reinterpret_cast<std::uintptr_t>(address), bytes);
}

Allocation AddressBackend::Hold(Side side, std::uintptr_t begin, std::size_t bytes) {
    const std::shared_ptr<Held> held(held_, &(*held_)[side]);
    held->ranges.emplace(begin, bytes);
    held->bytes += bytes;
    const auto release = [held, begin, bytes](void* /*address*/) {
        held->ranges.erase(begin);
        held->bytes -= bytes;
    };
    void* const address = reinterpret_cast<void*>(begin);
    return {{address}, bytes, std::shared_ptr<void>(address, release)};
}

Allocation AddressBackend::AllocateFromDriver(const AllocationRequest& request) {
    const std::size_t slack = request.alignment > GetPageSize() ? request.alignment : 0;
    const auto begin =
        reinterpret_cast<std::uintptr_t>(ReserveAddresses(request.size + slack).block.pointer);
    return Hold(GetSide(request.type), detail::AlignUp(begin, request.alignment), request.size);
}

std::shared_ptr<IQueue> AddressBackend::OpenDefaultQueue() {
    return BorrowQueue(nullptr);
}

std::shared_ptr<IQueue> AddressBackend::CreateQueue(bool /*timed*/) {
    return BorrowQueue(reinterpret_cast<void*>(++last_queue_));
}

std::shared_ptr<IQueue> AddressBackend::BorrowQueue(void* native) {
    return std::make_shared<IdleQueue>(native);
}

}  // namespace drv_gpu_lib::tools
