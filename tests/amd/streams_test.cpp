// Streams, events and captures on AMD's runtime.

#include <algorithm>
#include <numeric>
#include <optional>
#include <set>
#include <thread>

#include "tests/amd/amd_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class AmdStreams : public AmdTest {};
DRVGPU_RUN_ON(AmdStreams, "HIP");

TEST_P(AmdStreams, AHeldQueueKeepsItsWorkAndItsFollowersPending) {
    const Stream first(Backend());
    const Stream second(Backend());
    const auto buffer = Memory().AllocateBuffer(64, first);
    Hold(first.GetNative());
    const Event filled = FillAsync(*buffer, 64, 7U, first);
    Event followed;
    EXPECT_TRUE(ReturnsWhileHeld([&] {
        second.WaitFor(filled);
        followed = second.Record();
    }));
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    EXPECT_FALSE(filled.IsReady());
    EXPECT_FALSE(followed.IsReady());
    Release();
    followed.Wait();
    EXPECT_TRUE(filled.IsReady());
    EXPECT_EQ(ReadWords(*buffer), Words(16, 7));
}

TEST_P(AmdStreams, AnEventOfADeadStreamLeavesItsSuccessorsAlone) {
    // Some of the new streams lie where the old ones did, so a read of those meets a capture.
    std::vector<Handle> handles(8);
    std::vector<Event> events;
    for (Handle& handle : handles) {
        handle = MakeHandle();
        Stall(handle.get(), 0.1);
        events.push_back(Stream::Borrow(Backend(), handle.get(), {/*timing=*/true}).Record());
        Memory().Free(Memory().Allocate(kMiB, Name(handle)), Name(handle));
        events.front().Wait();  // Nothing else puts the first event before the last.
    }
    for (Handle& handle : handles) handle.reset();
    for (Handle& handle : handles) handle = MakeHandle();
    const Stream follower(Backend());
    for (const Handle& handle : handles) {
        Capture(handle.get(), [&] {
            for (const Event& event : events) {
                follower.WaitFor(event);
                event.Wait();
                EXPECT_TRUE(event.IsReady());
                EXPECT_EQ(event.GetSecondsSince(event), 0);
            }
            Memory().Free(Memory().Allocate(4 * kMiB, follower));
        });
    }
    EXPECT_GT(events.back().GetSecondsSince(events.front()), 0);
}

TEST_P(AmdStreams, AnEventFromBeforeACaptureServesDuringIt) {
    const Stream capturing(Backend());
    const Stream follower(Backend());
    const auto buffer = Memory().AllocateBuffer(64, follower);
    void* const words = buffer->Data();
    Hold(capturing.GetNative());
    SetSlowly(tools::KernelArgument::Memory(words), 16, 7, capturing.GetNative());
    const Event event = capturing.Record();
    Capture(capturing.GetNative(), [&] {
        EXPECT_FALSE(event.IsReady());
        Release();
        follower.WaitFor(event);
        EXPECT_EQ(ReadWords(*buffer), Words(16, 7));
        event.Wait();
        EXPECT_TRUE(event.IsReady());
        while (!follower.IsIdle()) std::this_thread::yield();
    });
}

TEST_P(AmdStreams, ThePoolServesOtherStreamsDuringACapture) {
    SetBudget(64 * kMiB);
    const Stream other(Backend());
    const Handle handle = MakeHandle();
    void* const block = Memory().Allocate(48 * kMiB, Name(handle));
    SetSlowly(tools::KernelArgument::Memory(block), 16, 1, handle.get(), 3);
    Memory().Free(block, Name(handle));  // which records an event
    Capture(handle.get(), [&] {
        auto buffer = Memory().AllocateBuffer(48 * kMiB, other);
        Fill(*buffer, 64, 2U);
        std::this_thread::sleep_for(std::chrono::milliseconds(200));
        EXPECT_EQ(ReadWords(*buffer).front(), 2U);
        buffer.reset();
        Memory().Trim();
    });
    EXPECT_EQ(Memory().GetReservedMemory(), 0U);
}

