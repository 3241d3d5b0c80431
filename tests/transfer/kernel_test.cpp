// The routes of the library's kernel. The copy model has them too, between all kinds of memory.

#include <algorithm>
#include <cstring>

#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class MoveKernel : public DeviceTest {
protected:
    void SetUp() override {
        DeviceTest::SetUp();
        if (IsSkipped() || HasFatalFailure()) return;
        if (GetParam() == "FakeHIP") GTEST_SKIP() << "the double has no compiler";
        ASSERT_TRUE(Backend().Find<IMoveKernel>()->LoadMoveKernel());
    }

    /// The bytes that the kernel moves during `action`.
    template <typename Action>
    [[nodiscard]] std::size_t CountMoved(Action action) const {
        const std::size_t before = GetTransferStatistics(Backend()).kernel_bytes;
        action();
        return GetTransferStatistics(Backend()).kernel_bytes - before;
    }

private:
    ScopedTransferOptions forced_{kForcedStaging};
};
DRVGPU_RUN_ON_ALL(MoveKernel);

TEST_P(MoveKernel, TakesPiecesOfEveryAlignmentAndLeavesTheGaps) {
    constexpr std::size_t kStride = 128;
    constexpr std::size_t kSize = 16 * 16 * 4 * kStride;
    const Bytes data = MakeBytes(kSize);
    Bytes expected(kSize);
    std::vector<MovePiece> pieces;
    std::size_t total = 0;
    for (std::size_t i = 0; i < kSize / kStride; ++i) {
        const MovePiece piece{(i * kStride) + (i % 16), kSize - ((i + 1) * kStride) + (i / 16 % 16),
                              1 + (i / 256 * 23) + (i % 7)};
        std::memcpy(&expected[piece.dst], &data[piece.src], piece.bytes);
        pieces.push_back(piece);
        total += piece.bytes;
    }
    const auto check = [&](const char* way, const auto& dst, const auto& src) {
        Copy(src, data.data(), kSize);
        Fill(dst, kSize, std::uint8_t{0});
        std::vector<CopyItem> items;
        items.reserve(pieces.size());
        for (const MovePiece& piece : pieces) {
            items.push_back({Destination(dst) + piece.dst, Source(src) + piece.src, piece.bytes});
        }
        // The last few pieces of a slot may go to the driver.
        EXPECT_GT(CountMoved([&] { CopyBatch(items); }), total * 9 / 10) << way;
        Bytes stored(kSize);
        Copy(stored.data(), dst, kSize);
        EXPECT_TRUE(SameBytes(stored, expected)) << way;
    };
    const Buffer<std::uint8_t> device(Memory(), 2 * kSize);
    const Buffer<std::uint8_t> pinned(Memory(), kSize, MemoryType::Shared);
    Bytes pageable(kSize);
    check("on the device", device, device.View(kSize));
    check("pinned, up", device, pinned);
    check("pinned, down", pinned, device);
    check("pageable, up", device, pageable.data());
    check("pageable, down", pageable.data(), device);
}

TEST_P(MoveKernel, KeepsItsTablesUntilAStalledStreamHasRunThem) {
    constexpr std::size_t kCount = 3000;
    const Stream stream(Backend());
    const Bytes data = MakeBytes(kCount);
    const Buffer<std::uint8_t> source(Memory(), data);
    std::vector<Buffer<std::uint8_t>> targets;
    while (targets.size() < 20) targets.emplace_back(Memory(), kCount);
    WarmUpCopies(Backend());
    Stall(stream.GetNative());
    // Between them they need more slots than there are.
    for (std::size_t shift = 0; shift < targets.size(); ++shift) {
        std::vector<CopyItem> items;
        items.reserve(kCount);
        for (std::size_t i = 0; i < kCount; ++i) {
            items.push_back(
                {{*targets[shift], kCount - 1 - i}, {*source, (i + shift) % kCount}, 1});
        }
        CopyBatchAsync(items, stream);
    }
    for (std::size_t shift = 0; shift < targets.size(); ++shift) {
        Bytes expected = data;
        std::rotate(expected.begin(), expected.begin() + static_cast<std::ptrdiff_t>(shift),
                    expected.end());
        std::reverse(expected.begin(), expected.end());
        EXPECT_TRUE(SameBytes(targets[shift].ToVector(), expected)) << shift;
    }
}

TEST_P(MoveKernel, DoesNotReadPinnedPiecesBeforeTheirStreamHasWrittenThem) {
    const Buffer<std::uint32_t> first(Memory(), 64);
    const Buffer<std::uint32_t> pinned(Memory(), Words(64), MemoryType::Shared);
    const Buffer<std::uint32_t> last(Memory(), 64);
    std::vector<CopyItem> items;
    items.reserve(64);
    for (std::size_t i = 0; i < 64; ++i) items.push_back({last.View(63 - i), pinned.View(i), 4});
    for (const std::uint32_t value : {1U, 2U}) {
        SetSlowly(*first, 64, value);
        CopyAsync(pinned, first, 256);
        value == 1 ? CopyBatch(items) : CopyBatchAsync(items).Wait();
        EXPECT_EQ(last.ToVector(), Words(64, value));
    }
}

TEST_P(MoveKernel, TakesNarrowBoxesAndFillsOfAnyPattern) {
    const Extent extent{7, 100, 9};
    const Bytes data = MakeBytes(7 * 900);
    const Buffer<std::uint8_t> packed(Memory(), data);
    const auto spread = Memory().AllocateBuffer(300 * kKiB);
    EXPECT_GT(CountMoved([&] { Fill({*spread, 1}, 5 * 60'000, {"abcde", 5}); }), 250'000U);
    EXPECT_EQ(CountMoved([&] { Copy(PitchedCopy{{*spread, 1}, {13, 1303}, packed, {}, extent}); }),
              data.size());
    Bytes expected = ReadBytes(*spread);
    for (std::size_t i = 0; i < 300'000; ++i)
        expected[1 + i] = static_cast<std::uint8_t>('a' + (i % 5));
    for (std::size_t row = 0; row < 900; ++row) {
        std::memcpy(&expected[1 + (row / 100 * 1303) + (row % 100 * 13)], &data[row * 7], 7);
    }
    EXPECT_TRUE(SameBytes(ReadBytes(*spread), expected));
}

TEST_P(MoveKernel, IsLoadedByTheWarmUpWhichAlsoPinsTheStaging) {
    ReleaseStaging(Backend());
    EXPECT_GT(CountMoved([&] { WarmUpCopies(Backend()); }), 0U);
    // Where kernels cannot reach pinned memory, two of the ring's 16 slots are on the device as
    // well.
    const auto is_ring_of = [](std::size_t bytes) {
        return ::testing::AnyOf(bytes, bytes + (bytes / 8));
    };
    EXPECT_THAT(GetTransferStatistics(Backend()).staging_bytes,
                is_ring_of(kForcedStaging.staging_limit));
    const ScopedTransferOptions unlimited({1, kUnlimited, kMiB, true});
    WarmUpCopies(Backend());
    EXPECT_THAT(GetTransferStatistics(Backend()).staging_bytes, is_ring_of(64 * kMiB));
    if (IsOpenCl()) {
        EXPECT_GT(Memory().GetSnapshot().staging_bytes, 64 * kMiB);
    }
    detail::GetState(Memory()).ReleaseIdle(/*wait=*/true);  // as for a request that finds no room
    EXPECT_EQ(Memory().GetSnapshot().staging_bytes, 0U);
}

}  // namespace
}  // namespace drv_gpu_lib::test
