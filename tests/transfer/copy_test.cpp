#include <algorithm>
#include <cstring>
#include <future>
#include <random>

#include "src/system/system.hpp"
#include "tests/support/device_test.hpp"
#include "tests/support/vector_buffer.hpp"
#include "tools/workloads/copy_workloads.hpp"

namespace drv_gpu_lib::test {
namespace {

static_assert(detail::kIsView<std::string_view> && !detail::kIsView<std::array<float, 3>>);

class Copies : public DeviceTest {
protected:
    [[nodiscard]] std::size_t Copied(Route route) const {
        return GetTransferStatistics(Backend())[route];
    }
};
DRVGPU_RUN_ON_ALL(Copies);

TEST_P(Copies, LargePageableOnesAreStagedOnlyWhereThatPays) {
    const Bytes data = MakeBytes((9 * kMiB) + 1);
    const auto device = Memory().AllocateBuffer(data.size());
    const auto pinned = Memory().AllocateBuffer(data.size(), MemoryType::Shared);
    const auto staged_by = [&](auto action) {
        const std::size_t before = Copied(Route::Staged);
        action();
        return Copied(Route::Staged) - before;
    };
    const auto round_trip = [&] {
        Copy(*device, data.data(), data.size());
        EXPECT_TRUE(SameBytes(ReadBytes(*device), data));
    };
    EXPECT_EQ(staged_by(round_trip), Backend().GetDeviceInfo().integrated ? 0 : 2 * data.size());
    const ScopedTransferOptions forced(kForcedStaging);
    EXPECT_EQ(staged_by(round_trip), 2 * data.size());
    EXPECT_LE(GetTransferStatistics(Backend()).staging_bytes, kForcedStaging.staging_limit);
    EXPECT_EQ(staged_by([&] { Copy(*device, data.data(), (2 * kKiB) - 1); }), 0U);
    EXPECT_EQ(staged_by([&] { Copy(*device, data.data(), 2 * kKiB); }), 2 * kKiB);
    Bytes back(32 * kKiB);
    EXPECT_EQ(staged_by([&] { Copy(back.data(), *device, back.size() - 1); }), 0U);
    EXPECT_EQ(staged_by([&] { Copy(back.data(), *device, back.size()); }), back.size());
    EXPECT_EQ(staged_by([&] { Copy(*pinned, *device, data.size()); }), 0U);
    for (const TransferOptions off :
         {TransferOptions{0, kMiB, 1, true}, TransferOptions{3, 0, 1, true}}) {
        const ScopedTransferOptions unstaged(off);
        EXPECT_EQ(staged_by(round_trip), 0U);
    }
}

TEST_P(Copies, AKernelRightAfterAnAsynchronousUploadSeesAllOfIt) {
    const ScopedTransferOptions forced(kForcedStaging);
    const Stream stream(Backend());
    for (const std::size_t count : {10U, 700'000U}) {
        const auto buffer = Memory().AllocateBuffer(count * 4, stream);
        Words source(count, 4);
        Stall(stream.GetNative());
        CopyAsync(*buffer, source.data(), count * 4, stream);
        std::fill(source.begin(), source.end(), 0);
        Add(*buffer, count, 1, stream.GetNative());
        CopyAsync(source.data(), *buffer, count * 4, stream);
        EXPECT_EQ(source, Words(count, 5));
    }
}

TEST_P(Copies, OfPinnedMemoryReturnBeforeTheyRun) {
    const Stream stream(Backend());
    const auto device = Memory().AllocateBuffer(1024, stream);
    const auto pinned = Memory().AllocateBuffer(1024, MemoryType::Shared);
    SetSlowly(*device, 256, 6, stream.GetNative(), 3);
    const Event done = CopyAsync(*pinned, *device, 1024, stream);
    ExpectEarlyPoll(done.IsReady());
    pinned->Unmap();
    EXPECT_EQ(ReadWords(*pinned), Words(256, 6));
    EXPECT_TRUE(done.IsReady());
}

TEST_P(Copies, AStalledStreamHoldsUpNoOther) {
    if (!CanStall()) GTEST_SKIP() << "its streams cannot stall";
    const ScopedTransferOptions forced(kForcedStaging);
    const Bytes data = MakeBytes(2 * kMiB);
    const Stream stalled(Backend());
    const Stream running(Backend());
    const auto quick = Memory().AllocateBuffer(data.size(), running);
    const std::array slow = {Memory().AllocateBuffer(data.size(), stalled),
                             Memory().AllocateBuffer(data.size(), stalled)};
    Stall(stalled.GetNative(), 25);
    const Event stall_over = stalled.Record();
    // Between them, these two take every staging slot.
    const auto upload = [&](IMemoryBuffer* buffer) { Copy(*buffer, data.data(), data.size()); };
    std::array waiting = {std::async(std::launch::async, upload, slow[0].get()),
                          std::async(std::launch::async, upload, slow[1].get())};
    waiting[1].wait_for(std::chrono::milliseconds(30));
    upload(quick.get());
    EXPECT_TRUE(SameBytes(ReadBytes(*quick), data));
    EXPECT_FALSE(stall_over.IsReady());
    for (std::future<void>& copy : waiting) copy.get();
    for (const auto& buffer : slow) EXPECT_TRUE(SameBytes(ReadBytes(*buffer), data));
}

TEST_P(Copies, TakeMemoryForPinnedOnlyWhereAndWhileItIs) {
    if (IsOpenCl() || !Backend().GetDeviceInfo().is_gpu) GTEST_SKIP() << "it cannot register";
    const ScopedTransferOptions forced(kForcedStaging);
    Bytes data = MakeBytes(kMiB);
    const auto device = Memory().AllocateBuffer(data.size());
    const auto is_staged = [&](std::size_t bytes) {
        const std::size_t before = Copied(Route::Staged);
        Copy(*device, data.data(), bytes);
        return Copied(Route::Staged) != before;
    };
    {
        const HostRegistration first_half(Backend(), data.data(), data.size() / 2);
        EXPECT_FALSE(is_staged(data.size() / 2));
        EXPECT_TRUE(is_staged(data.size()));
    }
    EXPECT_TRUE(is_staged(data.size() / 2));
    EXPECT_TRUE(SameBytes(ReadBytes(*device), data));
}

TEST_P(Copies, ReachARawAllocationOfEveryType) {
    const Bytes data = MakeBytes(1000);
    const auto device = Memory().AllocateBuffer(data.size());
    Copy(*device, data.data(), data.size());
    for (const MemoryType type : Types()) {
        const DevicePointer raw{Backend(), Memory().Allocate(2000, AllocationOptions{type})};
        Fill(raw, 2000, std::uint8_t{9});
        CopyAsync(raw, *device, data.size()).Wait();
        Bytes back(2000);
        Copy(back.data(), raw, back.size());
        Bytes expected = data;
        expected.resize(2000, 9);
        EXPECT_TRUE(SameBytes(back, expected)) << ToString(type);
        Memory().Free(raw.pointer);
    }
}

TEST_P(Copies, OfARawAllocationInABatchFollowItsKernel) {
    if (!Backend().GetDeviceInfo().sharing.fine_grain) GTEST_SKIP() << "no memory is coherent";
    const Stream stream(Backend());
    const auto device = Memory().AllocateBuffer(64, stream);
    std::uint32_t value = 0;
    for (const MemoryType type : {MemoryType::Shared, MemoryType::Unified}) {
        void* const raw = Memory().Allocate(64, {type, stream});
        SetSlowly(tools::KernelArgument::Pointer(raw), 16, ++value, stream.GetNative());
        CopyBatchAsync({{*device, DevicePointer{Backend(), raw}, 64}}, stream).Wait();
        EXPECT_EQ(ReadWords(*device), Words(16, value)) << ToString(type);
        Memory().Free(raw);
    }
}

TEST_P(Copies, OfTheBackendTakeARangeThatIsOnlyPartlyRegistered) {
    if (IsOpenCl()) GTEST_SKIP() << "OpenCL cannot register memory";
    const Bytes data = MakeBytes((16 * kMiB) + 5);
    Bytes host = data;
    const HostRegistration front(Backend(), host.data(), 4 * kKiB);
    const auto device = Memory().AllocateBuffer(data.size());
    Backend().MemcpyHostToDevice(device->Data(), host.data(), host.size());
    EXPECT_TRUE(SameBytes(ReadBytes(*device), data));
    std::fill(host.begin(), host.end(), 0);
    Backend().MemcpyDeviceToHost(host.data(), device->Data(), host.size());
    EXPECT_TRUE(SameBytes(host, data));
}

TEST_P(Copies, TakeAShortRangeThatIsOnlyPartlyRegistered) {
    if (IsOpenCl()) GTEST_SKIP() << "OpenCL cannot register memory";
    const Bytes data = MakeBytes(16 * kKiB);
    Bytes host = data;
    const HostRegistration front(Backend(), host.data(), 4 * kKiB);
    const auto device = Memory().AllocateBuffer(data.size());
    Copy(*device, host.data(), host.size());
    std::fill(host.begin(), host.end(), 0);
    Copy(host.data(), *device, host.size());
    EXPECT_TRUE(SameBytes(host, data));
    host.back() = host[14 * kKiB] = 0;
    Copy(PitchedCopy{host.data(), {2 * kKiB}, *device, {2 * kKiB}, {kKiB, 8}});
    EXPECT_EQ(std::pair(host[14 * kKiB], host.back()), std::pair(data[14 * kKiB], std::uint8_t{0}));
}

TEST_P(Copies, AnEmptyBatchIsDoneOnAnyStream) {
    const Stream stream(Backend());
    EXPECT_TRUE(CopyBatchAsync({}, StreamRef::FromNative(stream.GetNative())).IsReady());
}

TEST_P(Copies, ReachRawAllocationsAndRegisteredMemory) {
    Bytes data = MakeBytes(3 * kMiB);
    void* const raw = Memory().Allocate(data.size());
    Copy(DevicePointer{Backend(), raw}, data.data(), data.size());
    Bytes back(data.size() - 1);
    if (IsOpenCl()) {
        EXPECT_THROW(HostRegistration(Backend(), back.data(), back.size()), Unsupported);
        Copy(back.data(), DevicePointer{Backend(), raw, 1}, back.size());
    } else {
        const std::size_t staged = Copied(Route::Staged);
        const HostRegistration pinned(Backend(), back.data(), back.size());
        CopyAsync(back.data(), DevicePointer{Backend(), raw, 1}, back.size());
        EXPECT_EQ(Copied(Route::Staged), staged);
    }
    data.erase(data.begin());
    EXPECT_TRUE(SameBytes(back, data));
    Memory().Free(raw);
}

TEST_P(Copies, TakePinnedMemoryOfEveryFlag) {
    const Bytes data = MakeBytes(5000);
    const auto device = Memory().AllocateBuffer(data.size());
    for (const unsigned flag :
         {MemoryFlags::Mapped, MemoryFlags::WriteCombined, MemoryFlags::Portable}) {
        const auto allocate = [&] {
            return Memory().AllocateBuffer(data.size(), {MemoryType::Shared, {}, flag});
        };
        if (flag == MemoryFlags::Portable && !Backend().GetDeviceInfo().portable_pinned) {
            EXPECT_THAT(MessageOf<Unsupported>(allocate), HasSubstr("portable"));
            continue;
        }
        const auto pinned = allocate();
        std::memcpy(pinned->Data(), data.data(), data.size());
        Fill(*device, data.size(), std::uint8_t{0});
        EXPECT_TRUE(pinned->CopyToDevice(*device, data.size()));
        EXPECT_TRUE(SameBytes(ReadBytes(*device), data));
    }
}

TEST_P(Copies, WithBadShapesMoveNothing) {
    const Bytes data = MakeBytes(100);
    const auto buffer = Memory().AllocateBuffer(data.size());
    Copy(*buffer, data.data(), data.size());
    const Bytes other(1000);
    const auto box = [&](Pitch pitch, Extent extent) {
        Copy(PitchedCopy{*buffer, pitch, other.data(), {}, extent});
    };
    EXPECT_THROW(box({9}, {10, 2}), InvalidArgument);
    EXPECT_THROW(box({10, 19}, {10, 2, 2}), InvalidArgument);
    EXPECT_THROW(box({50}, {1, 3}), InvalidArgument);
    EXPECT_THROW(box({(SIZE_MAX / 2) + 1}, {1, 3}), InvalidArgument);
    EXPECT_THROW(box({}, {SIZE_MAX / 2, 4, 4}), InvalidArgument);
    EXPECT_THROW(CopyBatch({{*buffer, other.data(), 10}, {{*buffer, 95}, other.data(), 6}}),
                 InvalidArgument);
    EXPECT_THROW(Fill(*buffer, 10, std::uint32_t{0}), InvalidArgument);
    EXPECT_THROW(Fill({*buffer, 4}, 100, std::uint32_t{0}), InvalidArgument);
    EXPECT_THROW(Fill(*buffer, 10, {nullptr, 1}), InvalidArgument);
    box({}, {0, 5});
    CopyBatch({});
    EXPECT_TRUE(SameBytes(ReadBytes(*buffer), data));

    VectorBuffer broken(100);
    broken.Break();
    EXPECT_FALSE(buffer->CopyToDevice(broken, 10));
    EXPECT_THAT(Errors().TakeOne(), HasSubstr("application's buffer class failed"));
}

TEST_P(Copies, OfABoxBetweenDevicesPassThroughTheSlots) {
    IBackend* const other = FindSharedBackend(GetParam() == "CPU" ? "FakeCUDA" : "CPU");
    if (other == nullptr) GTEST_SKIP() << "there is no other backend";
    const ScopedTransferOptions forced(kForcedStaging);
    const Extent extent{1001, 70, 30};
    const Pitch pitch{1100, 80'000};
    const Bytes data = MakeBytes(pitch.slice * extent.depth);
    const Buffer<std::uint8_t> near(Memory(), data);
    GPUBuffer far(other, 2 * data.size());
    const auto relayed = [&] {
        return Copied(Route::Relayed) + GetTransferStatistics(*other)[Route::Relayed];
    };
    const std::size_t before = relayed();
    Copy(PitchedCopy{far, {2000}, near, pitch, extent});
    Fill(near, extent.width, std::uint8_t{0});
    Fill(near.View(data.size() - pitch.slice), extent.width, std::uint8_t{0});
    Copy(PitchedCopy{near, pitch, far, {2000}, extent});
    EXPECT_TRUE(SameBytes(near.ToVector(), data));
    EXPECT_EQ(relayed() - before, 2 * extent.width * extent.height * extent.depth);
    ReleaseStaging(*other);
}

TEST_P(Copies, AShortFillAtAnyOffsetTouchesNothingElse) {
    const Bytes pattern = {1, 2, 3, 4};
    const auto buffer = Memory().AllocateBuffer(32);
    for (const std::size_t unit : {1U, 2U, 4U}) {
        for (std::size_t at = 0; at < 8; at += unit) {
            for (std::size_t bytes = unit; bytes <= 12; bytes += unit) {
                Fill(*buffer, 32, std::uint8_t{0});
                FillAsync({*buffer, at}, bytes, {pattern.data(), unit});
                Bytes expected(32);
                for (std::size_t i = 0; i < bytes; ++i) expected[at + i] = pattern[i % unit];
                ASSERT_EQ(ReadBytes(*buffer), expected) << bytes << " bytes at " << at;
            }
        }
    }
}

TEST_P(Copies, FitPitchedBuffers) {
    const PitchedBuffer image = AllocatePitched(Memory(), {1000, 7, 3});
    EXPECT_EQ(image.pitch.row, 1024U);
    EXPECT_EQ(image.buffer->GetSize(), 1024U * 7 * 3);
    const Bytes data = MakeBytes(21'000);
    Copy(PitchedCopy{*image.buffer, image.pitch, data.data(), {}, image.extent});
    EXPECT_EQ(ReadBytes(*image.buffer).at((1024 * 20) + 999), data.back());
    EXPECT_THROW(static_cast<void>(AllocatePitched(Memory(), {SIZE_MAX - 3, 1})), OutOfMemory);
    EXPECT_THROW(static_cast<void>(AllocatePitched(Memory(), {1024, std::size_t{1} << 54U})),
                 OutOfMemory);
}

/// Each route once past 4 GiB, in its offset and in its size. It needs some 13 GiB, so it runs when
/// DRVGPU_TEST_LARGE is set.
TEST_P(Copies, GoPastFourGibibytes) {
    constexpr std::size_t kLarge = (4 * kGiB) + (3 * kMiB) + 1;
    if (!detail::GetEnvironment("DRVGPU_TEST_LARGE") || GetParam().size() > 6) {
        GTEST_SKIP() << "set DRVGPU_TEST_LARGE to run this, once for each backend";
    }
    TransferOptions options = GetTransferOptions();
    options.always_stage = true;
    const ScopedTransferOptions staged(options);
    const auto host = Memory().AllocateBuffer(kLarge, MemoryType::Host);
    auto* const bytes = host->Data<std::byte>();
    const auto device = Memory().AllocateBuffer(kLarge + 8);
    const auto expect_intact = [&](const Source& source, const char* route) {
        Fill(*host, kLarge, std::uint8_t{0});
        Copy(*host, source, kLarge);
        EXPECT_NO_THROW(tools::CheckPattern(bytes, kLarge, 3)) << route;
    };
    tools::WritePattern(bytes, kLarge, 3);
    Copy(*device, *host, kLarge);
    Copy({*device, 8}, *device, kLarge);
    expect_intact({*device, 8}, "staged, and overlapping");
    for (const MemoryType type : {MemoryType::Device, MemoryType::Shared}) {
        GPUBuffer other(&Backend(), kLarge, type);
        Copy(other, {*device, 8}, kLarge);
        expect_intact(other, "direct, on the device and on the host");
    }
    {
        GPUBuffer remote(FindSharedBackend(GetParam() == "CPU" ? "OpenCL" : "CPU"), kLarge);
        Copy(remote, {*device, 8}, kLarge);
        expect_intact(remote, "relayed");
    }
    Fill(*device, kLarge - 1, std::uint32_t{0x07070707});
    const std::uint8_t mark = 9;
    CopyBatch({{{*device, 4 * kGiB}, &mark, 1}});
    Bytes corners(6);
    Copy(PitchedCopy{corners.data(), {}, *device, {2 * kGiB}, {2, 3}});
    EXPECT_EQ(corners, (Bytes{7, 7, 7, 7, 9, 7}));
    Copy(*host, *device, kLarge);
    EXPECT_EQ(std::count(bytes, bytes + kLarge - 1, std::byte{7}), kLarge - 2);

    // Rows of which the last lies past 4 GiB, on the device and from the host.
    const Bytes rows = {1, 2, 3, 4, 5, 6};
    Copy(PitchedCopy{*device, {2 * kGiB}, rows.data(), {}, {2, 3}});
    GPUBuffer packed(&Backend(), 6);
    Copy(PitchedCopy{packed, {}, *device, {2 * kGiB}, {2, 3}});
    EXPECT_EQ(ReadBytes(packed), rows);
    Copy(corners.data(), {*device, 4 * kGiB}, 2);
    EXPECT_EQ(std::tuple(corners[0], corners[1]), std::tuple(5, 6));
}

TEST_P(Copies, TakeAPlainDevicePointerOrRefuseAPlainHandle) {
    const Bytes data = MakeBytes(64);
    const auto buffer = Memory().AllocateBuffer(64);
    const auto pinned = Memory().AllocateBuffer(64, MemoryType::Shared);
    const Stream stream(Backend());
    void* const plain = buffer->Data();
    Bytes host(64);
    const auto batch = [](auto dst, auto src) {
        return std::vector<CopyItem>{{dst, src, 32}, {dst + 32, src + 32, 32}};
    };
    const std::vector<std::function<void()>> downloads = {
        [&] { Copy(host.data(), plain, 64); },
        [&] { CopyAsync(host.data(), plain, 64).Wait(); },
        [&] { CopyAsync(host.data(), plain, 64, stream).Wait(); },
        [&] { Copy(PitchedCopy{host.data(), {}, plain, {}, {8, 8}}); },
        [&] { CopyBatch(batch(Destination(host.data()), Source(plain))); },
        [&] {
            Copy(*pinned, plain, 64);
            host = ReadBytes(*pinned);
        }};
    const std::vector<std::function<void()>> uploads = {
        [&] { Copy(plain, host.data(), 64); },
        [&] { CopyBatchAsync(batch(Destination(plain), Source(host.data())), stream).Wait(); },
        [&] { Fill(plain, 64, std::uint8_t{7}); },
        [&] { FillAsync(plain, 64, std::uint8_t{7}, stream).Wait(); }};
    for (const auto* const calls : {&downloads, &uploads}) {
        for (const auto& call : *calls) {
            SCOPED_TRACE(&call - calls->data());
            Copy(*buffer, data.data(), 64);
            host.assign(64, 7);
            if (IsOpenCl()) {
                EXPECT_THAT(MessageOf<InvalidArgument>(call), HasSubstr("DevicePointer"));
                EXPECT_TRUE(SameBytes(ReadBytes(*buffer), data));
                continue;
            }
            call();
            EXPECT_TRUE(SameBytes(host, calls == &downloads ? data : Bytes(64, 7)));
            EXPECT_TRUE(SameBytes(ReadBytes(*buffer), host));
        }
    }
}

TEST_P(Copies, BetweenTwoColumnsOfOneImageStayOnTheDevice) {
    constexpr std::size_t kRow = 64;
    constexpr std::size_t kRows = 300;
    const Stream stream(Backend());
    const auto image = Memory().AllocateBuffer(kRow * kRows, stream);
    Bytes expected = MakeBytes(kRow * kRows);
    Copy(*image, expected.data(), expected.size());
    WarmUpCopies(Backend());
    const std::size_t before = GetTransferStatistics(Backend())[Route::OnDevice];
    Stall(stream.GetNative(), 5);
    const Event done =
        CopyAsync(PitchedCopy{{*image, kRow - 4}, {kRow}, *image, {kRow}, {4, kRows}}, stream);
    ExpectEarlyPoll(done.IsReady());
    EXPECT_EQ(GetTransferStatistics(Backend())[Route::OnDevice], before + (4 * kRows));
    for (std::size_t row = 0; row < kRows; ++row)
        std::memcpy(&expected[(row * kRow) + kRow - 4], &expected[row * kRow], 4);
    EXPECT_TRUE(SameBytes(ReadBytes(*image), expected));
}

}  // namespace
}  // namespace drv_gpu_lib::test
