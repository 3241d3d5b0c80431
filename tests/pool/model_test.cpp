// Random use of a MemoryManager on a device that runs late and fails, checked against a plain
// model.

#include <cmath>
#include <optional>

#include "src/system/system.hpp"
#include "tests/support/device_test.hpp"
#include "tests/support/simulated_device.hpp"

namespace drv_gpu_lib::test {
namespace {

class PoolModel {
public:
    PoolModel(SimulatedMemory kind, unsigned seed)
        : world_(std::make_shared<SimulatedWorld>(seed)),
          backend_(world_, kind, /*stream_ids=*/seed % 5 != 0) {
        MemoryOptions options;
        options.max_pending = 8 * kMiB;
        if (seed % 2 == 0)
            options.budget[MemoryType::Device] = options.budget[MemoryType::Shared] = kBudget;
        memory_ = std::make_unique<MemoryManager>(&backend_, options);
        for (std::size_t i = 1; i < streams_.size(); ++i) ReopenStream(i);
        world_->OpenStream(&unknown_);
        injects_faults_ = seed % 3 == 0;
        world_->failure_odds = injects_faults_ ? 40 : 0;
    }

    void Run(std::size_t steps) {
        for (std::size_t step = 0; step < steps && !::testing::Test::HasFailure(); ++step) {
            SCOPED_TRACE(step);
            try {
                Step();
            } catch (const OutOfMemory&) {
                ++refusals_;  // Allocate has checked that it was due.
            } catch (const DeviceError& error) {
                EXPECT_NE(world_->failure_odds, 0U) << error.what();
            }
            EXPECT_THAT(world_->violations, ::testing::IsEmpty());
            // Asking settles the quotas, so it must be rare for them to be tested.
            if (step % 97 == 0) CheckCounters();
        }
        EXPECT_LT(refusals_, steps / 4);
        if (!injects_faults_) {
            EXPECT_THAT(errors_.TakeAll(), ::testing::IsEmpty());
        }
        Finish();
    }

private:
    static constexpr std::size_t kBudget = 96 * kMiB;

    /// Stream 0 names none; the others are owned, borrowed or bare, in turn.
    struct Lane {
        std::optional<Stream> stream;
        void* handle = nullptr;

        [[nodiscard]] StreamRef Ref() const {
            if (stream) return *stream;
            return handle == nullptr ? StreamRef() : StreamRef::FromNative(handle);
        }
    };

    struct Live {
        std::size_t size = 0;
        std::size_t stream = 0;
        std::shared_ptr<IMemoryBuffer> buffer;
        unsigned users = 0;  // a bit for each stream
        std::string tag;
    };
    using LiveMap = std::map<std::byte*, Live>;

    std::size_t Below(std::size_t bound) { return world_->random() % bound; }

    void Step() {
        const std::size_t choice = Below(200);
        if (choice < 90 && live_.size() < 60) return Allocate();
        if (choice < 100 && live_.size() < 60) return UseBriefly();
        if (choice == 199) return static_cast<void>(memory_->Trim(Below(2) * 16 * kMiB));
        if (choice == 198 && !world_->IsAnyCapturing()) return memory_->Synchronize();
        if (choice == 194) return world_->SetCapturing(&unknown_, !world_->IsAnyCapturing());
        if (choice >= 195) return ReopenStream(1 + Below(streams_.size() - 1));
        if (live_.empty()) return;
        const auto block =
            std::next(live_.begin(), static_cast<std::ptrdiff_t>(Below(live_.size())));
        if (choice < 170) return Free(block);
        if (block->second.stream == 0 && Below(2) == 0)
            return UseUnseen(block->first, block->second.size);
        if (block->second.buffer) UseElsewhere(block);
    }

    /// Many temporaries on one stream, as it takes for a bare handle's frees to go uncovered.
    void UseBriefly() {
        const std::size_t index = Below(streams_.size());
        for (std::size_t count = Below(24); count != 0; --count) {
            const auto block = Allocate(index, 2000);
            if (Below(4) != 0) Free(block, /*on_own_stream=*/true);
        }
        if (Below(2) == 0 && index != 0) ReopenStream(index);
    }

