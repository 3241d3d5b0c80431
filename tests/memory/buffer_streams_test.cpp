#include <algorithm>

#include "tests/support/device_test.hpp"
#include "tests/support/vector_buffer.hpp"

namespace drv_gpu_lib::test {
namespace {

class OwnStreams : public DeviceTest {
protected:
    static constexpr std::size_t kPart = 4096;
    static constexpr std::size_t kWords = kPart / sizeof(std::uint32_t);
};
DRVGPU_RUN_ON_ALL(OwnStreams);

TEST_P(OwnStreams, ANewOneFollowsAllEarlierWork) {
    const Stream other(Backend());
    const Stream next(Backend());
    const auto buffer = Memory().AllocateBuffer(kPart);
    SetSlowly(*buffer, kWords, 1);
    static_cast<void>(buffer->Data(other));
    SetSlowly(*buffer, kWords, 2, other.GetNative());
    SetOwnStream(*buffer, next);
    Add(*buffer, kWords, 1, next.GetNative());
    EXPECT_EQ(ReadWords(*buffer), Words(kWords, 3));
}

TEST_P(OwnStreams, AfterTheHandOverTheOldOneHoldsUpNothing) {
    if (!CanStall()) GTEST_SKIP() << "its streams cannot stall";
    const Stream old(Backend());
    const Stream next(Backend());
    const auto buffer = Memory().AllocateBuffer(kPart, old);
    const Buffer<std::uint32_t> pinned(Memory(), kWords, {MemoryType::Shared, old});
    pinned.Fill(8);
    SetOwnStream(*buffer, next);
    SetOwnStream(*pinned, next);
    next.Synchronize();
    Stall(old.GetNative(), 20);
    const Event stall_over = old.Record();
    CopyAsync(*buffer, pinned, kPart, next).Wait();
    buffer->Wait();
    EXPECT_EQ(ReadWords(*buffer), Words(kWords, 8));
    EXPECT_FALSE(stall_over.IsReady());
}

TEST_P(OwnStreams, MemoryIsNotReusedUnderTheNewOneOrUnderASliceEvenIfThatStreamHasGone) {
    for (const bool slice : {false, true}) {
        for (const bool close : {false, true}) {
            std::optional<Stream> stream(std::in_place, Backend());
            auto buffer = Memory().AllocateBuffer(kPart);
            if (slice) {
                buffer = MakeSlice(*buffer, {}, *stream);
            } else {
                SetOwnStream(*buffer, *stream);
            }
            SetSlowly(*buffer, kWords, 1, stream->GetNative());
            if (close) stream.reset();
            buffer.reset();
            const auto later = Memory().AllocateBuffer(kPart);
            Fill(*later, kPart, 2U);
            Backend().Synchronize();
            EXPECT_EQ(ReadWords(*later), Words(kWords, 2)) << slice << close;
        }
    }
}

TEST_P(OwnStreams, ASliceWhoseStreamHasGoneIsOnTheDefaultOne) {
    const Stream outer(Backend());
    auto whole = Memory().AllocateBuffer(kPart, outer);
    std::optional<Stream> inner(std::in_place, Backend());
    auto slice = MakeSlice(*whole, {}, *inner);
    inner.reset();
    SetSlowly(*slice, kWords, 1);
    EXPECT_EQ(ReadWords(*whole), Words(kWords, 1));
    SetSlowly(*slice, kWords, 2);
    slice.reset();
    whole.reset();
    const auto later = Memory().AllocateBuffer(kPart, outer);
    Fill(*later, kPart, 3U);
    Backend().Synchronize();
    EXPECT_EQ(ReadWords(*later), Words(kWords, 3));
}

TEST_P(OwnStreams, SlicesOfOneBufferDoNotWaitForEachOtherAndTheWholeWaitsForAll) {
    const Stream first(Backend());
    const Stream second(Backend());
    const auto ring = Memory().AllocateBuffer(3 * kPart, first);
    SetSlowly(*ring, 3 * kWords, 1, first.GetNative());
    const auto slow = MakeSlice(*ring, {0, kPart}, first);
    const auto quick = MakeSlice(*ring, {2 * kPart}, second);
    EXPECT_EQ(ReadWords(*quick), Words(kWords, 1));

    SetSlowly(*slow, kWords, 5, first.GetNative(), 20);
    const Event stall_over = first.Record();
    Copy(*quick, Words(kWords, 6).data(), kPart);
    EXPECT_EQ(ReadWords(*quick), Words(kWords, 6));
    ExpectEarlyPoll(stall_over.IsReady());
    // After the poll, since a checker runs kernels one at a time.
    Add(*quick, kWords, 1, second.GetNative());
    EXPECT_EQ(ReadWords(*quick), Words(kWords, 7));

    SetOwnStream(*ring, StreamRef());
    const Stream third(Backend());
    static_cast<void>(quick->Data(third));
    SetSlowly(*quick, kWords, 9, third.GetNative());
    Words expected(3 * kWords, 1);
    std::fill_n(expected.begin(), kWords, 5);
    std::fill_n(expected.end() - kWords, kWords, 9);
    EXPECT_EQ(ReadWords(*ring), expected);
}

TEST_P(OwnStreams, CopiesThroughASliceAndThroughItsWholeDoNotRace) {
    const Stream outer(Backend());
    const Stream inner(Backend());
    const auto whole = Memory().AllocateBuffer(4 * kPart, outer);
    const auto slice = MakeSlice(*MakeSlice(*whole, {kPart}, inner), {kPart, kPart}, inner);
    Stall(outer.GetNative());
    FillAsync(*whole, 4 * kPart, 1U, outer);
    EXPECT_EQ(ReadWords(*slice), Words(kWords, 1));
    Stall(outer.GetNative());
    FillAsync(*whole, 4 * kPart, 2U, outer);
    FillAsync(*slice, kPart, 3U, inner);
    Stall(inner.GetNative());
    FillAsync(*slice, kPart / 2, 4U, inner);
    FillAsync({*whole, 2 * kPart}, 4, 5U, outer);
    const Words words = ReadWords(*whole);
    EXPECT_EQ(
        (Words{words[0], words[2 * kWords], words[(2 * kWords) + 1], words[(3 * kWords) - 1]}),
        (Words{2, 5, 4, 3}));
}

TEST_P(OwnStreams, ASliceOfEveryTypeIsMappedAndGivenToKernelsAsAnyBufferIs) {
    const Stream stream(Backend());
    for (const MemoryType type : KernelTypes()) {
        const auto whole = Memory().AllocateBuffer(2 * kPart, type);
        Fill(*whole, 2 * kPart, 1U);
        const auto slice = MakeSlice(*whole, {kPart}, stream);
        EXPECT_EQ(std::pair(slice->GetType(), slice->GetSize()), std::pair(type, kPart));
        {
            const DeviceAccess access(*slice);
            Add(*slice, kWords, 1, stream.GetNative());
        }
        if (type != MemoryType::Device) {
            EXPECT_EQ(BufferView<std::uint32_t>(*slice).Map()[0], 2U) << ToString(type);
            EXPECT_EQ(slice->GetMappedPointer(), whole->Data<std::byte>() + kPart);
        }
        Copy({*whole, kPart - 4}, *slice, kPart);
        const Words words = ReadWords(*whole);
        EXPECT_EQ((Words{words[kWords - 2], words[kWords - 1], words.back()}), (Words{1, 2, 2}))
            << ToString(type);
    }
}

TEST_P(OwnStreams, BadSlicesAreRefused) {
    const auto whole = Memory().AllocateBuffer(2 * kPart);
    const auto cut = [](IMemoryBuffer& buffer, ByteRange range) {
        return MakeSlice(buffer, range, {});
    };
    EXPECT_THROW(cut(*whole, {kPart, kPart + 1}), InvalidArgument);
    EXPECT_THROW(cut(*whole, {3 * kPart}), InvalidArgument);
    EXPECT_THROW(cut(*whole, {2 * kPart}), InvalidArgument);
    VectorBuffer own(8);
    EXPECT_THROW(cut(own, {}), Unsupported);
    if (IsOpenCl()) {
        EXPECT_THAT(MessageOf<InvalidArgument>([&] { cut(*whole, {1, 1}); }), HasSubstr("4096"));
    } else {
        EXPECT_EQ(cut(*whole, {1, 1})->Data(), whole->Data<std::byte>() + 1);
    }
}

}  // namespace
}  // namespace drv_gpu_lib::test
