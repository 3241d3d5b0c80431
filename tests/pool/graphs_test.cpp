// Allocation in a graph capture.

#include <random>
#include <set>

#include "tests/support/graph_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class Graphs : public GraphTest {
protected:
    static constexpr std::size_t kWords = 256;
    static constexpr std::size_t kBytes = kWords * sizeof(std::uint32_t);

    /// Adds `steps` to `result`, through as many temporaries of `bytes`.
    void Chain(MemoryManager& memory, IMemoryBuffer& result, const Stream& stream, StreamRef as,
               unsigned steps, std::size_t bytes = kMiB) {
        std::shared_ptr<IMemoryBuffer> last;
        for (unsigned step = 0; step < steps; ++step) {
            auto next = memory.AllocateBuffer(bytes, as);
            CopyAsync(*next, last ? *last : result, kBytes, as);
            Add(*next, kWords, 1, stream.GetNative());
            last = std::move(next);
        }
        CopyAsync(result, *last, kBytes, as);
    }

    [[nodiscard]] std::shared_ptr<IMemoryBuffer> MakeResult() {
        auto result = std::make_shared<GPUBuffer>(&Backend(), kBytes);
        Fill(*result, kBytes, std::uint32_t{0});
        return result;
    }

    /// A raw block with one node of work on it.
    void* Use(MemoryManager& memory, const Stream& stream, std::size_t bytes = kMiB) {
        void* const block = memory.Allocate(bytes, stream);
        Touch(block, stream);
        return block;
    }
    void Touch(void* block, const Stream& stream) {
        Add(tools::KernelArgument::Memory(block), 1, 1, stream.GetNative());
    }
};
DRVGPU_RUN_ON_GRAPHS(Graphs);

TEST_P(Graphs, AChainReusesItsTemporariesAndNobodyElseGetsThem) {
    for (const bool bare : {false, true}) {
        for (const bool checking : {false, true}) {
            MemoryOptions options;
            options.checking = checking;
            Configure(options);
            const Stream stream(Backend());
            const StreamRef as =
                bare ? StreamRef::FromNative(stream.GetNative()) : StreamRef(stream);
            auto result = MakeResult();
            auto graph =
                Capture(stream, [&] { Chain(Memory(), *result, stream, as, 50, 2 * kMiB); });
            EXPECT_EQ(Memory().GetReservedMemory(), 4 * kMiB);
            EXPECT_EQ(Memory().GetPeakMemoryUsage(), 4 * kMiB);
            EXPECT_EQ(Memory().GetAllocationCount(), 0U);
            EXPECT_EQ(Memory().GetSnapshot().total.graph_bytes, 4 * kMiB);
            EXPECT_EQ(Memory().Trim(), 0U);

            auto witness =
                Memory().AllocateBuffer(4 * kMiB, {MemoryType::Device, as, MemoryFlags::Zeroed});
            for (int replay = 0; replay < 3; ++replay) Replay(*graph, stream);
            EXPECT_EQ(ReadWords(*result), Words(kWords, 150));
            EXPECT_TRUE(SameBytes(ReadBytes(*witness), Bytes(4 * kMiB)));
            witness.reset();
            graph.reset();
            ExpectAllGivenBack();
        }
    }
}

TEST_P(Graphs, AChainOfManySizesStaysCloseToItsLivePeak) {
    if (Backend().GetType() != BackendType::CUDA) GTEST_SKIP() << "slabs do not grow in place";
    const Stream stream(Backend());
    std::mt19937 random(7);
    const auto graph = Capture(stream, [&] {
        void* last = nullptr;
        for (int step = 0; step < 1000; ++step) {
            Memory().Free(
                std::exchange(last, Use(Memory(), stream, kMiB + (random() % (63 * kMiB)))));
        }
        Memory().Free(last);
    });
    EXPECT_LE(Memory().GetReservedMemory(), Memory().GetPeakMemoryUsage() / 5 * 6);
    Replay(*graph, stream);
}