    void Allocate() { Allocate(Below(streams_.size()), 2550); }

    LiveMap::iterator Allocate(std::size_t index, std::size_t most_centibits) {
        const std::string tag = Below(3) == 0 ? "tag " + std::to_string(Below(3)) : "";
        const ScopedTag scope(tag);
        const auto size =
            static_cast<std::size_t>(std::exp2(static_cast<double>(Below(most_centibits)) / 100));
        const Lane& lane = streams_.at(index);
        AllocationOptions options{Below(4) == 0 ? MemoryType::Shared : MemoryType::Device,
                                  lane.Ref()};
        if (Below(20) == 0) options.alignment = 64 * kKiB;
        if (Below(30) == 0) options.flags = MemoryFlags::Dedicated;
        const bool ordered = options.type == MemoryType::Device;
        if (ordered && Below(30) == 0) options.flags |= MemoryFlags::Zeroed;

        Live block{size, index, nullptr, 1U << index, tag};
        void* pointer = nullptr;
        try {
            if (Below(3) == 0) {
                block.buffer = memory_->AllocateBuffer(size, options);
                pointer = block.buffer->Data();
            } else {
                const bool plain =
                    ordered && options.flags == 0 && options.alignment == kMinAlignment;
                pointer =
                    plain ? memory_->Allocate(size, lane.Ref()) : memory_->Allocate(size, options);
            }
        } catch (const OutOfMemory& error) {
            // Rounding to pages may strand some memory, but not most of it.
            EXPECT_TRUE(world_->failure_odds != 0 || 4 * (live_bytes_ + size) > kBudget)
                << error.what();
            throw;
        } catch (const DeviceError&) {
            exact_totals_ = exact_totals_ && (options.flags & MemoryFlags::Zeroed) == 0;
            throw;
        }
        auto* const begin = static_cast<std::byte*>(pointer);
        EXPECT_EQ(reinterpret_cast<std::uintptr_t>(begin) % options.alignment, 0U);
        const auto after = live_.lower_bound(begin + size);
        EXPECT_TRUE(after == live_.begin() ||
                    std::prev(after)->first + std::prev(after)->second.size <= begin);
        world_->CheckNewBlock(ordered && index != 0 ? &lane.handle : nullptr, begin, size);
        world_->Launch(lane.handle, begin, size);
        if (index == 0 && Below(2) == 0) UseUnseen(begin, size);
        UsageStatistics& tagged = tags_[tag];
        tagged.live_bytes += size;
        tagged.peak_bytes = std::max(tagged.peak_bytes, tagged.live_bytes);
        live_bytes_ += size;
        total_bytes_ += size;
        peak_bytes_ = std::max(peak_bytes_, live_bytes_);
        return live_.emplace(begin, std::move(block)).first;
    }

    /// A kernel on a stream that the library never hears of, which may then be destroyed.
    void UseUnseen(const void* pointer, std::size_t size) {
        if (world_->IsAnyCapturing()) return;
        world_->Launch(&unknown_, pointer, size);
        if (Below(4) == 0) world_->OpenStream(&unknown_);
    }

    void UseElsewhere(LiveMap::iterator block) {
        const std::size_t index = Below(streams_.size());
        block->second.users |= 1U << index;
        static_cast<void>(block->second.buffer->Data(streams_.at(index).Ref()));
        world_->Launch(streams_.at(index).handle, block->first, block->second.size);
    }

