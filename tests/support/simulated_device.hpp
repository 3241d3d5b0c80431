#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/detail/core/traits.hpp"

// A backend of the kind that a user could write, with addresses and no memory. Its streams finish
// their work late and at random. Vector clocks say what is *known* to come before what, so a
// missing wait is caught even when the timing happened to be kind. For one thread.

namespace drv_gpu_lib::test {

/// For each stream, how many of its commands are covered.
using Clock = std::map<std::size_t, std::uint64_t>;

inline void Merge(Clock& into, const Clock& other) {
    for (const auto& [stream, count] : other) into[stream] = std::max(into[stream], count);
}

[[nodiscard]] inline bool Covers(const Clock& later, const Clock& earlier) {
    return std::all_of(earlier.begin(), earlier.end(), [&](const auto& entry) {
        const auto known = later.find(entry.first);
        return entry.second <= (known == later.end() ? 0 : known->second);
    });
}

class SimulatedWorld {
public:
    explicit SimulatedWorld(unsigned seed) : random(seed) {}

    /// A new stream behind `handle`, which may have named another before.
    void OpenStream(void* handle) {
        handles_[handle] = streams_.size();
        streams_.emplace_back();
    }
    [[nodiscard]] std::size_t GetStreamId(void* handle) {
        if (handles_.count(handle) == 0) Fail("use of a destroyed stream");
        return handles_[handle];
    }
    void CloseStream(void* handle) { handles_.erase(handle); }
    [[nodiscard]] Clock& GetClock(void* handle) {
        if (handles_.count(handle) == 0) Fail("use of a destroyed stream");
        Clock& clock = streams_.at(handles_[handle]);
        Merge(clock, host_);
        return clock;
    }

    /// A kernel on a stream uses a range.
    void Launch(void* handle, const void* pointer, std::size_t bytes) {
        Clock& clock = GetClock(handle);
        const std::size_t stream = handles_[handle];
        uses_.push_back({ToAddress(pointer), bytes, {{stream, ++clock[stream]}}});
    }

    /// Checks that a block just handed out is backed, and follows every earlier use of its bytes:
    /// on a stream, or with a null `handle` on the host.
    void CheckNewBlock(void* const* handle, const void* pointer, std::size_t bytes) {
        const std::uintptr_t begin = ToAddress(pointer);
        for (std::uintptr_t at = begin; at < begin + bytes;) {
            const auto after = backed_.upper_bound(at);
            const auto* const range = after == backed_.begin() ? nullptr : &*std::prev(after);
            if (range == nullptr || at >= range->first + range->second.bytes ||
                (at != begin && !range->second.pages)) {
                Fail("a block is not within one allocation");
                return;
            }
            at = range->first + range->second.bytes;
        }
        CheckUses(handle == nullptr ? host_ : GetClock(*handle), begin, bytes,
                  "a block is handed out too early");
    }

    [[nodiscard]] Allocation Back(const std::shared_ptr<SimulatedWorld>& self, std::uintptr_t begin,
                                  std::size_t bytes, bool pages) {
        if (IsUnlucky() || backed_bytes + bytes > kCapacity)
            throw OutOfMemory("the simulated device is full");
        const auto after = backed_.lower_bound(begin + bytes);
        if (after != backed_.begin() &&
            std::prev(after)->first + std::prev(after)->second.bytes > begin) {
            Fail("pages are mapped twice");
        }
        backed_[begin] = {bytes, pages};
        backed_bytes += bytes;
        void* const pointer = reinterpret_cast<void*>(begin);
        return {{pointer},
                bytes,
                std::shared_ptr<void>(pointer, [self, begin, bytes](void* /*pointer*/) {
                    self->CheckUses(self->host_, begin, bytes, "memory is released while in use");
                    self->backed_.erase(begin);
                    self->backed_bytes -= bytes;
                })};
    }

    /// Allocations follow each other with no gap, so a pool that joins two is caught.
    [[nodiscard]] std::uintptr_t TakeAddresses(std::size_t bytes, std::size_t alignment) {
        const std::uintptr_t begin = detail::AlignUp(next_address_, alignment);
        next_address_ = begin + bytes;
        return begin;
    }