TEST_P(AmdStreams, AnEventInACaptureForksAndJoinsIt) {
    const Stream origin(Backend());
    const Stream branch(Backend());
    GPUBuffer buffer(&Backend(), 64);
    void* const words = buffer.GetDevicePointer();
    origin.Record().Wait();  // The pool now has a complete event to hand out again.
    const Handle graph = Capture(origin.GetNative(), [&] {
        branch.WaitFor(origin.Record());
        DRVGPU_EXPECT_HIP(hipMemsetAsync, words, 1, std::size_t{64}, branch.GetNative());
        origin.WaitFor(branch.Record());
    });
    std::size_t nodes = 0;
    DRVGPU_EXPECT_HIP(hipGraphGetNodes, graph.get(), nullptr, &nodes);
    EXPECT_EQ(nodes, 1U);
}

constexpr Bytes::value_type kUntouched{0xAB};

/// Fresh blocks of every small size, among which malloc hands out again what was just freed.
std::vector<Bytes> TakeFreedHostMemory() {
    std::vector<Bytes> blocks;
    blocks.reserve(1024);
    for (std::size_t i = 0; i < 1024; ++i) blocks.emplace_back(8 + (i / 8 * 16), kUntouched);
    return blocks;
}

bool AreUntouched(const std::vector<Bytes>& blocks) {
    return std::all_of(blocks.begin(), blocks.end(),
                       [](const Bytes& block) { return block == Bytes(block.size(), kUntouched); });
}

TEST_P(AmdStreams, TheEndOfACaptureWritesToNoEventThatWentDuringIt) {
    const Stream stream(Backend());
    std::vector<Bytes> blocks;
    Capture(stream.GetNative(), [&] {
        for (int i = 0; i < 3; ++i) static_cast<void>(stream.Record());
        blocks = TakeFreedHostMemory();
    });
    EXPECT_TRUE(AreUntouched(blocks));
}

TEST_P(AmdStreams, TheEndOfACaptureWritesToNoBranchThatWentDuringIt) {
    const Stream origin(Backend());
    GPUBuffer buffer(&Backend(), 64);
    void* const words = buffer.GetDevicePointer();
    std::optional<Stream> branch(std::in_place, Backend());
    std::vector<Bytes> blocks;
    const Handle graph = Capture(origin.GetNative(), [&] {
        const Event fork = origin.Record();
        branch->WaitFor(fork);
        DRVGPU_EXPECT_HIP(hipMemsetAsync, words, 1, std::size_t{64}, branch->GetNative());
        origin.WaitFor(branch->Record());
        branch.reset();
        blocks = TakeFreedHostMemory();
    });
    EXPECT_NE(graph, nullptr);
    EXPECT_TRUE(AreUntouched(blocks));
}

TEST_P(AmdStreams, TheLegacyHandleIsTheDefaultStream) {
    void* const legacy = reinterpret_cast<void*>(1);
    const Bytes data = MakeBytes(kMiB);
    const DrvGPU adopting(AdoptBackend(BackendType::ROCm, 0, {nullptr, nullptr, legacy}));
    for (MemoryManager* const memory : {&Memory(), &adopting.GetMemoryManager()}) {
        const Stream borrowed = Stream::Borrow(memory->GetBackend(), legacy);
        for (const StreamRef stream : {StreamRef::FromNative(legacy), StreamRef(borrowed)}) {
            const auto buffer = memory->AllocateBuffer(kMiB, stream);
            FillAsync(*buffer, kMiB, 1U, stream);
            borrowed.WaitFor(CopyAsync(*buffer, data.data(), kMiB, stream));
            borrowed.Synchronize();
            EXPECT_TRUE(borrowed.IsIdle());
            EXPECT_TRUE(SameBytes(ReadBytes(*buffer), data));
        }
    }
}

TEST_P(AmdStreams, AStreamGoesWithoutWaitingAndItsWorkStillRuns) {
    const auto buffer = Memory().AllocateBuffer(64);
    std::optional<Stream> stream(std::in_place, Backend());
    void* const busy = stream->GetNative();
    Hold(busy);
    SetSlowly(*buffer, 16, 7, busy);
    const Event event = stream->Record();
    EXPECT_TRUE(ReturnsWhileHeld([&] { stream.reset(); }));
    EXPECT_FALSE(event.IsReady());
    // A new stream does not inherit the work.
    stream.emplace(Backend());
    EXPECT_TRUE(ReturnsWhileHeld([&] { stream->Synchronize(); }));
    Release();
    event.Wait();
    EXPECT_EQ(ReadWords(*buffer), Words(16, 7));
}