    void Free(LiveMap::iterator block, bool on_own_stream = false) {
        const Live& live = block->second;
        if (!live.buffer && on_own_stream) {
            // With no ids, naming a handle is a driver call, and a free that it fails is refused.
            const unsigned odds = world_->failure_odds;
            if (!backend_.IdentifyStream(nullptr).reliable) world_->failure_odds = 0;
            memory_->Free(block->first, streams_.at(live.stream).Ref());
            world_->failure_odds = odds;
        } else if (!live.buffer && (live.users == 0 || live.stream == 0 || Below(2) == 0)) {
            memory_->Free(block->first);
        } else if (!live.buffer) {
            // As an application would: the consumer waits for the producer, uses the block, frees
            // it.
            const Lane& consumer = streams_.at(Below(streams_.size()));
            const unsigned odds = std::exchange(world_->failure_odds, 0);
            Merge(world_->GetClock(consumer.handle),
                  Clock(world_->GetClock(streams_.at(live.stream).handle)));
            world_->Launch(consumer.handle, block->first, live.size);
            memory_->Free(block->first, consumer.Ref());
            world_->failure_odds = odds;
        }
        live_bytes_ -= live.size;
        tags_[live.tag].live_bytes -= live.size;
        live_.erase(block);
    }

    /// Destroys a stream with work pending and blocks live. The next one may get the same handle.
    void ReopenStream(std::size_t index) {
        Lane& lane = streams_.at(index);
        const bool bare = index % 3 == 0;
        std::vector<LiveMap::iterator> carried;
        for (auto next = live_.begin(); next != live_.end();) {
            const auto block = next++;
            if ((block->second.users & (1U << index)) == 0) continue;
            if (bare && !block->second.buffer && Below(3) == 0) {
                // As with RMM's set_stream: the block goes on to a stream that follows this one.
                carried.push_back(block);
            } else if (Below(4) == 0) {
                Free(block);
            } else if (!block->second.buffer) {
                block->second.users = 0;
            }
        }
        // A borrowed handle may go before its Stream does.
        if (index % 3 == 2) world_->CloseStream(&lane);
        lane.stream.reset();
        if (index % 3 == 1) {
            lane.handle = lane.stream.emplace(backend_).GetNative();
            return;
        }
        const Clock before = carried.empty() ? Clock() : world_->GetClock(lane.handle);
        world_->CloseStream(lane.handle == nullptr ? &lane : lane.handle);
        lane.handle = &lane;
        world_->OpenStream(lane.handle);
        if (!bare) lane.stream = Stream::Borrow(backend_, lane.handle);
        Merge(world_->GetClock(lane.handle), before);
        for (const auto block : carried) {
            world_->Launch(lane.handle, block->first, block->second.size);
            Free(block, /*on_own_stream=*/true);
        }
    }

    void CheckCounters() {
        EXPECT_EQ(memory_->GetAllocationCount(), live_.size());
        EXPECT_EQ(memory_->GetCurrentMemoryUsage(), live_bytes_);
        EXPECT_EQ(memory_->GetReservedMemory(), world_->backed_bytes);
        const PoolStatistics device = memory_->GetSnapshot().types[MemoryType::Device];
        EXPECT_LE(device.peak_reserved_bytes, device.budget);
        if (!exact_totals_) return;
        EXPECT_EQ(memory_->GetPeakMemoryUsage(), peak_bytes_);
        EXPECT_EQ(memory_->GetTotalAllocatedBytes(), total_bytes_);
        for (const TagStatistics& tag : memory_->GetSnapshot().tags) {
            EXPECT_EQ(tag.live_bytes, tags_.at(tag.tag).live_bytes);
            EXPECT_EQ(tag.peak_bytes, tags_.at(tag.tag).peak_bytes);
        }
    }

    void Finish() {
        world_->failure_odds = 0;
        world_->SetCapturing(&unknown_, false);
        while (!live_.empty()) Free(live_.begin());
        CheckCounters();
        // Memory goes back only when whole chunks are free in one piece: so all of it has
        // coalesced.
        memory_->Trim();
        EXPECT_EQ(world_->backed_bytes, 0U);
        EXPECT_THAT(world_->violations, ::testing::IsEmpty());
    }

