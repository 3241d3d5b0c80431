#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <future>
#include <map>
#include <set>
#include <thread>

#include "src/system/threads.hpp"
#include "src/transfer/copy_team.hpp"
#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

/// Runs `visit` in each piece of a copy of `bytes`. The pieces are slow, so every thread that may
/// join does. Gives the threads that took one, besides the caller's.
std::set<pid_t> FindHelpers(std::size_t bytes, const std::function<void()>& visit = [] {}) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));  // so that it is in no burst
    std::mutex mutex;
    std::set<pid_t> threads;
    const pid_t caller = gettid();
    const auto run = [&](std::size_t /*piece*/) {
        std::this_thread::sleep_for(std::chrono::milliseconds(3));
        if (gettid() == caller) return;
        const std::lock_guard lock(mutex);
        threads.insert(gettid());
        visit();
    };
    {
        detail::TeamJob job(run, bytes);
        job.Open(80);
        while (job.Help()) job.Check();
    }
    return threads;
}

class CopyThreads : public ::testing::Test {
protected:
    void TearDown() override { SetCopyThreadOptions({}); }

private:
    ScopedTransferOptions many_{{6, kMiB, kMiB, false}};
};

TEST_F(CopyThreads, AreAsManyAsTheSizeRepays) {
    EXPECT_EQ(FindHelpers(kGiB).size(), 5U);
    EXPECT_EQ(FindHelpers(kMiB).size(), 1U);
    EXPECT_EQ(FindHelpers(kMiB - 1).size(), 0U);
}

TEST_F(CopyThreads, AreCappedForAllCopiesTogether) {
    FindHelpers(kGiB);
    const ScopedTransferOptions few({3, kMiB, kMiB, false});
    auto other = std::async(std::launch::async, [] { return FindHelpers(kGiB); });
    std::set<pid_t> all = FindHelpers(kGiB);
    all.merge(other.get());
    EXPECT_EQ(all.size(), 2U);
}

TEST_F(CopyThreads, LeaveARunningCopyWhenTheCapIsLowered) {
    std::size_t pieces = 0;
    FindHelpers(kGiB, [&] {
        ++pieces;
        SetTransferOptions({1, kMiB, kMiB, false});
    });
    EXPECT_THAT(pieces, ::testing::AllOf(::testing::Ge(1U), ::testing::Le(5U)));
}

TEST_F(CopyThreads, TakeTheCoresAndTheNicenessThatAreNamed) {
    FindHelpers(kGiB);
    const int own = getpriority(PRIO_PROCESS, 0);
    const auto core = static_cast<unsigned>(sched_getcpu());
    SetCopyThreadOptions({{core, core}, 0, 19});
    EXPECT_EQ(GetCopyThreadOptions().cores, std::vector{core});
    const auto is_placed = [&] {
        cpu_set_t cores;
        sched_getaffinity(0, sizeof cores, &cores);
        EXPECT_TRUE(CPU_COUNT(&cores) == 1 && CPU_ISSET(core, &cores));
        EXPECT_EQ(getpriority(PRIO_PROCESS, 0), 19);
    };
    EXPECT_EQ(FindHelpers(kGiB, is_placed).size(), 1U);
    SetCopyThreadOptions({});
    EXPECT_EQ(FindHelpers(kGiB, [&] { EXPECT_EQ(getpriority(PRIO_PROCESS, 0), own); }).size(), 5U);
}

TEST_F(CopyThreads, RefuseWhatTheSystemDoesNotGrantAndStayAsTheyWere) {
    SetCopyThreadOptions({{}, 0, 19});
    const auto core = static_cast<unsigned>(sched_getcpu());
    for (const CopyThreadOptions& bad :
         {CopyThreadOptions{{1023}}, CopyThreadOptions{{core, 1023}},
          CopyThreadOptions{{core, 1U << 30U}}, CopyThreadOptions{{}, 100},
          CopyThreadOptions{{}, -1}, CopyThreadOptions{{}, 0, 20}}) {
        EXPECT_THROW(SetCopyThreadOptions(bad), InvalidArgument);
    }
    EXPECT_EQ(GetCopyThreadOptions().nice, 19);
}

TEST_F(CopyThreads, AreRealTimeOnlyWhenThatIsAskedFor) {
    const auto get_policy = [](const detail::ThreadPlacement& placement) {
        int policy = -1;
        {
            const detail::Thread thread("test", [&] { policy = sched_getscheduler(0); }, placement);
        }
        return policy;
    };
    bool granted = false;
    std::thread([&] {
        const sched_param priority{1};
        granted = sched_setscheduler(0, SCHED_FIFO, &priority) == 0;
        EXPECT_EQ(get_policy({}), SCHED_OTHER);
    }).join();
    if (!granted) {
        EXPECT_THROW(SetCopyThreadOptions({{}, 1}), InvalidArgument);
        GTEST_SKIP() << "this process may not have real-time threads";
    }
    SetCopyThreadOptions({{}, 1});
    EXPECT_FALSE(FindHelpers(kGiB, [] { EXPECT_EQ(sched_getscheduler(0), SCHED_FIFO); }).empty());
}

}  // namespace
}  // namespace drv_gpu_lib::test