TEST_P(AmdStreams, AKeptStreamServesOnlyAtItsOwnPriority) {
    for (const int priority : {1, 0, -1, 1, 0}) {
        const Stream stream(Backend(), {false, priority});
        int native = 9;
        DRVGPU_EXPECT_HIP(hipStreamGetPriority, stream.GetNative(), &native);
        EXPECT_EQ(native, -priority);
    }
}

TEST_P(AmdStreams, StreamsThatComeAndGoDoNotPileUp) {
    std::set<void*> handles;
    for (int i = 0; i < 100; ++i) {
        const Stream stream(Backend());
        handles.insert(stream.GetNative());
        Stall(stream.GetNative(), 0);
        stream.Synchronize();
    }
    EXPECT_LE(handles.size(), 4U);
}

TEST_P(AmdStreams, AGraphKeepsItsMemoryUntilItsLastInstanceGoes) {
    const Stream stream(Backend());
    auto source = Memory().AllocateBuffer(64, stream);
    const auto result = Memory().AllocateBuffer(64, stream);
    Fill(*source, 64, 7U);
    Handle graph = Capture(stream.GetNative(), [&] { CopyAsync(*result, *source, 64, stream); });
    void* instance = nullptr;
    DRVGPU_EXPECT_HIP(hipGraphInstantiate, &instance, graph.get(), nullptr, nullptr,
                      std::size_t{0});
    source.reset();
    graph.reset();
    Memory().Synchronize();
    EXPECT_EQ(Memory().GetAllocationCount(), 2U);

    // The instance goes while its launch is pending.
    Stall(stream.GetNative(), 3);
    DRVGPU_EXPECT_HIP(hipGraphLaunch, instance, stream.GetNative());
    DRVGPU_EXPECT_HIP(hipGraphExecDestroy, instance);
    Fill(*Memory().AllocateBuffer(64), 64, 9U);
    EXPECT_TRUE(Memory().GetAllocationCount() == 2 || stream.IsIdle());
    EXPECT_EQ(ReadWords(*result), Words(16, 7));

    const std::size_t left = GetHipVersion() >= 603 ? 1 : 2;
    for (int i = 0; i < 500 && Memory().GetAllocationCount() != left; ++i) {
        Memory().Synchronize();  // The runtime lets go on a thread of its own.
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    EXPECT_EQ(Memory().GetAllocationCount(), left);
}

TEST_P(AmdStreams, ACaptureAllocatesAndReusesOnEveryRuntime) {
    const Stream stream(Backend());
    const auto result = Memory().AllocateBuffer(64, stream);
    std::set<void*> blocks;
    const Handle graph = Capture(stream.GetNative(), [&] {
        for (std::uint32_t word = 0; word < 16; ++word) {
            const auto temporary = Memory().AllocateBuffer(64, stream);
            blocks.insert(temporary->Data());
            FillAsync(*temporary, 64, word, stream);
            CopyAsync({*result, sizeof word * word}, *temporary, sizeof word, stream);
        }
    });
    EXPECT_EQ(blocks.size(), 1U);
    void* instance = nullptr;
    DRVGPU_EXPECT_HIP(hipGraphInstantiateWithFlags, &instance, graph.get(), 0ULL);
    DRVGPU_EXPECT_HIP(hipGraphLaunch, instance, stream.GetNative());
    Words counting(16);
    std::iota(counting.begin(), counting.end(), 0U);
    EXPECT_EQ(ReadWords(*result), counting);
    DRVGPU_EXPECT_HIP(hipGraphExecDestroy, instance);
}

TEST_P(AmdStreams, NoWaitForOneDeviceBreaksACaptureOnAnother) {
    const std::shared_ptr<IBackend> other = CreateBackend(BackendType::ROCm, 1);
    const Stream capturing(*other);
    const Handle handle = MakeHandle();
    for (int i = 0; i < 20; ++i)
        Memory().Free(Memory().Allocate(4 * kMiB, Name(handle)), Name(handle));
    Capture(capturing.GetNative(), [&] {
        EXPECT_THROW(Backend().Synchronize(), InvalidArgument);
        Memory().Trim();
    });
    Memory().Trim();
    EXPECT_EQ(Memory().GetReservedMemory(), 0U);
}

}  // namespace
}  // namespace drv_gpu_lib::test