    /// Whether the device happens to have got this far. If so, the host now knows.
    [[nodiscard]] bool Poll(const Clock& clock) {
        if (!Covers(host_, clock) && random() % 4 != 0) return false;
        Learn(clock);
        return true;
    }
    void Learn(const Clock& clock) { Merge(host_, clock); }
    /// Only its own thread may use a stream while it captures, and a wait for the context breaks
    /// it.
    void SetCapturing(void* handle, bool capturing) { capturing_ = capturing ? handle : nullptr; }
    [[nodiscard]] bool IsAnyCapturing() const noexcept { return capturing_ != nullptr; }
    void FinishAll() {
        for (const Clock& clock : streams_) Learn(clock);
    }

    [[nodiscard]] bool IsUnlucky() { return failure_odds != 0 && random() % failure_odds == 0; }
    void MaybeFail() {
        if (IsUnlucky()) throw DeviceError("a simulated driver error");
    }
    void Fail(const char* rule) { violations.emplace_back(rule); }

    static constexpr std::size_t kCapacity = 512 * kMiB;
    // NOLINTBEGIN(misc-non-private-member-variables-in-classes): the test's dials and gauges.
    std::mt19937_64 random;
    /// One driver call in this many fails; 0 means none.
    unsigned failure_odds = 0;
    std::size_t backed_bytes = 0;
    std::size_t stream_calls = 0;
    std::size_t device_waits = 0;
    std::vector<std::string> violations;
    // NOLINTEND(misc-non-private-member-variables-in-classes)

private:
    struct Use {
        std::uintptr_t begin;
        std::size_t bytes;
        Clock clock;
    };
    struct Backing {
        std::size_t bytes;
        bool pages;
    };

    static std::uintptr_t ToAddress(const void* pointer) {
        return reinterpret_cast<std::uintptr_t>(pointer);
    }

    void CheckUses(const Clock& now, std::uintptr_t begin, std::size_t bytes, const char* rule) {
        uses_.erase(std::remove_if(uses_.begin(), uses_.end(),
                                   [&](const Use& use) { return Covers(host_, use.clock); }),
                    uses_.end());
        for (const Use& use : uses_) {
            if (use.begin < begin + bytes && begin < use.begin + use.bytes &&
                !Covers(now, use.clock))
                Fail(rule);
        }
    }

    Clock host_;
    void* capturing_ = nullptr;
    std::vector<Clock> streams_;
    std::map<void*, std::size_t> handles_;
    std::vector<Use> uses_;
    std::map<std::uintptr_t, Backing> backed_;
    std::uintptr_t next_address_ = std::uintptr_t{1} << 52U;
};

class SimulatedEvent final : public IEvent {
public:
    SimulatedEvent(std::shared_ptr<SimulatedWorld> world, Clock clock)
        : world_(std::move(world)), clock_(std::move(clock)) {}

    bool Query() override {
        world_->MaybeFail();
        return world_->Poll(clock_);
    }
    void Wait() override { world_->Learn(clock_); }
    double GetSecondsSince(IEvent& /*start*/) override {
        throw InvalidArgument("the simulation has no time");
    }
    [[nodiscard]] const Clock& GetClock() const noexcept { return clock_; }

private:
    std::shared_ptr<SimulatedWorld> world_;
    Clock clock_;
};

class SimulatedQueue final : public IQueue {
public:
    SimulatedQueue(std::shared_ptr<SimulatedWorld> world, void* handle)
        : world_(std::move(world)), handle_(handle) {}

    [[nodiscard]] void* GetNative() const noexcept override { return handle_; }
    void Copy(const Region& dst, const Region& /*src*/, std::size_t bytes) override {
        world_->Launch(handle_, dst.Address(), bytes);
    }
    void Fill(const Region& dst, std::size_t bytes, std::uint32_t /*pattern*/,
              std::size_t /*size*/) override {
        world_->MaybeFail();
        world_->Launch(handle_, dst.Address(), bytes);
    }
    std::shared_ptr<IEvent> Record(bool /*timed*/) override {
        world_->MaybeFail();
        return std::make_shared<SimulatedEvent>(world_, Enter());
    }
    bool Await(IEvent& event) override {
        world_->MaybeFail();
        Merge(Enter(), dynamic_cast<SimulatedEvent&>(event).GetClock());
        return true;
    }
    void Finish() override { world_->Learn(Enter()); }
    bool IsIdle() override { return world_->Poll(Enter()); }

private:
    Clock& Enter() {
        ++world_->stream_calls;
        return world_->GetClock(handle_);
    }

