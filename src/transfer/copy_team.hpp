#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>

namespace drv_gpu_lib::detail {

/// Numbered pieces of work that the process's copy threads do together with the caller.
///
/// The threads never call a driver and never wait for one: they take the pieces that the caller has
/// opened, and leave when there are none. So a job on a stalled stream holds up no other.
class TeamJob {
public:
    /// `run` is called once for each piece, from any thread. `helpers` is the most threads to use
    /// besides the caller's.
    TeamJob(std::function<void(std::size_t piece)> run, std::size_t helpers);
    TeamJob(const TeamJob&) = delete;
    TeamJob& operator=(const TeamJob&) = delete;
    /// Withdraws the pieces that have not started, and waits for those that have.
    ~TeamJob();

    /// Lets the pieces below `end` run.
    void Open(std::size_t end);
    /// Runs one open piece on this thread, if there is one.
    bool Help();
    /// Whether every open piece is done.
    [[nodiscard]] bool IsCaughtUp() const noexcept;
    /// Throws what a piece threw, if one did.
    void Check() const;

    struct State;

private:
    std::shared_ptr<State> state_;
};

/// Calls `run(offset, size)` for pieces that make up `bytes`, on several threads if that pays.
void RunInParallel(std::size_t bytes, const std::function<void(std::size_t, std::size_t)>& run);

/// The helpers that a copy of `bytes` should get.
[[nodiscard]] std::size_t CountHelpers(std::size_t bytes);

}  // namespace drv_gpu_lib::detail
