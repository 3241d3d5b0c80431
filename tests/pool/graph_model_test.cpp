// Random captures on forked and joined streams, checked against a plain model of their order, and
// by what their replays compute.

#include <algorithm>
#include <array>
#include <list>
#include <random>

#include "src/system/system.hpp"
#include "tests/support/graph_test.hpp"

namespace drv_gpu_lib::test {
namespace {

/// One capture. Every block is filled with a number of its own when it is allocated, and its two
/// ends are copied to a log before it is freed, so an overlap that the edges allow spoils the log.
class CaptureModel {
public:
    static constexpr std::size_t kStreams = 4;
    static constexpr std::size_t kSteps = 150;
    static constexpr std::size_t kLogBytes = 2 * kSteps * sizeof(std::uint32_t);

    CaptureModel(MemoryManager& memory, const std::vector<Stream>& streams, IMemoryBuffer& log,
                 unsigned seed)
        : memory_(memory), streams_(streams), log_(log), random_(seed), bare_(seed % 3 == 0) {}

    /// Returns what the log should hold after a replay.
    Words Run() {
        Fill(Raw(log_.Data()), kLogBytes, 0, 0);
        for (std::size_t stream = 1; stream < kStreams; ++stream) Follow(stream, 0);
        for (std::size_t step = 0; step < kSteps; ++step) {
            const std::size_t stream = random_() % kStreams;
            const std::size_t choice = random_() % 10;
            if (choice < 2) {
                Follow(stream, random_() % kStreams);
            } else if (choice < 6 && live_.size() < 12) {
                Allocate(stream);
            } else if (!live_.empty()) {
                Free(stream);
            }
        }
        while (!live_.empty()) Free(0);
        for (std::size_t stream = 1; stream < kStreams; ++stream) Follow(0, stream);
        expected_.resize(2 * kSteps);
        return expected_;
    }

    [[nodiscard]] std::size_t CountReusesAcrossStreams() const noexcept { return across_; }

private:
    /// For each stream, how many of its nodes come before.
    using Clock = std::array<unsigned, kStreams>;
    struct ModelBlock {
        std::byte* begin = nullptr;
        std::size_t size = 0;
        std::size_t stream = 0;
        std::uint32_t number = 0;
        std::shared_ptr<IMemoryBuffer> buffer;
        Clock last_use{};

        [[nodiscard]] bool Overlaps(const ModelBlock& other) const noexcept {
            return begin < other.begin + other.size && other.begin < begin + size;
        }
    };

    [[nodiscard]] StreamRef Ref(std::size_t stream) const {
        return bare_ ? StreamRef::FromNative(streams_[stream].GetNative())
                     : StreamRef(streams_[stream]);
    }
    [[nodiscard]] DevicePointer Raw(void* pointer, std::size_t offset = 0) const {
        return {memory_.GetBackend(), pointer, offset};
    }
    static void Merge(Clock& into, const Clock& other) {
        for (std::size_t i = 0; i < kStreams; ++i) into[i] = std::max(into[i], other[i]);
    }

    void Follow(std::size_t later, std::size_t earlier) {
        if (later == earlier) return;
        // AMD's runtimes crash if two forked streams have each waited for the other.
        if (on_amd_ && later != 0 && earlier != 0) Follow(0, std::exchange(earlier, 0));
        streams_[later].WaitFor(streams_[earlier].Record());
        Merge(clocks_[later], clocks_[earlier]);
    }
    void Fill(const DevicePointer& place, std::size_t bytes, std::uint32_t value,
              std::size_t stream) {
        FillAsync(place, bytes, value, Ref(stream));
        ++clocks_[stream][stream];
    }