    std::shared_ptr<SimulatedWorld> world_;
    void* handle_;
};

enum class SimulatedMemory : std::uint8_t { Virtual, Slabs, Whole };

class SimulatedBackend final : public IBackend, public IVirtualMemory, public detail::ITraits {
public:
    /// With `stream_ids` the driver can tell a stream from an earlier one with the same handle.
    SimulatedBackend(std::shared_ptr<SimulatedWorld> world, SimulatedMemory memory,
                     bool stream_ids = true)
        : world_(std::move(world)), memory_(memory), stream_ids_(stream_ids) {
        info_.name = "simulation";
        info_.total_memory = info_.max_allocation = SimulatedWorld::kCapacity;
        info_.memory_types = {MemoryType::Device, MemoryType::Shared};
        world_->OpenStream(nullptr);
    }

    [[nodiscard]] BackendType GetType() const noexcept override { return BackendType::CPU; }
    [[nodiscard]] const DeviceInfo& GetDeviceInfo() const noexcept override { return info_; }
    [[nodiscard]] std::optional<std::size_t> GetFreeMemory() const override { return std::nullopt; }
    [[nodiscard]] void* GetNativeContext() const noexcept override { return world_.get(); }
    [[nodiscard]] void* GetNativeDevice() const noexcept override { return nullptr; }
    [[nodiscard]] bool IsDivisible(MemoryType /*type*/) const noexcept override {
        return memory_ != SimulatedMemory::Whole;
    }
    [[nodiscard]] StreamIdentity IdentifyStream(void* native) const override {
        if (!stream_ids_) return IBackend::IdentifyStream(native);
        return {world_->GetStreamId(native), /*reliable=*/true, /*per_thread=*/false};
    }
    [[nodiscard]] detail::BackendTraits GetTraits() const noexcept override {
        detail::BackendTraits traits;
        traits.releases_cheaply = memory_ == SimulatedMemory::Whole;
        traits.identifies_outside_captures = true;
        return traits;
    }

    [[nodiscard]] std::size_t GetPageSize() const noexcept override {
        return memory_ == SimulatedMemory::Virtual ? 2 * kMiB : 0;
    }
    Allocation ReserveAddresses(std::size_t bytes) override {
        return {{reinterpret_cast<void*>(world_->TakeAddresses(bytes, 2 * kMiB))}, bytes, nullptr};
    }
    Allocation CommitPages(void* address, std::size_t bytes) override {
        return world_->Back(world_, reinterpret_cast<std::uintptr_t>(address), bytes,
                            /*pages=*/true);
    }

protected:
    Allocation AllocateFromDriver(const AllocationRequest& request) override {
        return world_->Back(world_, world_->TakeAddresses(request.size, request.alignment),
                            request.size, false);
    }
    std::shared_ptr<IQueue> OpenDefaultQueue() override { return BorrowQueue(nullptr); }
    std::shared_ptr<IQueue> CreateQueue(bool /*timed*/) override {
        void* const handle = reinterpret_cast<void*>(++last_handle_);
        world_->OpenStream(handle);
        return BorrowQueue(handle);
    }
    std::shared_ptr<IQueue> BorrowQueue(void* native) override {
        return std::make_shared<SimulatedQueue>(world_, native);
    }
    [[nodiscard]] bool HasContextWait() const noexcept override { return true; }
    void SynchronizeContext() override {
        if (world_->IsAnyCapturing()) world_->Fail("a wait for the context breaks a capture");
        FenceContext();
    }
    void FenceContext() override {
        ++world_->device_waits;
        world_->FinishAll();
    }

private:
    std::shared_ptr<SimulatedWorld> world_;
    SimulatedMemory memory_;
    bool stream_ids_;
    DeviceInfo info_;
    std::uintptr_t last_handle_ = 1000;
};

}  // namespace drv_gpu_lib::test
