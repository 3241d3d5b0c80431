#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace drv_gpu_lib::detail {

/// A shorter copy is done before any other thread could take a part of it.
inline constexpr std::size_t kLeastSharedCopy = std::size_t{256} << 10U;

/// Numbered pieces of work that the process's copy threads do together with the caller.
///
/// The threads never call a driver and never wait for one: they take the pieces that the caller has
/// opened, and leave when there are none. So a job on a stalled stream holds up no other. A piece
/// goes only to a thread that is running, so a job never waits for one to wake.
class TeamJob {
public:
    /// `run` is called once for each piece, from any thread. The job gets as many threads as a copy
    /// of `bytes` repays.
    TeamJob(std::function<void(std::size_t piece)> run, std::size_t bytes);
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

/// Starts the threads that a copy of `bytes` may use.
void StartCopyThreads(std::size_t bytes);

}  // namespace drv_gpu_lib::detail
