#include <sys/resource.h>

#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class TunedStreams : public DeviceTest {};
DRVGPU_RUN_ON_ALL(TunedStreams);

TEST_P(TunedStreams, TakeEveryPriorityThatTheDeviceHasAndNoOther) {
    const auto [lowest, highest] = GetStreamPriorities(Backend());
    EXPECT_LE(lowest, 0);
    EXPECT_GE(highest, Backend().GetDeviceInfo().is_gpu && !IsOpenCl() ? 1 : 0);
    for (int priority = lowest; priority <= highest; ++priority) {
        const Stream stream(Backend(), {false, priority});
        const auto buffer = Memory().AllocateBuffer(40, stream);
        FillAsync(*buffer, 40, 3U, stream);
        Add(*buffer, 10, 1, stream.GetNative());
        EXPECT_EQ(ReadWords(*buffer), Words(10, 4));
    }
    for (const int priority : {lowest - 1, highest + 1, INT32_MIN}) {
        EXPECT_THAT(MessageOf<Unsupported>([&] { return Stream(Backend(), {false, priority}); }),
                    HasSubstr("priorities from"));
    }
    const Stream plain(Backend());
    EXPECT_THROW(static_cast<void>(Stream::Borrow(Backend(), plain.GetNative(), {false, 1})),
                 InvalidArgument);
}

TEST_P(TunedStreams, HaveEventsThatWaitForWhatTheyFollowAndForNothingElse) {
    if (!CanStall()) GTEST_SKIP() << "its streams cannot stall";
    const Stream busy(Backend());
    const Stream follower(Backend());
    const Stream apart(Backend());
    Stall(busy.GetNative(), 10);
    const Event stall_over = busy.Record();
    follower.WaitFor(stall_over);
    const Event followed = follower.Record();
    apart.Record().Wait();
    EXPECT_FALSE(followed.IsReady());
    EXPECT_FALSE(follower.Record().IsReady());
    EXPECT_FALSE(busy.Record().IsReady());
    followed.Wait();
    EXPECT_TRUE(stall_over.IsReady());
}

TEST_P(TunedStreams, SleepInEveryKindOfWait) {
    const StreamOptions sleeping{false, 0, true, /*handle_outlives=*/true};
    EXPECT_THROW(static_cast<void>(Stream::Borrow(Backend(), Backend().GetNativeQueue(), sleeping)),
                 InvalidArgument);
    if (!CanStall()) GTEST_SKIP() << "its streams cannot stall";
    const ScopedTransferOptions forced(kForcedStaging);
    const Stream own(Backend(), sleeping);
    const Stream other(Backend());
    const Stream borrowed = Stream::Borrow(Backend(), other.GetNative(), sleeping);
    const auto count_sleeps = [] {
        rusage usage{};
        getrusage(RUSAGE_THREAD, &usage);
        return usage.ru_nvcsw;
    };
    Bytes host(kMiB);
    for (const Stream* const stream : {&own, &borrowed}) {
        const auto buffer = Memory().AllocateBuffer(kMiB, *stream);
        const std::vector<std::function<void()>> waits = {
            [&] { stream->Synchronize(); },
            [&] { stream->Record().Wait(); },
            [&] { FillAsync({*buffer, 4}, 4, 0U, *stream).Wait(); },
            [&] { buffer->Wait(); },
            [&] { Copy(host.data(), *buffer, 4); },
            [&] { Copy(host.data(), *buffer, kMiB); },
            [&] { Copy(*buffer, host.data(), kMiB); }};
        for (std::size_t i = 0; i < waits.size(); ++i) {
            const auto before = count_sleeps();
            SetSlowly(*buffer, 1, 5, stream->GetNative(), 2);
            const Event stall_over = stream->Record();
            waits[i]();
            // A wait that spins, or blocks once in the driver, does not give up its core so often.
            EXPECT_GT(count_sleeps() - before, 5) << "wait " << i;
            EXPECT_TRUE(stall_over.IsReady()) << "wait " << i;
        }
    }
}

}  // namespace
}  // namespace drv_gpu_lib::test
