#include <algorithm>
#include <cstring>
#include <numeric>
#include <thread>

#include "src/diagnostics/latency_histogram.hpp"
#include "tests/support/device_test.hpp"
#include "tests/support/vector_buffer.hpp"
#include "tools/workloads/timing.hpp"

namespace drv_gpu_lib::test {
namespace {

class Frames : public DeviceTest {
protected:
    static constexpr std::size_t kWord = sizeof(std::uint32_t);

    [[nodiscard]] static PipelineOptions Shape(std::size_t words, unsigned depth) {
        return {kWord, 0, words * kWord, depth, nullptr};
    }
    [[nodiscard]] static Words Count(std::uint32_t first, std::size_t count) {
        Words words(count);
        std::iota(words.begin(), words.end(), first);
        return words;
    }
    [[nodiscard]] FramePipeline::Sink Collect() {
        return [this](const void* data, std::size_t bytes) {
            const auto* const words = static_cast<const std::uint32_t*>(data);
            results_.insert(results_.end(), words, words + (bytes / kWord));
        };
    }
    /// Adds one to every word, the overlap's too; after a stall if `slow`.
    [[nodiscard]] PipelineKernel AddOne(bool slow = false) {
        return [this, slow](const PipelineChunk& chunk) {
            if (slow) Stall(chunk.stream.GetNative(), 5);
            Add(chunk.input, chunk.overlap_records + chunk.records, 1, chunk.stream.GetNative());
        };
    }
    /// Gives each record the one that came `overlap` before it, and then spoils the input.
    [[nodiscard]] static PipelineKernel Delay() {
        return [](const PipelineChunk& chunk) {
            CopyAsync(chunk.output, chunk.input, chunk.records * kWord, chunk.stream);
            FillAsync(chunk.input, chunk.input.GetSize(), 0xdeadU, chunk.stream);
        };
    }
    [[nodiscard]] static Words Delayed(Words words, std::size_t overlap) {
        const std::size_t count = words.size();
        words.insert(words.begin(), overlap, 0);
        words.resize(count);
        return words;
    }
    [[nodiscard]] Words TakeResults() { return std::exchange(results_, {}); }

private:
    Words results_;
};
DRVGPU_RUN_ON_ALL(Frames);

TEST_P(Frames, AreAllDeliveredAtTheEndOfTheScopeUnlessAnExceptionEndsIt) {
    const Words words = Count(0, 25);
    const auto fill = [&] {
        FramePipeline pipeline(Memory(), AddOne(), Collect(), Shape(100, 3));
        pipeline.Push(words.data(), words.size() * kWord);
        return pipeline;
    };
    static_cast<void>(fill());
    EXPECT_EQ(TakeResults(), Count(1, 25));

    FramePipeline replaced = fill();
    replaced = FramePipeline(Memory(), AddOne(), Collect());
    EXPECT_EQ(TakeResults(), Count(1, 25));

    const auto fail = [&] {
        const FramePipeline pipeline = fill();
        throw std::runtime_error("the producer has failed");
    };
    EXPECT_THROW(fail(), std::runtime_error);
    EXPECT_THAT(TakeResults(), ::testing::IsEmpty());

    fill().Push(words.data(), 3);
    EXPECT_EQ(TakeResults(), Count(1, 25));
    EXPECT_THAT(Errors().TakeOne(), HasSubstr("3 bytes are not a whole record"));
}

TEST_P(Frames, ArriveByPollingAloneWithTheDefaultOptions) {
    SetBudget(16 * kMiB);
    PipelineOptions options;
    options.record_bytes = kWord;
    FramePipeline pipeline(Memory(), AddOne(), Collect(), options);
    EXPECT_EQ(pipeline.Poll(), 0U);
    for (std::uint32_t frame = 0; frame < 6; ++frame) {
        pipeline.PushFrame(Count(frame, 100 + frame).data(), (100 + frame) * kWord);
        for (const tools::Deadline deadline(20); pipeline.GetChunksInFlight() != 0;) {
            ASSERT_FALSE(deadline.HasPassed());
            pipeline.Poll();
        }
        EXPECT_EQ(TakeResults(), Count(frame + 1, 100 + frame));
    }
}

TEST_P(Frames, ComeFromMemoryOfEveryKindWhichIsFreeOnReturn) {
    const ScopedTransferOptions forced(kForcedStaging);
    constexpr std::size_t kWords = 70'001;
    const auto pass_on = [](const PipelineChunk& /*chunk*/) {};
    FramePipeline pipeline(Memory(), pass_on, Collect(), Shape(kWords, 2));
    const Words input = Count(0, kWords);
    const auto check = [&](const Source& frame, const Destination& same) {
        Copy(same, input.data(), kWords * kWord);
        pipeline.PushFrame(frame, kWords * kWord);
        Fill(same, kWords * kWord, 0U);
        pipeline.Flush();
        return TakeResults() == input;
    };
    Words pageable(kWords);
    EXPECT_TRUE(check(pageable.data(), pageable.data()));
    VectorBuffer own(kWords * kWord);
    EXPECT_TRUE(check(own, own));
    for (const MemoryType type : Types()) {
        const auto buffer = Memory().AllocateBuffer(kWords * kWord, type);
        EXPECT_TRUE(check(*buffer, *buffer)) << ToString(type);
        if (type == MemoryType::Device) continue;
        EXPECT_TRUE(check(buffer->Data(), buffer->Data())) << "a pointer to " << ToString(type);
    }
}

TEST_P(Frames, OnTheDeviceFollowTheirProducerAndThenHoldItUpNoMore) {
    const Stream producer(Backend());
    auto frame = Memory().AllocateBuffer(10 * kWord);
    FramePipeline pipeline(Memory(), AddOne(/*slow=*/true), Collect(), Shape(10, 3));
    SetSlowly(*frame, 10, 1);
    pipeline.PushFrame(DevicePointer{Backend(), frame->Data()}, 10 * kWord);
    pipeline.Flush();
    EXPECT_EQ(TakeResults(), Words(10, 2));
    frame = Memory().AllocateBuffer(10 * kWord, producer);
    SetSlowly(*frame, 10, 5, producer.GetNative());
    pipeline.PushFrame(*frame, 10 * kWord);
    frame->Wait();
    ExpectEarlyPoll(pipeline.Poll() != 0 || pipeline.GetChunksInFlight() == 0);
    pipeline.Flush();
    EXPECT_EQ(TakeResults(), Words(10, 6));
}

TEST_P(Frames, OfPinnedMemoryAreNotCopiedOnTheHostEvenInPartsOfRecords) {
    constexpr std::size_t kWords = 100'000;
    const Buffer<std::uint32_t> pinned(Memory(), Count(0, kWords), MemoryType::Shared);
    const auto* const bytes = pinned->Data<std::byte>();
    FramePipeline pipeline(Memory(), AddOne(), Collect(), Shape(40'000, 2));
    const TransferStatistics before = GetTransferStatistics(Backend());
    pipeline.Push(bytes, 3);
    pipeline.Push(bytes + 3, 70'002);
    pipeline.Flush();
    pipeline.Push(bytes + 70'005, (kWords * kWord) - 70'005 - 10'000);
    pipeline.Push(bytes + (kWords * kWord) - 10'000, 10'000);
    pipeline.Flush();
    EXPECT_TRUE(TakeResults() == Count(1, kWords));
    if (Backend().Find<IPointerImport>() == nullptr) return;  // Nothing is pinned to the CPU.
    EXPECT_EQ(GetTransferStatistics(Backend())[Route::Staged], before[Route::Staged]);
    EXPECT_EQ(GetTransferStatistics(Backend())[Route::Direct] - before[Route::Direct],
              2 * kWords * kWord);
}

TEST_P(Frames, CanBeWrittenInPlace) {
    FramePipeline pipeline(Memory(), AddOne(), Collect(), Shape(50, 3));
    EXPECT_EQ(pipeline.GetFrameCapacity(), 50 * kWord);
    const std::size_t allocated = Memory().GetTotalAllocatedBytes();
    for (std::uint32_t first = 0; first < 400; first += 40) {
        auto* const frame = static_cast<std::uint32_t*>(pipeline.BorrowFrame());
        std::iota(frame, frame + 40, first);
        if (first % 120 == 0) pipeline.Flush();
        EXPECT_EQ(pipeline.TryBorrowFrame(), frame);
        pipeline.SubmitFrame(40 * kWord);
    }
    static_cast<void>(pipeline.BorrowFrame());
    pipeline.SubmitFrame(0);
    pipeline.Flush();
    EXPECT_EQ(TakeResults(), Count(1, 400));
    EXPECT_EQ(Memory().GetTotalAllocatedBytes(), allocated);
}

TEST_P(Frames, AreRefusedAndCountedWhileThePipelineIsFull) {
    if (!CanStall()) GTEST_SKIP() << "its streams cannot stall";
    FramePipeline pipeline(Memory(), AddOne(/*slow=*/true), Collect(), Shape(10, 1));
    EXPECT_TRUE(pipeline.TryPushFrame(Count(0, 10).data(), 10 * kWord));
    EXPECT_FALSE(pipeline.TryPushFrame(Count(77, 10).data(), 10 * kWord));
    EXPECT_EQ(pipeline.TryBorrowFrame(), nullptr);
    EXPECT_EQ(pipeline.Poll(), 0U);
    pipeline.PushFrame(Count(10, 10).data(), 10 * kWord);
    EXPECT_EQ(TakeResults(), Count(1, 10));
    pipeline.Flush();
    EXPECT_EQ(TakeResults(), Count(11, 10));
    const PipelineStatistics statistics = pipeline.GetStatistics();
    EXPECT_EQ(std::pair(statistics.delivered_chunks, statistics.refused_frames),
              std::pair(2UL, 2UL));
    pipeline.ResetStatistics();
    EXPECT_EQ(pipeline.GetStatistics().refused_frames, 0U);
}

TEST_P(Frames, ThatAreWrongAreRefusedAndStopNothing) {
    FramePipeline pipeline(Memory(), AddOne(), Collect(), Shape(10, 2));
    const Words words = Count(0, 11);
    EXPECT_THAT(MessageOf<InvalidArgument>([&] { pipeline.PushFrame(words.data(), 44); }),
                HasSubstr("40 bytes at most"));
    EXPECT_THROW(pipeline.PushFrame(words.data(), 5), InvalidArgument);
    EXPECT_THROW(pipeline.PushFrame(*Memory().AllocateBuffer(4), 8), InvalidArgument);
    if (IsOpenCl()) {
        EXPECT_THROW(pipeline.Push(Memory().AllocateBuffer(4)->Data(), 4), InvalidArgument);
    }
    EXPECT_NO_THROW(pipeline.Push(Memory().AllocateBuffer(4)->Data(), 0));
    EXPECT_THROW(pipeline.SubmitFrame(4), InvalidArgument);
    pipeline.Push(words.data(), 8);
    EXPECT_THROW(pipeline.PushFrame(words.data(), 4), InvalidArgument);
    EXPECT_THROW(static_cast<void>(pipeline.BorrowFrame()), InvalidArgument);
    pipeline.Flush();
    std::memcpy(pipeline.BorrowFrame(), &words[2], 4);
    EXPECT_THROW(pipeline.Push(words.data(), 4), InvalidArgument);
    EXPECT_THROW(pipeline.SubmitFrame(44), InvalidArgument);
    pipeline.SubmitFrame(4);
    pipeline.Flush();
    EXPECT_EQ(TakeResults(), Count(1, 3));
}

TEST_P(Frames, OverlapWithTheInputAsItWasWhateverTheirSizes) {
    const Words input = Count(1, 300);
    for (const auto& [overlap, depth] :
         {std::pair(7UL, 1U), std::pair(7UL, 3U), std::pair(45UL, 2U)}) {
        PipelineOptions options = Shape(20, depth);
        options.overlap_records = overlap;
        FramePipeline in_place(Memory(), AddOne(), Collect(), options);
        in_place.Push(input.data(), 300 * kWord);
        in_place.Flush();
        EXPECT_EQ(TakeResults(), Count(2, 300));
        Words same = input;
        RunPipeline(Memory(), same.data(), same.data(), 300 * kWord, AddOne(), options);
        EXPECT_EQ(same, Count(2, 300));

        options.result_bytes = kWord;
        FramePipeline pipeline(Memory(), Delay(), Collect(), options);
        for (std::size_t at = 0, size = 1; at < 300; at += size) {
            size = std::min((at % 20) + 1, 300 - at);
            pipeline.PushFrame(&input[at], size * kWord);
        }
        pipeline.Flush();
        EXPECT_EQ(TakeResults(), Delayed(input, overlap));
        same = input;
        RunPipeline(Memory(), same.data(), same.data(), 300 * kWord, Delay(), options);
        EXPECT_EQ(same, Delayed(input, overlap));
    }
    PipelineOptions endless = Shape(20, 2);
    endless.overlap_records = SIZE_MAX / 2;
    EXPECT_THROW(FramePipeline(Memory(), AddOne(), Collect(), endless), OutOfMemory);
}

TEST_P(Frames, ShowTheirMemoryCopiesAndLatencyUnderATag) {
    PipelineOptions options = Shape(100, 2);
    options.tag = "radar";
    FramePipeline pipeline(Memory(), AddOne(), Collect(), options);
    const Words words = Count(0, 100);
    pipeline.Push(words.data(), 50 * kWord);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    pipeline.Push(&words[50], 50 * kWord);
    pipeline.Flush();
    EXPECT_GE(pipeline.GetStatistics().latency.median, 0.02);
    const std::vector<TagStatistics> tags = Memory().GetSnapshot().tags;
    ASSERT_EQ(tags.size(), 1U);
    EXPECT_EQ(std::tuple(tags[0].tag, tags[0].live_bytes, tags[0].copied_bytes),
              std::tuple("radar", 2 * 3 * 100 * kWord, 2 * 100 * kWord));
    EXPECT_THAT(ToJson(Memory().GetSnapshot()), HasSubstr("\"copied_bytes\":800}"));

    Memory().ResetStatistics();
    Words output(100);
    RunPipeline(Memory(), output.data(), words.data(), 30 * kWord, AddOne(), Shape(10, 2));
    const std::vector<TagStatistics> later = Memory().GetSnapshot().tags;
    EXPECT_EQ(later.at(0).copied_bytes, 0U);
    EXPECT_EQ(std::pair(later.at(1).tag, later.at(1).copied_bytes),
              std::pair(std::string("pipeline"), 2 * 30 * kWord));
}

TEST_P(Frames, KeepTheirCopiesInTheSumWhenTheirTagIsFolded) {
    const Words words = Count(0, 10);
    Words output(10);
    RunPipeline(Memory(), output.data(), words.data(), 10 * kWord, AddOne(), Shape(10, 2));
    for (int i = 0; i < 4000; ++i) {
        const ScopedTag tag(std::to_string(i));
        Memory().Free(Memory().Allocate(8));
    }
    const TagStatistics last = Memory().GetSnapshot().tags.back();
    EXPECT_EQ(std::tuple(last.tag, last.copied_bytes), std::tuple("(finished tags)", 20 * kWord));
}

TEST(LatencyHistogram, GivesEachQuantileRoundedUpByTwoPercentAtMost) {
    detail::LatencyHistogram histogram;
    EXPECT_EQ(histogram.GetQuantile(0.5), 0);
    for (int i = 1; i <= 1000; ++i) histogram.Add(std::chrono::microseconds(i));
    for (const double share : {0.001, 0.5, 0.9, 0.99}) {
        EXPECT_GE(histogram.GetQuantile(share), share * 0.999e-3);
        EXPECT_LE(histogram.GetQuantile(share), share * 1.02e-3);
    }
    EXPECT_DOUBLE_EQ(histogram.GetQuantile(1), 1e-3);
    histogram.Add(std::chrono::nanoseconds::max());
    EXPECT_GT(histogram.GetQuantile(1), 9e9);
}

}  // namespace
}  // namespace drv_gpu_lib::test