TEST_P(Graphs, EveryDoorAndTypeServesInOne) {
    const Stream stream(Backend());
    std::vector<std::shared_ptr<IMemoryBuffer>> buffers;
    Buffer<std::uint32_t> typed;
    std::shared_ptr<GrowableBuffer> growable;
    auto graph = Capture(stream, [&] {
        EXPECT_EQ(Memory().Allocate(0, stream), nullptr);
        EXPECT_EQ(Memory().AllocateBuffer(0, stream)->GetSize(), 0U);
        typed = Buffer<std::uint32_t>(Memory(), kWords,
                                      {MemoryType::Device, stream, MemoryFlags::Zeroed, 4 * kMiB});
        buffers = {typed.Share()};
        buffers.push_back(Memory().AllocateBuffer(kBytes, {MemoryType::Shared, stream}));
        const auto add_managed = [&] {
            buffers.push_back(Memory().AllocateBuffer(kBytes, {MemoryType::Unified, stream}));
        };
        if (detail::DeviceContext::Of(Backend()).GetTraits().managed_breaks_captures) {
            EXPECT_THROW(add_managed(), InvalidArgument);
        } else {
            add_managed();
        }
        buffers.push_back(
            Memory().AllocateBuffer(kBytes, {MemoryType::Device, stream, MemoryFlags::Dedicated}));
        if (Backend().GetType() == BackendType::CUDA) {
            buffers.push_back(growable = Memory().AllocateGrowable(kGiB, stream));
            growable->Resize(kBytes);
        }
        Add(*typed, kWords, 7, stream.GetNative());
        for (std::size_t i = 1; i < buffers.size(); ++i)
            CopyAsync(*buffers[i], *buffers[i - 1], kBytes, stream);
    });
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(typed.Data()) % (4 * kMiB), 0U);
    for (int replay = 0; replay < 2; ++replay) Replay(*graph, stream);
    for (const auto& buffer : buffers) {
        EXPECT_TRUE(Memory().Owns(buffer->Data()));
        EXPECT_EQ(ReadWords(*buffer), Words(kWords, 7));
    }

    // The graph still has all of it.
    typed = {};
    growable.reset();
    buffers.clear();
    Memory().Synchronize();
    Memory().Trim();
    Replay(*graph, stream);
    graph.reset();
    ExpectAllGivenBack();
}

TEST_P(Graphs, ABlockPassesToAnotherStreamOnlyAlongAnEdge) {
    const Stream origin(Backend());
    const Stream side(Backend());
    const auto graph = Capture(origin, [&] {
        void* const before_fork = Use(Memory(), origin, 2 * kMiB);
        void* const after_fork = Use(Memory(), origin, 2 * kMiB);
        Memory().Free(before_fork);
        side.WaitFor(origin.Record());
        Touch(after_fork, origin);
        Memory().Free(after_fork);

        EXPECT_EQ(Use(Memory(), side, 2 * kMiB), before_fork);
        void* const fresh = Use(Memory(), side, 2 * kMiB);
        EXPECT_NE(fresh, after_fork);
        Memory().Free(fresh);
        EXPECT_EQ(Use(Memory(), origin, 2 * kMiB), after_fork);

        // It has been used on both, so neither may have it before the join.
        Touch(before_fork, origin);
        Memory().FreeAfter(before_fork, {origin, side});
        void* const apart = Use(Memory(), origin, 2 * kMiB);
        EXPECT_THAT(apart, ::testing::Not(::testing::AnyOf(before_fork, fresh)));
        origin.WaitFor(side.Record());
        const std::set<void*> joined = {Use(Memory(), origin, 2 * kMiB),
                                        Use(Memory(), origin, 2 * kMiB)};
        EXPECT_EQ(joined, (std::set<void*>{before_fork, fresh}));
        for (void* const block : {before_fork, fresh, apart, after_fork})
            Memory().Free(block, origin);
    });
    Replay(*graph, origin);
}