    ErrorLog errors_;
    std::shared_ptr<SimulatedWorld> world_;
    SimulatedBackend backend_;
    std::unique_ptr<MemoryManager> memory_;
    std::array<Lane, 7> streams_;
    LiveMap live_;
    std::map<std::string, UsageStatistics> tags_;
    std::size_t live_bytes_ = 0;
    std::size_t peak_bytes_ = 0;
    std::size_t total_bytes_ = 0;
    bool exact_totals_ = true;
    bool injects_faults_ = false;
    std::size_t refusals_ = 0;
    /// The handle of a stream that the library is never told of.
    char unknown_ = 0;
};

void RunSeeds(SimulatedMemory kind) {
    const auto seeds = std::stoul(detail::GetEnvironment("DRVGPU_TEST_SEEDS").value_or("6"));
    for (unsigned seed = 1; seed <= seeds && !::testing::Test::HasFailure(); ++seed) {
        SCOPED_TRACE("seed " + std::to_string(seed));
        PoolModel(kind, seed).Run(2500);
    }
}

TEST(PoolModel, HoldsWithVirtualMemory) {
    RunSeeds(SimulatedMemory::Virtual);
}

TEST(PoolModel, HoldsWithSlabs) {
    RunSeeds(SimulatedMemory::Slabs);
}

TEST(PoolModel, HoldsWithWholeBlocks) {
    RunSeeds(SimulatedMemory::Whole);
}

TEST(PoolModel, CatchesABlockThatIsReusedTooEarly) {
    SimulatedWorld world(1);
    int first = 0;
    void* const second = nullptr;
    world.OpenStream(&first);
    world.OpenStream(second);
    const Allocation memory = world.Back({std::shared_ptr<void>(), &world}, 4096, 512, false);
    world.Launch(&first, memory.block.pointer, 512);
    world.CheckNewBlock(&second, memory.block.pointer, 256);
    EXPECT_THAT(world.violations, ::testing::ElementsAre("a block is handed out too early"));
}

TEST(Pool, ALargeHeapKeepsItsBlocksApartAndCoalescesWhole) {
    const auto world = std::make_shared<SimulatedWorld>(1);
    SimulatedBackend backend(world, SimulatedMemory::Virtual);
    MemoryManager memory(&backend);
    std::vector<std::pair<std::byte*, std::size_t>> blocks(70'000);
    for (std::size_t step = 0; step < 2 * blocks.size(); ++step) {
        auto& [pointer, size] =
            blocks[step < blocks.size() ? step : world->random() % blocks.size()];
        memory.Free(pointer);
        size = 1 + (world->random() % 2000);
        pointer = static_cast<std::byte*>(memory.Allocate(size));
    }
    std::sort(blocks.begin(), blocks.end());
    for (std::size_t i = 1; i < blocks.size(); ++i)
        ASSERT_LE(blocks[i - 1].first + blocks[i - 1].second, blocks[i].first);
    for (const auto& block : blocks) memory.Free(block.first);
    memory.Synchronize();
    EXPECT_EQ(memory.GetSnapshot().total.largest_free_block, memory.GetReservedMemory());
}

TEST(Pool, ReuseOnTheSameStreamMakesNoDriverCall) {
    for (const SimulatedMemory kind :
         {SimulatedMemory::Virtual, SimulatedMemory::Slabs, SimulatedMemory::Whole}) {
        const auto world = std::make_shared<SimulatedWorld>(1);
        SimulatedBackend backend(world, kind);
        MemoryManager memory(&backend);
        const Stream stream(backend);
        const auto use = [&] {
            for (const std::size_t size : {std::size_t{100}, 3 * kMiB, 40 * kMiB}) {
                memory.Free(memory.Allocate(size, stream));
                static_cast<void>(memory.AllocateBuffer(size, stream));
            }
        };
        use();
        const std::pair before{world->stream_calls, world->backed_bytes};
        use();
        EXPECT_EQ(std::pair(world->stream_calls, world->backed_bytes), before);
    }
}

}  // namespace
}  // namespace drv_gpu_lib::test
