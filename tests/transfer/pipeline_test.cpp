#include <algorithm>
#include <numeric>

#include "tests/support/device_test.hpp"
#include "tests/support/vector_buffer.hpp"

namespace drv_gpu_lib::test {
namespace {

class Pipelines : public DeviceTest {
protected:
    /// Records of three words, to each of which the kernel adds one.
    static constexpr std::size_t kRecord = 12;

    [[nodiscard]] PipelineKernel AddOne() {
        return [this](const PipelineChunk& chunk) {
            Add(chunk.input, chunk.records * 3, 1, chunk.stream.GetNative());
        };
    }
    [[nodiscard]] static Words CountFrom(std::uint32_t first, std::size_t count) {
        Words words(count);
        std::iota(words.begin(), words.end(), first);
        return words;
    }
};
DRVGPU_RUN_ON_ALL(Pipelines);

TEST_P(Pipelines, StreamAnArrayThatIsLargerThanTheBudget) {
    SetBudget(4 * kMiB);
    const Words input = CountFrom(0, std::size_t{3} * 700'001);
    const std::size_t bytes = input.size() * 4;
    std::vector<std::size_t> progress;
    PipelineOptions options;
    options.record_bytes = kRecord;
    options.on_progress = [&](const PipelineProgress& now) {
        EXPECT_EQ(now.total_bytes, bytes);
        progress.push_back(now.done_bytes);
    };
    Words pageable(input.size());
    RunPipeline(Memory(), pageable.data(), input.data(), bytes, AddOne(), options);
    EXPECT_EQ(pageable, CountFrom(1, input.size()));
    ASSERT_GT(progress.size(), 4U);
    EXPECT_TRUE(std::is_sorted(progress.begin(), progress.end()));
    EXPECT_EQ(progress.back(), bytes);

    const auto pinned = Memory().AllocateBuffer(bytes, MemoryType::Shared);
    Copy(*pinned, input.data(), bytes);
    RunPipeline(Memory(), *pinned, *pinned, bytes, AddOne(), options);
    EXPECT_EQ(ReadWords(*pinned), pageable);
    EXPECT_EQ(Memory().GetAllocationCount(), 1U);
}

TEST_P(Pipelines, MayGiveResultsOfAnotherSize) {
    Words words = CountFrom(0, 3000);
    const auto keep_first_word = [](const PipelineChunk& chunk) {
        CopyAsync(PitchedCopy{chunk.output, {}, chunk.input, {kRecord}, {4, chunk.records}},
                  chunk.stream);
    };
    RunPipeline(Memory(), words.data(), words.data(), 12'000, keep_first_word,
                {kRecord, 4, 1000, 3, nullptr});
    for (std::uint32_t i = 0; i < 1000; ++i) ASSERT_EQ(words[i], 3 * i);
}

TEST_P(Pipelines, RefuseBadShapesAndSurviveAKernelThatThrows) {
    Words words(300, 5);
    const auto run = [&](std::uint32_t* output, std::size_t bytes, const PipelineOptions& options) {
        RunPipeline(Memory(), output, words.data(), bytes, AddOne(), options);
    };
    EXPECT_THROW(run(words.data(), 13, {kRecord, 0, 0, 4, nullptr}), InvalidArgument);
    EXPECT_THROW(run(words.data(), 12, {0, 0, 0, 4, nullptr}), InvalidArgument);
    EXPECT_THROW(run(words.data(), 12, {kRecord, 0, 11, 4, nullptr}), InvalidArgument);
    EXPECT_THROW(run(words.data(), 12, {kRecord, 0, 0, 0, nullptr}), InvalidArgument);
    EXPECT_THROW(run(&words[3], 120, {kRecord, 0, 0, 4, nullptr}), InvalidArgument);
    run(nullptr, 0, {});
    const auto fail = [](const PipelineChunk& /*chunk*/) { throw std::logic_error("no kernel"); };
    EXPECT_THROW(RunPipeline(Memory(), words.data(), words.data(), 1200, fail), std::logic_error);
    EXPECT_EQ(words, Words(300, 5));
    EXPECT_EQ(Memory().GetAllocationCount(), 0U);
}

TEST_P(Pipelines, TakeEndlessFramesInOrderWithNoMoreAllocation) {
    constexpr std::size_t kChunk = 100 * kRecord;
    Words results;
    const auto sink = [&](const void* data, std::size_t bytes) {
        EXPECT_EQ(bytes % kRecord, 0U);
        const auto* const words = static_cast<const std::uint32_t*>(data);
        results.insert(results.end(), words, words + (bytes / 4));
    };
    FramePipeline pipeline(Memory(), AddOne(), sink, {kRecord, 0, kChunk + 5, 3, nullptr});
    const std::size_t allocated = Memory().GetTotalAllocatedBytes();
    const Words input = CountFrom(0, 9000);
    const auto* const bytes = reinterpret_cast<const std::uint8_t*>(input.data());
    for (std::size_t at = 0, frame = 1; at < 36'000; at += frame) {
        frame = std::min<std::size_t>((frame * 7 % 1999) + 1, 36'000 - at);
        pipeline.Push(bytes + at, frame);
        EXPECT_LE(at + frame - (results.size() * 4), 3 * kChunk);
        if (frame % 5 == 0) pipeline.Flush();
    }
    pipeline.Flush();
    EXPECT_EQ(results, CountFrom(1, 9000));
    EXPECT_EQ(Memory().GetTotalAllocatedBytes(), allocated);
    EXPECT_THROW(pipeline.Push(nullptr, 1), InvalidArgument);
}

TEST_P(Pipelines, OfFramesStopOnceASinkHasFailed) {
    const auto fail = [](const void* /*data*/, std::size_t /*bytes*/) {
        throw std::logic_error("disk full");
    };
    FramePipeline pipeline(Memory(), AddOne(), fail, {kRecord, 0, 10 * kRecord, 2, nullptr});
    const Words frame(3);
    pipeline.Push(frame.data(), kRecord);
    EXPECT_THROW(pipeline.Flush(), std::logic_error);
    EXPECT_THAT(MessageOf<InvalidArgument>([&] { pipeline.Push(frame.data(), kRecord); }),
                HasSubstr("has failed"));
}

TEST_P(Pipelines, SeeAnOverlapWhateverItsEndsAreCalled) {
    for (const MemoryType type : Types()) {
        const auto buffer = Memory().AllocateBuffer(2400, type);
        const Destination later = type == MemoryType::Device
                                      ? Destination(DevicePointer{Backend(), buffer->Data(), 12})
                                      : Destination(buffer->Data<char>() + 12);
        EXPECT_THAT(MessageOf<InvalidArgument>([&] {
                        RunPipeline(Memory(), later, *buffer, 1200, AddOne(),
                                    {kRecord, 0, 0, 4, nullptr});
                    }),
                    HasSubstr("overwrite"));
    }
    VectorBuffer own(2400);
    EXPECT_THROW(RunPipeline(Memory(), {own, 12}, own, 1200, AddOne(), {kRecord, 0, 0, 4, nullptr}),
                 InvalidArgument);
}

TEST_P(Pipelines, OfFramesFitTheirChunksToThePinnedBudget) {
    SetBudget(8 * kMiB, MemoryType::Shared);
    std::size_t delivered = 0;
    FramePipeline pipeline(Memory(), AddOne(),
                           [&](const void* /*results*/, std::size_t bytes) { delivered += bytes; },
                           {kRecord, 0, 0, 4, nullptr});
    pipeline.Push(CountFrom(0, 3000).data(), 12'000);
    pipeline.Flush();
    EXPECT_EQ(delivered, 12'000U);
}

TEST_P(Pipelines, TakeEveryTypeOfBuffer) {
    for (const MemoryType type : Types()) {
        const Buffer<std::uint32_t> words(Memory(), CountFrom(0, 3000), type);
        RunPipeline(Memory(), words, words, 12'000, AddOne(), {kRecord, 0, 1200, 3, nullptr});
        EXPECT_TRUE(words.ToVector() == CountFrom(1, 3000)) << ToString(type);
    }
}

}  // namespace
}  // namespace drv_gpu_lib::test