TEST_P(Graphs, AStreamWhoseDependenciesAreReplacedGetsNothingOfItsPast) {
    fake::Gpu* const gpu = FindDouble(Backend());
    if (gpu == nullptr) GTEST_SKIP() << "it uses the double's own calls";
    const Stream stream(Backend());
    const auto graph = Capture(stream, [&] {
        void* const first = Use(Memory(), stream);
        Memory().Free(first);
        void* const node = *gpu->GetCaptureInfo(stream.GetNative()).nodes;
        gpu->AddDependencies(stream.GetNative(), {}, /*replace=*/true);
        void* const second = Use(Memory(), stream);
        EXPECT_NE(second, first);
        gpu->AddDependencies(stream.GetNative(), {node});
        EXPECT_EQ(Use(Memory(), stream), first);
        for (void* const block : {first, second}) Memory().Free(block);
    });
}

TEST_P(Graphs, AStreamThatTakesANewBufferFollowsItsOwn) {
    const Stream origin(Backend());
    const Stream side(Backend());
    const auto result = MakeResult();
    const auto graph = Capture(origin, [&] {
        Touch(result->Data(), origin);
        side.WaitFor(origin.Record());
        void* const earlier = Memory().Allocate(kBytes, origin);
        SetSlowly(tools::KernelArgument::Memory(earlier), kWords, 1, origin.GetNative());
        Memory().Free(earlier);

        const auto buffer = Memory().AllocateBuffer(kBytes, origin);
        EXPECT_EQ(buffer->Data(), earlier);
        FillAsync(*buffer, kBytes, std::uint32_t{2}, side);
        origin.WaitFor(side.Record());
        CopyAsync(*result, *buffer, kBytes, origin);
    });
    EXPECT_EQ(Memory().GetAllocationCount(), 0U);
    Replay(*graph, origin);
    EXPECT_EQ(ReadWords(*result), Words(kWords, 2));
}

TEST_P(Graphs, AResultOutlivesItsGraphAndAGraphItsResult) {
    const Stream stream(Backend());
    for (const bool graph_first : {true, false}) {
        std::shared_ptr<IMemoryBuffer> result;
        auto graph = Capture(stream, [&] {
            result = Memory().AllocateBuffer(kBytes, stream);
            SetSlowly(*result, kWords, 7, stream.GetNative());
        });
        graph->Launch(stream.GetNative());
        if (graph_first) {
            graph.reset();  // while it runs
            Memory().Trim();
            EXPECT_EQ(ReadWords(*result), Words(kWords, 7));
        } else {
            result.reset();
            auto other =
                Memory().AllocateBuffer(kBytes, {MemoryType::Device, stream, MemoryFlags::Zeroed});
            Memory().Trim();
            Replay(*graph, stream);
            EXPECT_EQ(ReadWords(*other), Words(kWords, 0));
        }
        graph.reset();
        result.reset();
        ExpectAllGivenBack();
    }
}

TEST_P(Graphs, OneThatIsDestroyedWhileItRunsKeepsItsTemporariesToItsEnd) {
    const Stream stream(Backend());
    const auto result = MakeResult();
    Stall(stream.GetNative(), 0);
    auto graph = Capture(stream, [&] {
        Stall(stream.GetNative());
        Chain(Memory(), *result, stream, stream, 3);
    });
    graph->Launch(stream.GetNative());
    graph.reset();
    static_cast<void>(Memory().GetSnapshot());
    Memory().Trim();
    stream.Synchronize();
    EXPECT_EQ(ReadWords(*result), Words(kWords, 3));
    ExpectAllGivenBack();
}

