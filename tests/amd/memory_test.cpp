// Memory and copies on AMD's runtimes.

#include <sys/mman.h>

#include <iostream>

#include "DrvGPU/detail/order/timeline.hpp"
#include "src/system/system.hpp"
#include "tests/amd/amd_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class AmdMemory : public AmdTest {};
DRVGPU_RUN_ON(AmdMemory, "HIP");

TEST_P(AmdMemory, TheRuntimeIsTheOneThatRocmPathNames) {
    const std::string version =
        std::to_string(GetHipVersion() / 100) + '.' + std::to_string(GetHipVersion() % 100);
    std::cout << "Loaded HIP " << version << '\n';
    EXPECT_THAT(version, ::testing::StartsWith(
                             detail::GetEnvironment("DRVGPU_TEST_HIP_VERSION").value_or("?")));
}

TEST_P(AmdMemory, WithoutXnackManagedMemoryIsNotTakenToMigrate) {
    EXPECT_TRUE(Backend().GetDeviceInfo().sharing.stays_on_host);
    const auto buffer = Memory().AllocateBuffer(kMiB, MemoryType::Unified);
    EXPECT_FALSE(Prefetch(*buffer, Location::Device));
    EXPECT_FALSE(Advise(*buffer, Advice::ReadMostly, Location::Device));
    UsageProfile usage;
    usage.pattern = AccessPattern::Random;
    usage.reuse = 10;
    for (const std::size_t bytes : {kKiB, 64 * kGiB}) {
        usage.bytes = bytes;
        EXPECT_EQ(RecommendMemory(usage, Memory()).type, MemoryType::Shared) << bytes;
    }
}

TEST_P(AmdMemory, OnlyACopyToManagedMemoryMayWaitForItsStream) {
    const Stream stream(Backend());
    const Bytes data = MakeBytes(64 * kKiB);
    const auto device = Memory().AllocateBuffer(data.size(), stream);
    const auto managed = Memory().AllocateBuffer(data.size(), {MemoryType::Unified, stream});
    CopyAsync(*device, Bytes(data.size()).data(), data.size(), stream);  // which pins the slots
    Hold(stream.GetNative());
    EXPECT_TRUE(ReturnsWhileHeld([&] { CopyAsync(*device, data.data(), data.size(), stream); }));
    Release();
    EXPECT_TRUE(SameBytes(ReadBytes(*device), data));

    Stall(stream.GetNative());
    CopyAsync(*managed, data.data(), data.size(), stream);
    EXPECT_TRUE(SameBytes(ReadBytes(*managed), data));
}

TEST_P(AmdMemory, StreamIdsAndBatchesAreUsedWhereTheRuntimeHasThem) {
    const bool has_them = GetHipVersion() >= 701;
    EXPECT_EQ(Backend().IdentifyStream(MakeHandle().get()).reliable, has_them);
    const Bytes data = MakeBytes(128);
    GPUBuffer buffer(&Backend(), 256);
    Copy(buffer, data.data(), 128);
    const Region start{Space::Device, buffer.GetDevicePointer(), 0};
    const Stream stream(Backend());
    auto* const batches = Backend().Find<IBatchCopy>();
    ASSERT_NE(batches, nullptr);
    ASSERT_EQ(batches->CopyBatch(StreamRef(stream).Resolve(Backend())->GetQueue(),
                                 {{start + 128, start, 64}, {start + 192, start + 64, 64}}),
              has_them);
    stream.Synchronize();
    Bytes copied(128);
    Copy(copied.data(), {buffer, 128}, 128);
    EXPECT_EQ(copied == data, has_them);
}

TEST_P(AmdMemory, APitchedCopyStartsWhereItsPointerDoes) {
    const Bytes data = MakeBytes(4096);
    for (const MemoryType type : {MemoryType::Shared, MemoryType::Unified}) {
        GPUBuffer source(&Backend(), data.size(), type);
        GPUBuffer device(&Backend(), 8);
        Copy(source, data.data(), data.size());
        Copy(PitchedCopy{device, {}, {source, 1000}, {100, 0}, {4, 2, 1}});
        EXPECT_EQ(ReadBytes(device), (Bytes{data[1000], data[1001], data[1002], data[1003],
                                            data[1100], data[1101], data[1102], data[1103]}))
            << ToString(type);
    }
}

