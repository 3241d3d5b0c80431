#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "DrvGPU/core/allocation.hpp"
#include "src/core/suspended_ranges.hpp"

namespace drv_gpu_lib::detail {

/// Keeps the library's own use of a MemoryPool's addresses apart from the moments when its pages
/// move. It is found by address, so it also serves slices, adapters and raw pointers. Thread-safe.
class PoolGate : public std::enable_shared_from_this<PoolGate> {
public:
    /// Waits until no PoolPass is inside, and keeps other threads out until its end.
    class Closure {
    public:
        /// Throws InvalidArgument inside a pass or a closure, as from a deleter that a copy runs.
        explicit Closure(PoolGate& gate);
        Closure(const Closure&) = delete;
        Closure& operator=(const Closure&) = delete;
        ~Closure();

    private:
        PoolGate& gate_;
    };

    /// Puts reserved addresses behind the gate for as long as they live.
    void Guard(Allocation& addresses);

private:
    friend class PoolPass;
    enum class State : std::uint8_t { Open, Draining, Closed };

    [[nodiscard]] bool Enter(bool wait);
    void Leave() noexcept;

    std::mutex mutex_;
    std::condition_variable changed_;
    State state_ = State::Open;
    std::thread::id closer_;
    std::size_t inside_ = 0;
    std::size_t waiting_ = 0;
};

/// How many ranges of the process are behind a gate.
extern std::atomic<std::size_t> gated_ranges;

/// Keeps the pages behind some addresses in place while the library uses them, on one thread.
class PoolPass {
public:
    PoolPass() = default;
    PoolPass(const PoolPass&) = delete;
    PoolPass& operator=(const PoolPass&) = delete;
    ~PoolPass() { Leave(); }

    /// Waits while the pages are moving. Throws InvalidArgument if there are none.
    void Enter(const void* pointer) {
        if (gated_ranges.load(std::memory_order_relaxed) == 0) return;
        static_cast<void>(EnterGate(pointer, /*wait=*/true));
        if (IsMarkedSuspended(pointer)) ThrowSuspended();
    }
    /// False, at once, while they are moving.
    [[nodiscard]] bool TryEnter(const void* pointer) noexcept;
    void Leave() noexcept {
        if (first_) LeaveGates();
    }

private:
    [[nodiscard]] bool EnterGate(const void* pointer, bool wait);
    void LeaveGates() noexcept;

    std::shared_ptr<PoolGate> first_;  // Most calls need no other, and so no malloc.
    std::vector<std::shared_ptr<PoolGate>> others_;
};

}  // namespace drv_gpu_lib::detail