TEST_P(Graphs, TheManagerMayGoFirst) {
    const Stream stream(Backend());
    const auto result = MakeResult();
    const auto graph = Capture(stream, [&] {
        MemoryPool pool(Memory());
        Chain(pool, *result, stream, stream, 3);
    });
    Configure({});
    Replay(*graph, stream);
    EXPECT_EQ(ReadWords(*result), Words(kWords, 3));
}

TEST_P(Graphs, ACaptureThatFailsLosesNothing) {
    if (Backend().GetDeviceInfo().vendor == "AMD" && GetParam() == "HIP") {
        GTEST_SKIP() << "on AMD's runtimes a stream stays unusable after a failed capture";
    }
    const Stream stream(Backend());
    std::shared_ptr<IMemoryBuffer> kept;
    EXPECT_FALSE(CaptureGraph(Backend(), stream.GetNative(), [&] {
        kept = Memory().AllocateBuffer(kBytes, stream);
        void* const dropped = Use(Memory(), stream);
        BreakCapture(Backend(), stream.GetNative());
        EXPECT_THAT(MessageOf<DeviceError>([&] { return Memory().Allocate(1, stream); }),
                    HasSubstr("capture has failed"));
        Memory().Free(dropped);
    }));
    Fill(*kept, kBytes, std::uint32_t{5});
    EXPECT_EQ(ReadWords(*kept), Words(kWords, 5));
    kept.reset();
    ExpectAllGivenBack();
}

TEST_P(Graphs, ThoseOfOnePoolMayBeReplayedInAnyOrder) {
    MemoryPool pool(Memory());
    const Stream stream(Backend());
    const auto input = MakeResult();
    std::vector<std::shared_ptr<IMemoryBuffer>> results;
    std::vector<std::unique_ptr<TestGraph>> graphs;
    for (const std::uint32_t value : {1U, 2U}) {
        graphs.push_back(Capture(stream, [&] {
            const auto scratch = pool.AllocateBuffer(kBytes, stream);
            results.push_back(pool.AllocateBuffer(kBytes, stream));
            const auto more = pool.AllocateBuffer(kBytes, stream);
            FillAsync(*more, kBytes, 100U, stream);
            CopyAsync(*scratch, *input, kBytes, stream);
            Add(*scratch, kWords, value, stream.GetNative());
            CopyAsync(*results.back(), *scratch, kBytes, stream);
        }));
    }
    Replay(*graphs[1], stream);
    Replay(*graphs[0], stream);
    EXPECT_EQ(ReadWords(*results[0]), Words(kWords, 1));
    EXPECT_EQ(ReadWords(*results[1]), Words(kWords, 2));
}

TEST_P(Graphs, ManyWithALittleScratchEachSharePages) {
    const Stream stream(Backend());
    std::set<void*> blocks;
    std::vector<std::unique_ptr<TestGraph>> graphs(1000);
    for (auto& graph : graphs) {
        graph = Capture(stream, [&] {
            void* const scratch = Use(Memory(), stream, 4 * kKiB);
            blocks.insert(scratch);
            Memory().Free(scratch, stream);
        });
    }
    EXPECT_EQ(blocks.size(), graphs.size());
    EXPECT_LE(Memory().GetReservedMemory(), 80 * kMiB);
    graphs.clear();
    ExpectAllGivenBack();
}

TEST_P(Graphs, ThoseOfOnePoolShareItsMemoryButNotWithItsOtherBlocks) {
    MemoryPool pool(Memory(), "shared", {/*graphs_share_memory=*/true});
    const Stream stream(Backend());
    const auto result = MakeResult();
    std::vector<std::unique_ptr<TestGraph>> graphs;
    for (unsigned steps = 2; steps <= 5; ++steps) {
        graphs.push_back(
            Capture(stream, [&] { Chain(pool, *result, stream, stream, steps, 2 * kMiB); }));
        EXPECT_EQ(pool.GetSnapshot().reserved_bytes, 4 * kMiB);
    }
    auto weights = pool.AllocateBuffer(2 * kMiB, {MemoryType::Device, stream, MemoryFlags::Zeroed});
    graphs.erase(graphs.begin());
    pool.Trim();
    for (const auto& graph : graphs) Replay(*graph, stream);
    EXPECT_EQ(ReadWords(*result), Words(kWords, 3 + 4 + 5));
    EXPECT_TRUE(SameBytes(ReadBytes(*weights), Bytes(2 * kMiB)));
    weights.reset();
    graphs.clear();
    ExpectAllGivenBack();
}