    void Allocate(std::size_t stream) {
        const std::size_t size = 8 + (4 * (random_() % (std::size_t{1} << (random_() % 20))));
        ModelBlock block{nullptr, size, stream, ++numbers_, nullptr, {}};
        if (random_() % 2 == 0) block.buffer = memory_.AllocateBuffer(size, Ref(stream));
        block.begin = static_cast<std::byte*>(block.buffer ? block.buffer->Data()
                                                           : memory_.Allocate(size, Ref(stream)));
        for (const ModelBlock& other : live_) EXPECT_FALSE(block.Overlaps(other));
        for (const ModelBlock& earlier : freed_) {
            if (!block.Overlaps(earlier)) continue;
            Clock both = clocks_[stream];
            Merge(both, earlier.last_use);
            EXPECT_EQ(both, clocks_[stream])
                << "block " << block.number << " races with " << earlier.number;
            across_ += earlier.stream != stream ? 1 : 0;
        }
        Fill(Raw(block.begin), size, block.number, stream);
        live_.push_back(std::move(block));
    }

    /// One end is read on the block's own stream, and one on `reader`, which may be another.
    void Free(std::size_t reader) {
        const auto block =
            std::next(live_.begin(), static_cast<std::ptrdiff_t>(random_() % live_.size()));
        Follow(reader, block->stream);
        if (block->buffer) static_cast<void>(block->buffer->Data(Ref(reader)));
        for (const auto& [stream, offset] :
             {std::pair(block->stream, std::size_t{0}), {reader, block->size - 4}}) {
            CopyAsync(Raw(log_.Data(), 4 * expected_.size()), Raw(block->begin, offset), 4,
                      Ref(stream));
            expected_.push_back(block->number);
            ++clocks_[stream][stream];
            Merge(block->last_use, clocks_[stream]);
        }
        if (block->buffer) {
            block->buffer.reset();
        } else if (reader == block->stream) {
            memory_.Free(block->begin);
        } else {
            memory_.FreeAfter(block->begin, {Ref(reader), Ref(block->stream)});
        }
        freed_.splice(freed_.end(), live_, block);
    }

    MemoryManager& memory_;
    const std::vector<Stream>& streams_;
    IMemoryBuffer& log_;
    std::mt19937 random_;
    bool bare_;
    bool on_amd_ = memory_.GetBackend().GetDeviceInfo().vendor == "AMD";
    std::array<Clock, kStreams> clocks_{};
    std::list<ModelBlock> live_;
    std::list<ModelBlock> freed_;
    Words expected_;
    std::uint32_t numbers_ = 0;
    std::size_t across_ = 0;
};

class GraphModel : public GraphTest {};
DRVGPU_RUN_ON_GRAPHS(GraphModel);

TEST_P(GraphModel, ReuseFollowsTheEdgesAndEveryReplayIsRight) {
    const auto seeds = static_cast<unsigned>(
        std::stoul(detail::GetEnvironment("DRVGPU_TEST_SEEDS").value_or("12")));
    std::vector<Stream> streams;
    while (streams.size() < CaptureModel::kStreams) streams.emplace_back(Backend());
    GPUBuffer log(&Backend(), CaptureModel::kLogBytes);
    std::size_t across = 0;
    {
        MemoryPool pool(Memory());
        std::list<std::pair<std::unique_ptr<TestGraph>, Words>> graphs;
        for (unsigned seed = 0; seed < seeds && !HasFailure(); ++seed) {
            SCOPED_TRACE(seed);
            MemoryManager& memory = seed % 2 == 0 ? Memory() : static_cast<MemoryManager&>(pool);
            CaptureModel model(memory, streams, log, seed);
            auto& [graph, expected] = graphs.emplace_back();
            Words& words = expected;
            graph = Capture(streams[0], [&] { words = model.Run(); });
            across += model.CountReusesAcrossStreams();
            if (graphs.size() > 3) graphs.pop_front();

            const auto witness =
                memory.AllocateBuffer(kMiB, {MemoryType::Device, streams[0], MemoryFlags::Zeroed});
            Memory().Trim();
            for (const auto& [each, right] : graphs) {
                Replay(*each, streams[0]);
                EXPECT_EQ(ReadWords(log), right);
            }
            EXPECT_TRUE(SameBytes(ReadBytes(*witness), Bytes(kMiB)));
        }
    }
    EXPECT_GT(across, seeds);
    ExpectAllGivenBack();
}

}  // namespace
}  // namespace drv_gpu_lib::test