TEST_P(AmdMemory, CopiesGoBetweenTwoDevices) {
    const DrvGPU other(CreateBackend(BackendType::ROCm, 1));
    const Bytes data = MakeBytes(3 * kMiB);
    const auto here = Memory().AllocateBuffer(data.size());
    const auto there = other.GetMemoryManager().AllocateBuffer(data.size());
    Copy(*here, data.data(), data.size());
    Copy(*there, *here, data.size());
    EXPECT_TRUE(SameBytes(ReadBytes(*there), data));
}

TEST_P(AmdMemory, VirtualMemoryIsOffUnlessAskedForAndThenGivesItsPagesBack) {
    const auto open = [](const char* value) {
        const ScopedVariable variable("DRVGPU_HIP_VIRTUAL_MEMORY", value);
        return CreateBackend(BackendType::ROCm);
    };
    for (const char* const off : {"", "off"})
        EXPECT_EQ(open(off)->Find<IVirtualMemory>()->GetPageSize(), 0U);
    EXPECT_THAT(MessageOf<InvalidArgument>([&] { open("plenty"); }), HasSubstr("choose 0 or 1"));
    if (GetHipVersion() < 702) {
        EXPECT_THAT(MessageOf<Unsupported>([&] { open("1"); }), HasSubstr("7.2"));
        return;
    }
    const DrvGPU gpu(open("1"));
    MemoryManager& memory = gpu.GetMemoryManager();
    // Slabs could not take the two blocks' place for one, or give back a hole beside a live block.
    auto first = memory.AllocateBuffer(40 * kMiB);
    auto second = memory.AllocateBuffer(50 * kMiB);
    const auto keeper = memory.AllocateBuffer(4 * kMiB);
    const std::size_t reserved = memory.GetReservedMemory();
    first.reset();
    second.reset();
    auto joined = memory.AllocateBuffer(90 * kMiB);
    EXPECT_EQ(memory.GetReservedMemory(), reserved);
    const Bytes data = MakeBytes(90 * kMiB);
    Copy(*joined, data.data(), data.size());
    EXPECT_TRUE(SameBytes(ReadBytes(*joined), data));

    auto* const inside = static_cast<std::byte*>(joined->Data()) + (8 * kMiB);
    const auto is_resident = [&] {
        unsigned char state = 0;
        return mincore(inside - (reinterpret_cast<std::uintptr_t>(inside) % kMiB), 1, &state) ==
                   0 &&
               (state & 1U) != 0;
    };
    EXPECT_TRUE(is_resident());
    joined.reset();
    memory.Synchronize();
    memory.Trim();
    EXPECT_LE(memory.GetReservedMemory(), 16 * kMiB);
    EXPECT_FALSE(is_resident());
}

class AmdOpenCl : public AmdTest {};
INSTANTIATE_TEST_SUITE_P(, AmdOpenCl, ::testing::Values("OpenCL"),
                         [](const auto& target) { return target.param; });

TEST_P(AmdOpenCl, TellsTheBoardAndItsFreeMemory) {
    EXPECT_EQ(Backend().GetDeviceInfo().name, "Simulated Radeon");
    EXPECT_EQ(Backend().GetDeviceInfo().architecture, "gfx1030");
    const std::size_t before = Backend().GetFreeMemory().value_or(0);
    EXPECT_GT(before, 8 * kGiB);
    GPUBuffer buffer(&Backend(), 256 * kMiB);
    Fill(buffer, 64, 1U);
    EXPECT_LE(Backend().GetFreeMemory().value_or(before) + buffer.GetSize(), before);
}

}  // namespace
}  // namespace drv_gpu_lib::test
