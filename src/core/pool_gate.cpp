#include "src/core/pool_gate.hpp"

#include <algorithm>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/system/process.hpp"
#include "src/core/address_ranges.hpp"
#include "src/system/keep_together.hpp"

namespace drv_gpu_lib::detail {
namespace {

RangesOf<std::shared_ptr<PoolGate>>& GetGates() {
    static auto* const gates = new RangesOf<std::shared_ptr<PoolGate>>;
    return *gates;
}

/// How many gates this thread is inside, or has closed.
thread_local std::size_t gates_of_this_thread = 0;

}  // namespace

std::atomic<std::size_t> gated_ranges{0};

void PoolGate::Guard(Allocation& addresses) {
    ++gated_ranges;
    std::shared_ptr<void> listing(addresses.block.pointer, [](void* dying) {
        if (!IsProcessHalted()) GetGates().Remove(dying);
        --gated_ranges;
    });
    GetGates().Add(addresses.block.pointer, addresses.size, shared_from_this());
    addresses.owner = KeepTogether(addresses.owner, std::move(listing));
}

PoolGate::Closure::Closure(PoolGate& gate) : gate_(gate) {
    if (gates_of_this_thread != 0) {
        throw InvalidArgument(
            "a MemoryPool cannot be suspended or resumed from inside a call that is using one");
    }
    std::unique_lock lock(gate.mutex_);
    // Those who waited for the last closure go first, or a loop of them would starve all copies.
    gate.changed_.wait(lock, [&] { return gate.state_ == State::Open && gate.waiting_ == 0; });
    gate.state_ = State::Draining;
    gate.changed_.wait(lock, [&] { return gate.inside_ == 0; });
    gate.state_ = State::Closed;
    gate.closer_ = std::this_thread::get_id();
    ++gates_of_this_thread;
}

PoolGate::Closure::~Closure() {
    --gates_of_this_thread;
    const std::lock_guard lock(gate_.mutex_);
    gate_.state_ = State::Open;
    gate_.changed_.notify_all();
}

bool PoolGate::Enter(bool wait) {
    const auto may_enter = [&] {
        // A thread that is inside a gate may be the one that a closure is waiting for.
        if (state_ == State::Draining) return gates_of_this_thread != 0;
        return state_ == State::Open || closer_ == std::this_thread::get_id();
    };
    std::unique_lock lock(mutex_);
    if (!may_enter()) {
        if (!wait) return false;
        ++waiting_;
        changed_.wait(lock, may_enter);
        if (--waiting_ == 0) changed_.notify_all();
    }
    ++inside_;
    ++gates_of_this_thread;
    return true;
}

void PoolGate::Leave() noexcept {
    --gates_of_this_thread;
    const std::lock_guard lock(mutex_);
    if (--inside_ == 0 && state_ == State::Draining) changed_.notify_all();
}

bool PoolPass::TryEnter(const void* pointer) noexcept {
    bool entered = false;  // With no host memory to note the gate in, the caller stays out.
    Succeeds([&] { entered = EnterGate(pointer, /*wait=*/false); });
    return entered;
}

bool PoolPass::EnterGate(const void* pointer, bool wait) {
    const auto found = GetGates().Find(pointer);
    if (!found) return true;
    const std::shared_ptr<PoolGate>& gate = found->value;
    if (gate == first_ || std::count(others_.begin(), others_.end(), gate) != 0) return true;
    if (first_) others_.reserve(others_.size() + 1);
    if (!gate->Enter(wait)) return false;
    (first_ ? others_.emplace_back() : first_) = gate;
    return true;
}

void PoolPass::LeaveGates() noexcept {
    std::exchange(first_, nullptr)->Leave();
    for (const std::shared_ptr<PoolGate>& gate : others_) gate->Leave();
    others_.clear();
}

}  // namespace drv_gpu_lib::detail
