// What one real GPU cannot show, on the fake drivers.

#include <thread>

#include "tests/support/device_test.hpp"
#include "tests/support/fake_drivers.hpp"
#include "tests/support/faults.hpp"

namespace drv_gpu_lib::test {
namespace {

class FakeGpus : public DeviceTest {
protected:
    static constexpr std::size_t kWords = 1000;
    static constexpr std::size_t kBytes = kWords * sizeof(std::uint32_t);

    void SetUp() override {
        DeviceTest::SetUp();
        if (driver_ != nullptr) handles_ = driver_->gpu.CountHandles();
    }
    void TearDown() override {
        if (driver_ != nullptr) {
            driver_->gpu.Configure({});
            EXPECT_EQ(driver_->gpu.CountHandles(), handles_);
        }
        DeviceTest::TearDown();
    }

    [[nodiscard]] const fake::Driver& Driver() const { return *driver_; }
    [[nodiscard]] bool IsCuda() const { return GetParam() == "FakeCUDA"; }
    [[nodiscard]] DrvGPU Open(int device) const { return DrvGPU(driver_->open(device, nullptr)); }

    void AddOn(int device, const tools::KernelArgument& words, std::uint32_t value) const {
        fake::MakeKernels(driver_->gpu, device)->Run("add", {kWords}, {words, kWords, value});
    }
    void SetSlowlyOn(int device, IMemoryBuffer& words, std::uint32_t value) const {
        fake::MakeKernels(driver_->gpu, device)
            ->Run("set_slowly", {}, {words, kWords, value, 20'000U, 0U});
    }

    /// Allocates, copies on a stream and frees, and calls `between` after each.
    void UseDeviceOne(const std::function<void()>& between) const {
        {
            DrvGPU gpu = Open(1);
            between();
            const Stream stream(gpu.GetBackend());
            for (const MemoryType type : gpu.GetBackend().GetDeviceInfo().memory_types) {
                const auto buffer = gpu.GetMemoryManager().AllocateBuffer(kBytes, type);
                between();
                if (type != MemoryType::Host) {
                    EXPECT_EQ(driver_->gpu.Examine(buffer->Data()).value_or(fake::Area{}).device,
                              1);
                }
                FillAsync(*buffer, kBytes, 5U, stream);
                between();
                EXPECT_EQ(ReadWords(*buffer), Words(kWords, 5));
                between();
            }
            EXPECT_GT(gpu.GetMemoryManager().Trim(), 0U);
            between();
        }
        between();
    }

private:
    const fake::Driver* driver_ = fake::FindDriver(GetParam());
    std::size_t handles_ = 0;
};
DRVGPU_RUN_ON(FakeGpus, "Fake");

TEST_P(FakeGpus, NoticeBrokenRules) {
    fake::Gpu& gpu = Driver().gpu;
    void* memory = nullptr;
    void* event = nullptr;
    EXPECT_EQ(gpu.Allocate(-1, fake::Kind::Device, 8, &memory), fake::InvalidContext);
    ASSERT_EQ(gpu.Allocate(0, fake::Kind::Device, 8, &memory), fake::Success);
    ASSERT_EQ(gpu.CreateEvent(0, false, &event), fake::Success);
    gpu.Fill(0, nullptr, memory, 9, 0, 1);
    gpu.Fill(0, nullptr, memory, 8, 0, 1);
    gpu.Record(0, event, nullptr);
    gpu.Record(0, event, nullptr);
    gpu.Free(0, fake::Kind::Device, memory);
    gpu.DestroyEvent(1, event);
    gpu.FinishEvent(0, event, true);
    std::vector<std::string> expected = {
        "call with no context", "fill that is misaligned or outside accessible memory",
        fake::kReleaseInUse, fake::kReleaseElsewhere, "use of a dead event"};
    if (!IsCuda()) expected.emplace_back("record of an event that is pending");
    EXPECT_THAT(gpu.TakeViolations(), ::testing::UnorderedElementsAreArray(expected));
}

TEST_P(FakeGpus, AFreshThreadIsLeftAsItBegan) {
    std::thread([&] {
        UseDeviceOne([&] { EXPECT_EQ(Driver().get_current(), IsCuda() ? -1 : 0); });
    }).join();
}

TEST_P(FakeGpus, TheCallersDeviceStaysCurrent) {
    for (const int own : {0, 1}) {
        std::thread([&] {
            Driver().set_current(own);
            UseDeviceOne([&] { EXPECT_EQ(Driver().get_current(), own); });
        }).join();
    }
}

TEST_P(FakeGpus, CopiesGoBetweenDevicesWithOrWithoutPeerAccess) {
    for (const bool peers : {false, true}) {
        Driver().gpu.Configure({true, peers});
        DrvGPU first = Open(0);
        DrvGPU second = Open(1);
        const auto here = first.GetMemoryManager().AllocateBuffer(kBytes);
        const auto there = second.GetMemoryManager().AllocateBuffer(kBytes);
        SetSlowlyOn(0, *here, 3);
        Copy(*there, *here, kBytes);
        AddOn(1, *there, 1);
        const Stream stream(first.GetBackend());
        CopyAsync(*here, *there, kBytes, stream);
        EXPECT_EQ(ReadWords(*here), Words(kWords, 4));
        const Route route = peers ? Route::Peer : Route::Relayed;
        EXPECT_EQ(GetTransferStatistics(first.GetBackend())[route] +
                      GetTransferStatistics(second.GetBackend())[route],
                  2 * kBytes);
    }
}

TEST_P(FakeGpus, SuspendWaitsForACopyThatTheOtherDeviceRuns) {
    if (!IsCuda()) GTEST_SKIP() << "slabs cannot be suspended";
    for (const bool dropped : {false, true}) {
        DrvGPU first = Open(0);
        DrvGPU second = Open(1);
        MemoryPool pool(first.GetMemoryManager());
        auto here = pool.AllocateBuffer(kBytes);
        const auto there = second.GetMemoryManager().AllocateBuffer(kBytes);
        Fill(*here, kBytes, 3U);
        SetSlowlyOn(1, *there, 1);
        const Stream stream(second.GetBackend());
        const Event copied = CopyAsync(*there, *here, kBytes, stream);
        if (dropped) here.reset();
        pool.Suspend();
        EXPECT_TRUE(copied.IsReady());
        EXPECT_EQ(ReadWords(*there), Words(kWords, 3));
    }
}

TEST_P(FakeGpus, APeerReachesMemoryFromBeforeAndAfterItsAccessBegan) {
    DrvGPU owner = Open(0);
    DrvGPU peer = Open(1);
    const AllocationOptions zeroed{MemoryType::Device, {}, MemoryFlags::Zeroed};
    const auto before = owner.GetMemoryManager().AllocateBuffer(kBytes, zeroed);
    ASSERT_TRUE(peer.GetBackend().Find<IPeerCopy>()->CanReach(owner.GetBackend()));
    const auto after = owner.GetMemoryManager().AllocateBuffer(8 * kMiB, zeroed);
    owner.Synchronize();
    AddOn(1, *before, 1);
    AddOn(1, *after, 2);
    peer.Synchronize();
    EXPECT_EQ(ReadWords(*before).front(), 1U);
    EXPECT_EQ(ReadWords(*after).front(), 2U);
}

TEST_P(FakeGpus, PeerAccessThatTheProgramEnablesItselfCoversEveryKindOfPool) {
    if (!IsCuda()) GTEST_SKIP() << "slabs are ordinary allocations";
    DrvGPU owner = Open(0);
    DrvGPU peer = Open(1);
    MemoryPool pool(owner.GetMemoryManager());
    const Stream library =
        detail::BorrowLibraryStream(owner.GetBackend(), detail::Library::CuPy, nullptr, true);
    const auto plain = owner.GetMemoryManager().AllocateBuffer(kBytes);
    const auto of_pool = pool.AllocateBuffer(kBytes);
    const auto growable = pool.AllocateGrowable(kGiB);
    growable->Resize(kBytes);
    void* const of_cupy = owner.GetMemoryManager().Allocate(kBytes, library);
    const std::vector<void*> all = {plain->Data(), of_pool->Data(), growable->Data(), of_cupy};
    for (void* const words : all) Fill(words, kBytes, 0U);
    static_cast<void>(Driver().gpu.EnablePeer(1, 0));

    for (std::uint32_t turn = 1; turn <= 3; ++turn) {
        for (void* const words : all) AddOn(1, tools::KernelArgument::Memory(words), 1);
        peer.Synchronize();
        for (void* const words : all) {
            Words read(kWords);
            owner.GetBackend().MemcpyDeviceToHost(read.data(), words, kBytes);
            EXPECT_EQ(read, Words(kWords, turn));
        }
        turn == 1 ? pool.Suspend() : pool.Resume();
    }
    owner.GetMemoryManager().Free(of_cupy);
}

TEST_P(FakeGpus, TheDriversOwnCopyOnAnotherDeviceReadsThePoolWithOrWithoutPeerAccess) {
    for (const bool peers : {false, true}) {
        Driver().gpu.Configure({true, peers});
        DrvGPU first = Open(0);
        DrvGPU second = Open(1);
        const auto here = first.GetMemoryManager().AllocateBuffer(kBytes);
        const auto there = second.GetMemoryManager().AllocateBuffer(kBytes);
        Fill(*here, kBytes, 3U);
        EXPECT_EQ(Driver().gpu.Copy(1, nullptr, there->Data(), here->Data(), {kBytes}),
                  fake::Success);
        EXPECT_EQ(ReadWords(*there), Words(kWords, 3));
        if (IsCuda()) MemoryPool(first.GetMemoryManager()).Suspend();
    }
}

TEST_P(FakeGpus, AVariableChoosesBetweenPagesAndSlabs) {
    if (!IsCuda()) GTEST_SKIP() << "it has only slabs";
    for (const bool pages : {false, true}) {
        Driver().gpu.Configure({true, /*peers=*/!pages});
        const ScopedVariable chosen("DRVGPU_VIRTUAL_MEMORY", pages ? "1" : "0");
        DrvGPU gpu = Open(0);
        const auto buffer = gpu.GetMemoryManager().AllocateBuffer(kBytes);
        EXPECT_EQ(Driver().gpu.FindAddresses(buffer->Data()).size != 0, pages);
    }
}

TEST_P(FakeGpus, TheKernelGetsNoMemoryOfTheOtherDeviceAndRunsNotWhereItWouldTakeManagedMemory) {
    const auto count_moved = [](const DrvGPU& gpu, const Source& source) {
        const auto target = gpu.GetMemoryManager().AllocateBuffer(2 * kBytes);
        Copy(PitchedCopy{*target, {8}, source, {}, {4, kWords}});
        EXPECT_EQ(ReadWords(*target).at(2 * (kWords - 1)), 7U);
        return GetTransferStatistics(gpu.GetBackend()).kernel_bytes;
    };
    {
        const DrvGPU near = Open(0);
        const DrvGPU far = Open(1);
        const Buffer<std::uint32_t> words(far.GetMemoryManager(), Words(kWords, 7));
        EXPECT_EQ(count_moved(near, words), 0U);
        EXPECT_EQ(count_moved(near, words.Data()), 0U);
        EXPECT_EQ(count_moved(far, words), IsCuda() ? kBytes : 0);
    }
    Driver().gpu.Configure({/*concurrent_managed=*/false});
    const DrvGPU gpu = Open(0);
    EXPECT_EQ(count_moved(gpu, Buffer<std::uint32_t>(gpu.GetMemoryManager(), Words(kWords, 7))),
              0U);
}

TEST_P(FakeGpus, APointerOrStreamOfTheOtherDeviceIsRefused) {
    DrvGPU first = Open(0);
    DrvGPU second = Open(1);
    GPUBuffer remote(&second.GetBackend(), kBytes);
    EXPECT_THAT(MessageOf<InvalidArgument>(
                    [&] { ExternalPointerAdapter(&first.GetBackend(), remote.Data(), kBytes); }),
                HasSubstr("device 1"));
    const Stream stream(second.GetBackend());
    EXPECT_THROW(static_cast<void>(first.GetMemoryManager().AllocateBuffer(kBytes, stream)),
                 InvalidArgument);
    EXPECT_EQ(first.GetMemoryManager().GetAllocationCount(), 0U);
}

TEST_P(FakeGpus, ABareHandleOfTheOtherDeviceIsRefused) {
    if (!IsCuda()) GTEST_SKIP() << "HIP cannot tell the device of a bare handle";
    const DrvGPU first = Open(0);
    const DrvGPU second = Open(1);
    const Stream stream(second.GetBackend());
    EXPECT_THROW(static_cast<void>(Stream::Borrow(first.GetBackend(), stream.GetNative())),
                 InvalidArgument);
    const ExternalHandles handles{nullptr, nullptr, stream.GetNative()};
    EXPECT_THROW(Driver().open(0, &handles), InvalidArgument);
}

TEST_P(FakeGpus, AFreeMayFollowAStreamOfTheOtherDevice) {
    const DrvGPU near = Open(0);
    const DrvGPU far = Open(1);
    MemoryManager& memory = near.GetMemoryManager();
    const Stream theirs = Stream::Borrow(far.GetBackend(), nullptr);
    const auto busy = far.GetMemoryManager().AllocateBuffer(kBytes);
    void* const block = memory.Allocate(kBytes);
    SetSlowlyOn(1, *busy, 1);
    memory.FreeAfter(block, {StreamRef(), theirs});
    EXPECT_EQ(memory.GetAllocationCount(), 0U);
    void* const next = memory.Allocate(kBytes);
    EXPECT_TRUE(next != block || theirs.IsIdle());
    memory.Free(next, 0);  // NOLINT(modernize-use-nullptr): as CUDA programs name that stream
}

TEST_P(FakeGpus, TheOtherDevicesAllocationIsNotFreed) {
    DrvGPU gpu = Open(0);
    void* remote = nullptr;
    ASSERT_EQ(Driver().gpu.Allocate(1, fake::Kind::Device, kBytes, &remote), fake::Success);
    gpu.GetBackend().Free(remote);
    EXPECT_THAT(Errors().TakeOne(), HasSubstr("device 1"));
    EXPECT_EQ(Driver().gpu.Free(1, fake::Kind::Device, remote), fake::Success);
}

TEST_P(FakeGpus, WithoutConcurrentManagedAccessMapWaitsForTheWholeDevice) {
    Driver().gpu.Configure({/*concurrent_managed=*/false});
    DrvGPU gpu = Open(0);
    const auto svm = gpu.GetMemoryManager().AllocateSVM(kBytes);
    EXPECT_THAT(Driver().gpu.Examine(svm->Data()).value_or(fake::Area{}).kind,
                ::testing::AnyOf(fake::Kind::Pinned, fake::Kind::Registered));
    const auto unified = gpu.GetMemoryManager().AllocateBuffer(kBytes, MemoryType::Unified);
    const Stream unrelated(gpu.GetBackend());
    EXPECT_FALSE(gpu.GetBackend().Find<IMigration>()->Advise(unified->Data(), kBytes,
                                                             Advice::ReadMostly, Location::Device));
    unified->Unmap();
    bool ran = false;
    Driver().gpu.Launch(0, unrelated.GetNative(), nullptr, 0, {}, [&] { ran = true; });
    EXPECT_TRUE(unified->Map());
    EXPECT_TRUE(ran);
    gpu.Synchronize();
}

TEST_P(FakeGpus, PointersAreToldApartOnEveryRuntime) {
    const std::array<std::pair<fake::Kind, MemoryType>, 3> kinds = {
        {{fake::Kind::Device, MemoryType::Device},
         {fake::Kind::Pinned, MemoryType::Shared},
         {fake::Kind::Managed, MemoryType::Unified}}};
    for (const int major : {5, 6, 7}) {
        SCOPED_TRACE(major);
        Driver().gpu.Configure({true, true, major});
        DrvGPU gpu = Open(0);
        for (const auto& [kind, type] : kinds) {
            void* pointer = nullptr;
            ASSERT_EQ(Driver().gpu.Allocate(0, kind, kBytes, &pointer), fake::Success);
            EXPECT_THROW(ExternalPointerAdapter(&gpu.GetBackend(), pointer, kBytes + 1),
                         InvalidArgument);
            const ExternalOptions owning{{}, std::nullopt, /*take_ownership=*/true, nullptr};
            EXPECT_EQ(ExternalPointerAdapter(&gpu.GetBackend(), pointer, kBytes, owning).GetType(),
                      type);
        }
        Bytes host(kBytes);
        EXPECT_EQ(ExternalPointerAdapter(&gpu.GetBackend(), host.data(), kBytes).GetType(),
                  MemoryType::Host);
    }
}

TEST_P(FakeGpus, HandledFailuresStayOutOfTheLastError) {
    if (IsCuda()) GTEST_SKIP() << "the driver API has no last error";
    for (const int major : {5, 6, 7}) {
        SCOPED_TRACE(major);
        Driver().gpu.Configure({true, true, major});
        DrvGPU gpu = Open(0);
        Driver().take_last_error();
        FaultPlan::Get().Arm(0, fake::NoMemory, "hipMalloc");
        const auto buffer = gpu.GetMemoryManager().AllocateBuffer(kBytes);
        EXPECT_EQ(FaultPlan::Get().Disarm(), "hipMalloc");
        EXPECT_EQ(Driver().take_last_error(), 0);
        EXPECT_THROW(GPUBuffer(&gpu.GetBackend(), fake::Gpu::kMemory), OutOfMemory);
        EXPECT_EQ(Driver().take_last_error(), 0);
        Bytes host(kBytes);
        const HostRegistration registration(gpu.GetBackend(), host.data(), kBytes);
        EXPECT_EQ(Driver().take_last_error(), 0);
    }
}

TEST_P(FakeGpus, AWaitNeedsNoEvent) {
    Driver().gpu.Configure({true, true, 6, /*unlucky_polls=*/100});
    DrvGPU gpu = Open(0);
    SetSlowlyOn(0, *gpu.GetMemoryManager().AllocateBuffer(kBytes), 1);
    const detail::Fence fence = detail::Fence::After(StreamRef().Resolve(gpu.GetBackend()));
    const char* const call = IsCuda() ? "cuEventCreate" : "hipEventCreateWithFlags";
    FaultPlan::Get().Arm(0, fake::NoMemory, call, kUnlimited);
    EXPECT_TRUE(fence.Wait());
    EXPECT_EQ(FaultPlan::Get().Disarm(), call);
    EXPECT_EQ(Driver().gpu.FinishStream(0, nullptr, /*wait=*/false), fake::Success);
}

TEST_P(FakeGpus, AKernelsFaultIsReportedAndEverythingStillDies) {
    // No poll may meet the fault before the first copy is enqueued.
    Driver().gpu.Configure({true, true, 7, /*unlucky_polls=*/100});
    DrvGPU gpu = Open(1);
    const Stream stream(gpu.GetBackend());
    const auto pinned = gpu.GetMemoryManager().AllocateBuffer(kBytes, MemoryType::Shared);
    const auto buffer = gpu.GetMemoryManager().AllocateBuffer(kBytes);
    AddOn(1, tools::KernelArgument::Memory(nullptr), 1);
    const Event copied = CopyAsync(*pinned, *buffer, kBytes, stream);
    Words words(kWords);
    EXPECT_FALSE(buffer->CopyToHost(words.data(), kBytes));
    EXPECT_THAT(Errors().TakeOne(),
                HasSubstr(IsCuda() ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "hipErrorIllegalAddress"));
    EXPECT_THAT(MessageOf<DeviceError>([&] { copied.Wait(); }), HasSubstr("(700)"));
    EXPECT_THAT(MessageOf<DeviceError>([&] { gpu.Synchronize(); }), HasSubstr("(700)"));
    EXPECT_THROW(static_cast<void>(gpu.GetMemoryManager().AllocateBuffer(64 * kMiB)), DeviceError);
    EXPECT_EQ(gpu.GetMemoryManager().GetAllocationCount(), 2U);
}

TEST_P(FakeGpus, PiecesThatMeetOnTheDeviceTravelTogetherInAnyOrder) {
    DrvGPU gpu = Open(0);
    const auto buffer = gpu.GetMemoryManager().AllocateBuffer(kBytes);
    Words words(kWords);
    std::vector<CopyItem> items;
    for (std::uint32_t i = 0; i < kWords; ++i) {
        const std::size_t at = std::size_t{i} * 7 % kWords;
        words[at] = i;
        items.push_back({{*buffer, at * 4}, &words[at], 4});
    }
    const std::size_t calls = FaultPlan::Get().GetCalls();
    CopyBatch(items);
    EXPECT_LT(FaultPlan::Get().GetCalls() - calls, kWords / 5);
    EXPECT_EQ(ReadWords(*buffer), words);
}

TEST_P(FakeGpus, ABatchOnTheDefaultStreamKeepsItsOrderWithBlockingStreams) {
    DrvGPU gpu = Open(0);
    void* blocking = nullptr;
    ASSERT_EQ(Driver().gpu.CreateStream(0, /*blocking=*/true, &blocking), fake::Success);
    const auto src = gpu.GetMemoryManager().AllocateBuffer(kBytes);
    const auto dst = gpu.GetMemoryManager().AllocateBuffer(kBytes);
    SetSlowly(*src, kWords, 7, blocking);
    std::vector<CopyItem> items;
    for (std::size_t at = 0; at < kBytes; at += 400) items.push_back({{*dst, at}, {*src, at}, 400});
    CopyBatch(items);
    EXPECT_EQ(ReadWords(*dst), Words(kWords, 7));
    Driver().gpu.DestroyStream(0, blocking);
}

}  // namespace
}  // namespace drv_gpu_lib::test
