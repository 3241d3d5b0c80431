// Graph captures on the CUDA double, which notices what a real driver would only crash on.

#include <optional>
#include <thread>

#include "src/order/shared_context.hpp"
#include "tests/support/device_test.hpp"
#include "tests/support/fake_drivers.hpp"

namespace drv_gpu_lib::test {
namespace {

class Captures : public DeviceTest {
protected:
    [[nodiscard]] static fake::Gpu& Gpu() { return fake::FindCuda()->gpu; }

    /// A stream of the application's.
    [[nodiscard]] static void* MakeHandle() {
        void* handle = nullptr;
        EXPECT_EQ(Gpu().CreateStream(0, /*blocking=*/false, &handle), fake::Success);
        return handle;
    }
    /// With null it adopts nothing.
    [[nodiscard]] static DrvGPU Open(void* adopted) {
        const ExternalHandles handles{nullptr, nullptr, adopted};
        return DrvGPU(fake::FindCuda()->open(0, &handles));
    }
    template <typename Work>
    static void Capture(void* handle, Work work) {
        Gpu().SetCapturing(handle, true);
        EXPECT_NO_THROW(work());
        Gpu().SetCapturing(handle, false);
    }
};
DRVGPU_RUN_ON(Captures, "FakeCUDA");

TEST_P(Captures, AStreamMayGoBeforeTheGraphThatKeepsItsMemory) {
    Gpu().DestroyGraphs();
    Backend().Synchronize();
    const std::size_t handles = Gpu().CountHandles();
    for (const bool adopted : {false, true}) {
        void* const handle = MakeHandle();
        std::optional<DrvGPU> gpu = Open(adopted ? handle : nullptr);
        std::vector<std::shared_ptr<IMemoryBuffer>> buffers = {
            gpu->GetMemoryManager().AllocateBuffer(64),
            std::make_shared<GPUBuffer>(&gpu->GetBackend(), 64)};
        std::vector<void*> addresses;
        Capture(handle, [&] {
            for (const auto& buffer : buffers)
                addresses.push_back(buffer->Data(StreamRef::FromNative(handle)));
        });
        buffers.clear();
        EXPECT_EQ(gpu->GetMemoryManager().GetAllocationCount(), 1U);
        if (adopted) gpu.reset();
        Gpu().DestroyStream(0, handle);
        Backend().Synchronize();
        for (void* const address : addresses) EXPECT_TRUE(Gpu().Examine(address));
        Gpu().DestroyGraphs();
        Backend().Synchronize();
        if (gpu) {
            EXPECT_EQ(gpu->GetMemoryManager().GetAllocationCount(), 0U);
        }
        gpu.reset();
        for (void* const address : addresses) EXPECT_FALSE(Gpu().Examine(address));
    }
    EXPECT_EQ(Gpu().CountHandles(), handles);
}

TEST_P(Captures, ABatchWithAPageablePieceIsRefusedBeforeAnyJoinsTheGraph) {
    const Stream stream(Backend());
    const auto buffer = Memory().AllocateBuffer(10'000, stream);
    const std::uint8_t byte = 0;
    std::vector<CopyItem> items;
    items.reserve(2501);
    for (std::size_t i = 0; i < 2500; ++i)
        items.push_back({{*buffer, 4 * i}, {*buffer, (4 * i) + 2}, 1});
    items.push_back({{*buffer, 1}, &byte, 1});
    Capture(stream.GetNative(),
            [&] { EXPECT_THROW(CopyBatchAsync(items, stream), InvalidArgument); });
}

TEST_P(Captures, AGraphKeepsTheWholeOfASliceAndItsStreamBecomesNobodysOwn) {
    const Stream stream(Backend());
    auto slice = MakeSlice(*Memory().AllocateBuffer(64), {8}, {});
    Capture(stream.GetNative(), [&] {
        static_cast<void>(slice->Data(stream));
        EXPECT_THROW(SetOwnStream(*slice, stream), InvalidArgument);
        EXPECT_THROW(static_cast<void>(MakeSlice(*slice, {}, stream)), InvalidArgument);
    });
    slice.reset();
    EXPECT_EQ(Memory().GetAllocationCount(), 1U);
    Gpu().DestroyGraphs();
    EXPECT_EQ(Memory().GetAllocationCount(), 0U);
}

TEST_P(Captures, AnAccessInOneLeavesLaterAccessesWhole) {
    const Stream stream(Backend());
    const auto buffer = Memory().AllocateBuffer(64, MemoryType::Shared);
    Capture(stream.GetNative(), [&] { const DeviceAccess access(*buffer, stream); });
    EXPECT_NE(buffer->GetMappedPointer(), nullptr);
    {
        const DeviceAccess access(*buffer, stream);
        SetSlowly(*buffer, 16, 7, stream.GetNative());
    }
    EXPECT_EQ(*buffer->Data<std::uint32_t>(), 7U);
    Gpu().DestroyGraphs();
}

TEST_P(Captures, NoWaitForTheWholeDeviceBreaksOne) {
    Gpu().Configure({/*concurrent_managed=*/false});
    DrvGPU other = Open(nullptr);
    Gpu().Configure({});
    const auto unified = other.GetMemoryManager().AllocateBuffer(64, MemoryType::Unified);
    const Stream stream(Backend());
    Capture(stream.GetNative(), [&] {
        EXPECT_THROW(other.Synchronize(), InvalidArgument);
        static_cast<void>(DeviceAccess(*unified));
    });
    EXPECT_NE(unified->GetMappedPointer(), nullptr);
}

TEST_P(Captures, UnpooledMemoryIsRefusedOnAnAdoptedStreamInOne) {
    const Stream stream(Backend());
    const DrvGPU gpu = Open(stream.GetNative());
    Capture(stream.GetNative(), [&] {
        EXPECT_THROW(static_cast<void>(gpu.GetBackend().Allocate(64, MemoryFlags::Zeroed)),
                     InvalidArgument);
        EXPECT_THROW(GPUBuffer(&gpu.GetBackend(), 64), InvalidArgument);
    });
}

TEST_P(Captures, ARegistrationThatEndsInOneStillWaitsForTheOtherStreams) {
    const Stream copying(Backend());
    const Stream capturing(Backend());
    Words host(16);
    std::optional<HostRegistration> pinned(std::in_place, Backend(), host.data(), 64);
    const auto device = Memory().AllocateBuffer(64, copying);
    SetSlowly(*device, 16, 7, copying.GetNative());
    CopyAsync(host.data(), *device, 64, copying);
    Capture(capturing.GetNative(), [&] { pinned.reset(); });
    EXPECT_EQ(host, Words(16, 7));
}

TEST_P(Captures, WhatIsFreedOnAHandleInOneIsReusedWhenTheGraphHasGone) {
    for (const bool known_before : {true, false}) {
        SetBudget(64 * kMiB);
        const Stream owner(Backend());
        const StreamRef handle = StreamRef::FromNative(owner.GetNative());
        void* const block = Memory().Allocate(48 * kMiB, known_before ? handle : StreamRef());
        Capture(owner.GetNative(), [&] { Memory().Free(block, handle); });
        EXPECT_THROW(static_cast<void>(Memory().Allocate(48 * kMiB)), OutOfMemory);
        Gpu().DestroyGraphs();
        EXPECT_NO_THROW(Memory().Free(Memory().Allocate(48 * kMiB)));
    }
}

TEST_P(Captures, AnAllocationThatHitsTheCacheAlsoCoversWhatWasFreedInOne) {
    void* const handle = MakeHandle();
    const StreamRef stream = StreamRef::FromNative(handle);
    void* const block = Memory().Allocate(48 * kMiB, stream);
    Memory().Free(Memory().Allocate(64, stream), stream);
    Capture(handle, [&] { Memory().Free(block); });
    Memory().Free(Memory().Allocate(64, stream), StreamRef());
    Gpu().DestroyStream(0, handle);
    Memory().Trim();
    EXPECT_EQ(Memory().GetReservedMemory(), 0U);
}

TEST_P(Captures, ManyOnOneHandleLeaveABufferWithOneStreamToWaitFor) {
    const Stream owner(Backend());
    const StreamRef handle = StreamRef::FromNative(owner.GetNative());
    const auto buffer = Memory().AllocateBuffer(64);
    const auto count_streams = [&](int captures) {
        for (int i = 0; i < captures; ++i) {
            Capture(owner.GetNative(), [&] { static_cast<void>(buffer->Data(handle)); });
            FillAsync(*buffer, 64, std::uint8_t{1}, handle);
        }
        return detail::DeviceContext::Of(Backend()).GetShared()->GetStreams().GetAll().size();
    };
    const std::size_t streams = count_streams(1);
    EXPECT_LE(count_streams(100), streams);
    Gpu().DestroyGraphs();
}

TEST_P(Captures, OneOnAPerThreadStreamComesAfterThatOfAnotherThread) {
    void* const per_thread = fake::ToPointer(2);
    const StreamRef handle = StreamRef::FromNative(per_thread);
    const auto buffer = Memory().AllocateBuffer(64, {MemoryType::Shared, handle});
    const auto* const words = buffer->Data<std::uint32_t>();
    SetSlowly(*buffer, 16, 7, per_thread);
    std::thread([&] {
        Capture(per_thread, [&] { static_cast<void>(buffer->Data(handle)); });
        EXPECT_EQ(*words, 7U);
    }).join();
    Gpu().DestroyGraphs();
}

TEST_P(Captures, WhatAGraphKeptGoesAtTheNextAllocationOfABuffer) {
    const Stream stream(Backend());
    GPUBuffer memory(&Backend(), 64);
    static_cast<void>(Memory().AllocateBuffer(64));
    bool deleted = false;
    {
        ExternalOptions options;
        options.deleter = [&](void* /*pointer*/) { deleted = true; };
        ExternalPointerAdapter adapter(&Backend(), memory.GetDevicePointer(), 64, options);
        Capture(stream.GetNative(), [&] { static_cast<void>(adapter.Data(stream)); });
    }
    Backend().Synchronize();
    EXPECT_FALSE(deleted);
    Gpu().DestroyGraphs();
    static_cast<void>(Memory().AllocateBuffer(64));
    EXPECT_TRUE(deleted);
}

TEST_P(Captures, AFacadeMayGoDuringOneAndItsMemoryStillReturns) {
    const std::size_t handles = Gpu().CountHandles();
    void* handle = nullptr;
    ASSERT_EQ(Gpu().CreateStream(1, /*blocking=*/false, &handle), fake::Success);
    Capture(handle, [&] {
        const DrvGPU gpu(fake::FindCuda()->open(1, nullptr));
        static_cast<void>(
            gpu.GetMemoryManager().AllocateBuffer(64)->Data(StreamRef::FromNative(handle)));
    });
    Gpu().DestroyGraphs();
    Gpu().DestroyStream(1, handle);
    fake::FindCuda()->open(1, nullptr)->Synchronize();
    EXPECT_EQ(Gpu().CountHandles(), handles);
}

TEST_P(Captures, AGraphIsWatchedOnceHoweverManyBuffersItUses) {
    const Stream stream(Backend());
    std::vector<std::shared_ptr<IMemoryBuffer>> buffers(100);
    for (auto& buffer : buffers) buffer = Memory().AllocateBuffer(64, stream);
    for (const std::size_t graphs : {1U, 2U}) {
        Capture(stream.GetNative(), [&] {
            for (std::size_t use = 0; use < 300; ++use)
                static_cast<void>(buffers[use % 100]->Data(stream));
        });
        EXPECT_EQ(Gpu().CountGraphObjects(), graphs);
    }
    buffers.clear();
    EXPECT_EQ(Memory().GetAllocationCount(), 100U);
    Gpu().DestroyGraphs();
    EXPECT_EQ(Memory().GetAllocationCount(), 0U);
}

TEST_P(Captures, TheLegacyHandleIsTheDefaultStream) {
    const StreamRef legacy = StreamRef::FromNative(fake::ToPointer(1));
    const Stream borrowed = Stream::Borrow(Backend(), fake::ToPointer(1));
    void* const block = Memory().Allocate(kMiB, legacy);
    SetSlowly(tools::KernelArgument::Memory(block), 1, 1, nullptr, 5);
    for (const StreamRef stream : {legacy, StreamRef(borrowed)}) {
        Memory().Free(block);
        ASSERT_EQ(Memory().Allocate(kMiB, stream), block);
    }
    Memory().Free(block);
}

TEST_P(Captures, TrimGivesBackTheFreesOfOtherHandlesDuringOne) {
    const Stream first(Backend());
    void* const second = MakeHandle();
    const StreamRef freeing = StreamRef::FromNative(first.GetNative());
    for (int i = 0; i < 20; ++i) Memory().Free(Memory().Allocate(4 * kMiB, freeing), freeing);
    void* const block = Memory().Allocate(64);
    Capture(second, [&] {
        Memory().Free(block, StreamRef::FromNative(second));
        Memory().Trim();
    });
    EXPECT_EQ(Memory().GetReservedMemory(), 2 * kMiB) << "the graph keeps its block";
    Gpu().DestroyGraphs();
    Gpu().DestroyStream(0, second);
    Memory().Trim();
    EXPECT_EQ(Memory().GetReservedMemory(), 0U);
}

}  // namespace
}  // namespace drv_gpu_lib::test