TEST_P(Graphs, AResultOfOneThatIsFreedInTheNextServesThatOne) {
    MemoryPool pool(Memory(), "shared", {/*graphs_share_memory=*/true});
    const Stream stream(Backend());
    void* saved = nullptr;
    const auto forward = Capture(stream, [&] { saved = Use(pool, stream, 2 * kMiB); });
    const auto backward = Capture(stream, [&] {
        Touch(saved, stream);
        pool.Free(saved);
        EXPECT_EQ(Use(pool, stream, 2 * kMiB), saved);
    });
    pool.Free(saved);
    stream.Synchronize();
    const auto third = Capture(stream, [&] { pool.Free(Use(pool, stream, 2 * kMiB)); });
    EXPECT_EQ(pool.GetSnapshot().reserved_bytes, 2 * kMiB);
}

TEST_P(Graphs, ABlockThatALaterOneFreesLivesAsLongAsThatOne) {
    const Stream stream(Backend());
    void* block = nullptr;
    auto first = Capture(stream, [&] { block = Use(Memory(), stream); });
    const auto second = Capture(stream, [&] {
        Touch(block, stream);
        Memory().Free(block);
    });
    first.reset();
    Memory().Synchronize();
    EXPECT_EQ(Memory().Trim(), 0U);
    Replay(*second, stream);
}

TEST_P(Graphs, ANewOneFillsTheGapBeforeAnOldResult) {
    MemoryPool pool(Memory());
    const Stream stream(Backend());
    std::set<void*> live;
    static_cast<void>(Capture(stream, [&] {
        std::array<void*, 5> temporaries{};
        for (void*& block : temporaries) block = Use(pool, stream, 512 * kKiB);
        live.insert(Use(pool, stream, 512 * kKiB));
        for (void* const block : temporaries) pool.Free(block);
    }));
    Memory().Synchronize();
    const auto graph = Capture(stream, [&] {
        for (int block = 0; block < 4; ++block) live.insert(Use(pool, stream, 768 * kKiB));
    });
    Replay(*graph, stream);
    EXPECT_EQ(live.size(), 5U);
    for (void* const block : live) pool.Free(block);
}

TEST_P(Graphs, OneThatRanOutOfMemoryLeavesThePoolAsTheEarlierOnesNeedIt) {
    if (!GraphsEnd()) GTEST_SKIP() << "the driver does not say when a graph has gone";
    SetBudget(64 * kMiB);
    MemoryPool pool(Memory());
    const Stream stream(Backend());
    const auto small = Capture(stream, [&] { pool.Free(Use(pool, stream, 256)); });
    const std::size_t needed = Memory().GetReservedMemory();
    const auto exhaust = [&] {
        for (std::vector<std::shared_ptr<IMemoryBuffer>> held;;)
            Touch(held.emplace_back(pool.AllocateBuffer(4 * kMiB, stream))->Data(), stream);
    };
    EXPECT_THROW(static_cast<void>(Capture(stream, exhaust)), OutOfMemory);
    ExpectAllGivenBack(needed);
    Replay(*small, stream);
}

TEST_P(Graphs, AGrowableBufferOfOneLivesAsLongAsItDoes) {
    if (Backend().GetType() != BackendType::CUDA) GTEST_SKIP() << "it needs virtual memory";
    const Stream stream(Backend());
    auto graph = Capture(stream, [&] {
        const auto buffer = Memory().AllocateGrowable(kGiB, stream);
        buffer->Resize(4 * kMiB);
        Touch(buffer->Data(), stream);
    });
    Memory().Synchronize();
    ASSERT_EQ(Memory().GetReservedMemory(), 4 * kMiB);
    Replay(*graph, stream);
    graph.reset();
    ExpectAllGivenBack();
}

TEST_P(Graphs, TwoCapturesAtOnceInOnePoolNeverShareALiveBlock) {
    MemoryPool pool(Memory());
    const Stream outer(Backend());
    const Stream inner(Backend());
    std::unique_ptr<TestGraph> second;
    std::set<void*> live;
    const auto first = Capture(outer, [&] {
        live.insert(Use(pool, outer));
        second = Capture(inner, [&] {
            for (int turn = 0; turn < 3; ++turn) {
                for (const Stream* const stream : {&inner, &outer}) {
                    pool.Free(Use(pool, *stream));
                    EXPECT_TRUE(live.insert(Use(pool, *stream)).second);
                }
            }
        });
    });
    for (void* const block : live) pool.Free(block);
    Replay(*first, outer);
    Replay(*second, inner);
}

TEST_P(Graphs, TheBudgetHoldsInOneAndARefusalLeavesItWhole) {
    SetBudget(32 * kMiB);
    Memory().Free(Memory().Allocate(30 * kMiB));
    Memory().Synchronize();
    const Stream stream(Backend());
    const auto graph = Capture(stream, [&] {
        void* const block = Use(Memory(), stream, 20 * kMiB);
        EXPECT_THROW(static_cast<void>(
                         Memory().Allocate(20 * kMiB, StreamRef::FromNative(stream.GetNative()))),
                     OutOfMemory);
        Memory().Free(block);
    });
    EXPECT_LE(Memory().GetSnapshot().total.peak_reserved_bytes, 32 * kMiB);
    Replay(*graph, stream);
}

TEST_P(Graphs, OneReplaysAfterItsPoolHasBeenSuspended) {
    if (Backend().GetType() != BackendType::CUDA) GTEST_SKIP() << "slabs cannot be suspended";
    MemoryPool pool(Memory());
    const Stream stream(Backend());
    const auto result =
        pool.AllocateBuffer(kBytes, {MemoryType::Device, stream, MemoryFlags::Zeroed});
    const auto graph = Capture(stream, [&] {
        EXPECT_THROW(pool.Suspend(), InvalidArgument);
        Chain(pool, *result, stream, stream, 4);
    });
    graph->Launch(stream.GetNative());
    pool.Suspend(SuspendMode::Keep);
    EXPECT_EQ(Memory().GetSnapshot().types[MemoryType::Device].reserved_bytes, 0U);
    pool.Resume();
    graph->Launch(stream.GetNative());
    pool.Suspend(SuspendMode::OnHost);
    graph->Launch(stream.GetNative());
    pool.Resume();
    EXPECT_EQ(ReadWords(*result), Words(kWords, 12));
    pool.Suspend(SuspendMode::Discard);
    pool.Resume();
    Replay(*graph, stream);
    EXPECT_EQ(ReadWords(*result), Words(kWords, 4));
}

TEST_P(Graphs, AGrowableBufferDoesNotShrinkUnderOne) {
    if (Backend().GetType() != BackendType::CUDA) GTEST_SKIP() << "it needs virtual memory";
    const Stream stream(Backend());
    const auto buffer = Memory().AllocateGrowable(kGiB, stream);
    buffer->Resize(8 * kMiB);
    const auto graph =
        Capture(stream, [&] { FillAsync(*buffer, 8 * kMiB, std::uint8_t{1}, stream); });
    EXPECT_THROW(buffer->Resize(0), InvalidArgument);
    Replay(*graph, stream);
}

}  // namespace
}  // namespace drv_gpu_lib::test
