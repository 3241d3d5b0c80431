#include <algorithm>
#include <numeric>

#include "tests/support/device_test.hpp"
#include "tests/support/temporary_folder.hpp"

namespace drv_gpu_lib::test {
namespace {

class Typed : public DeviceTest {};
DRVGPU_RUN_ON_ALL(Typed);

static_assert(!std::is_copy_constructible_v<Buffer<int>> &&
              std::is_nothrow_move_assignable_v<Buffer<int>>);
static_assert(!std::is_constructible_v<Source, Buffer<int>*>);

TEST_P(Typed, BuffersCopyFromAndToAnyContiguousRange) {
    for (const MemoryType type : Types()) {
        const Buffer<int> buffer(Memory(), std::vector<int>{1, 2, 3, 4, 5, 6}, type);
        const int pair[] = {8, 9};
        buffer.View(1, 2).CopyFrom(pair);
        buffer.View(4).CopyFrom(buffer.View(0, 2));
        buffer.View(3).View(0, 1).Fill(-1);
        std::array<int, 6> back{};
        buffer.CopyTo(back);
        EXPECT_THAT(back, ::testing::ElementsAre(1, 8, 9, -1, 1, 8));
        EXPECT_THROW(buffer.CopyFrom(pair), InvalidArgument);
        EXPECT_THROW(static_cast<void>(buffer.View(7)), InvalidArgument);
        EXPECT_THROW(static_cast<void>(buffer.View(2, SIZE_MAX - 1)), InvalidArgument);
        EXPECT_TRUE(buffer.View(6).ToVector().empty());
    }
}

TEST_P(Typed, CountsCannotOverflowIntoASmallAllocation) {
    EXPECT_THROW(Buffer<double>(Memory(), (SIZE_MAX / 8) + 2), OutOfMemory);
    EXPECT_EQ(Memory().GetTotalAllocatedBytes(), 0U);
}

TEST_P(Typed, AMoveLeavesAnEmptyBufferAndFreesTheOldOne) {
    Buffer<float> first(Memory(), 10);
    Buffer<float> second(Memory(), 20);
    second = std::move(first);
    EXPECT_EQ(Memory().GetCurrentMemoryUsage(), 40U);
    EXPECT_EQ(second.GetCount(), 10U);
    EXPECT_TRUE(first.ToVector().empty());  // NOLINT(bugprone-use-after-move): it is specified
    EXPECT_THROW(static_cast<void>(*first), InvalidArgument);
}

TEST_P(Typed, AMappingIsASpanThatWaitsAndRestores) {
    const Buffer<std::uint32_t> buffer(Memory(), 16, MemoryType::Shared);
    buffer->Unmap();
    SetSlowly(*buffer, 16, 2);
    {
        const Mapping<std::uint32_t> part = buffer.View(4, 8).Map();
        EXPECT_EQ(std::accumulate(part.begin(), part.end(), 0U), 16U);
        EXPECT_EQ(part.data(), buffer.Data() + 4);
        part[0] = 7;
    }
    EXPECT_EQ(buffer->GetMappedPointer(), nullptr);
    EXPECT_THAT(buffer.View(3, 2).ToVector(), ::testing::ElementsAre(2, 7));
    const Buffer<int> device(Memory(), 4);
    EXPECT_THROW(static_cast<void>(device.Map()), InvalidArgument);
    if (IsOpenCl()) {
        EXPECT_THROW(static_cast<void>(device.View(1).Data()), Unsupported);
    }
}

TEST_P(Typed, DeviceMemoryDoesNotMigrate) {
    EXPECT_THROW(Prefetch(*Memory().AllocateBuffer(8), Location::Host), InvalidArgument);
}

TEST_P(Typed, MigrationSaysWhetherItDidAnythingAndKeepsTheData) {
    if (!Has(MemoryType::Unified)) GTEST_SKIP() << "the device has no Unified memory";
    const Buffer<std::uint32_t> buffer(Memory(), Words(100'000, 4), MemoryType::Unified);
    const SharingSupport& sharing = Backend().GetDeviceInfo().sharing;
    const bool migrates = Backend().Find<IPeerCopy>() != nullptr && sharing.Migrates();
    for (const Advice advice :
         {Advice::ReadMostly, Advice::PreferredLocation, Advice::AccessedBy, Advice::Reset}) {
        EXPECT_EQ(Advise(*buffer, advice), migrates);
    }
    const Stream stream(Backend());
    {
        const DeviceAccess access(*buffer, stream);
        const bool moved = Prefetch(*buffer, Location::Device, stream, {4096, 8192});
        EXPECT_TRUE(moved == migrates || IsOpenCl());
        Add(*buffer, 100'000, 1, stream.GetNative());
        EXPECT_EQ(Prefetch(*buffer, Location::Host, stream), moved);
    }
    EXPECT_EQ(buffer.Data()[99'999], 5U);
    EXPECT_THROW(Advise(*buffer, Advice::ReadMostly, Location::Host, {400'000, 1}),
                 InvalidArgument);
}

TEST_P(Typed, SystemSvmIsRefusedWhereTheDeviceLacksIt) {
    if (Backend().GetDeviceInfo().sharing.system) GTEST_SKIP() << "the device has system SVM";
    EXPECT_THAT(
        MessageOf<Unsupported>([&] { return Memory().AllocateSVM(64, MemoryFlags::System); }),
        HasSubstr("SVM"));
}

TEST_P(Typed, SystemSvmIsOrdinaryMemoryWhereTheDeviceOffersIt) {
    if (!Backend().GetDeviceInfo().sharing.system) GTEST_SKIP() << "the device has no system SVM";
    const auto buffer = Memory().AllocateSVM(64, MemoryFlags::System | MemoryFlags::Zeroed);
    EXPECT_EQ(buffer->GetSVMType(), SVMType::FineGrainSystem);
    Add(*buffer, 16, 3);
    EXPECT_EQ(ReadWords(*buffer), Words(16, 3));
}

TEST_P(Typed, NoCopyLeavesAView) {
    const Buffer<char> buffer(Memory(), std::string("abcdefgh"));
    const BufferView<char> part = buffer.View(2, 3);
    const TemporaryFolder folder;
    EXPECT_THROW(ReadFile(part, folder.Write("four", "1234")), InvalidArgument);
    EXPECT_THROW(Fill(part, 4, 'x'), InvalidArgument);
    EXPECT_THROW(Copy(Destination(part) + 1, "123", 3), InvalidArgument);
    EXPECT_THROW(Copy(buffer, part, 4), InvalidArgument);
    EXPECT_THROW(CopyBatch({{part, "1234", 4}}), InvalidArgument);
    EXPECT_THROW(Copy(PitchedCopy{part, {3}, "12", {}, {1, 2}}), InvalidArgument);
    Copy(Destination(part) + 1, "12", 2);
    EXPECT_THAT(buffer.ToVector(), ::testing::ElementsAreArray(std::string("abc12fgh")));
}

TEST_P(Typed, MappingsMayOverlapAndOutliveTheirBuffer) {
    Buffer<int> buffer(Memory(), 8, MemoryType::Shared);
    buffer->Unmap();
    std::optional<Mapping<int>> first(buffer.View(0, 4).Map());
    {
        const Mapping<int> second = buffer.View(4).Map();
        first.reset();
        EXPECT_NE(buffer->GetMappedPointer(), nullptr);
        second[0] = 7;
    }
    EXPECT_EQ(buffer->GetMappedPointer(), nullptr);
    const Mapping<int> last = buffer.Map();
    buffer = {};
    EXPECT_EQ(Memory().GetAllocationCount(), 1U);
    EXPECT_EQ(last[4], 7);
}

TEST_P(Typed, AMappingAndAnAccessMayEndInEitherOrder) {
    const Buffer<int> buffer(Memory(), 8, MemoryType::Shared);
    const auto is_mapped = [&] { return buffer->GetMappedPointer() != nullptr; };
    std::optional<DeviceAccess> access(std::in_place, *buffer);
    std::optional<Mapping<int>> mapping(buffer.Map());
    access.reset();
    EXPECT_TRUE(is_mapped());
    mapping.reset();
    EXPECT_TRUE(is_mapped());

    buffer->Unmap();
    mapping.emplace(buffer.Map());
    access.emplace(*buffer);
    mapping.reset();
    EXPECT_FALSE(is_mapped());
    access.reset();
    EXPECT_FALSE(is_mapped());
}

TEST_P(Typed, AnAccessOutlivesItsBuffer) {
    auto buffer = Memory().AllocateBuffer(8, MemoryType::Shared);
    const void* const address = buffer->Data();
    {
        const DeviceAccess access(*buffer);
        buffer.reset();
        EXPECT_EQ(Memory().GetAllocationCount(), 1U);
        EXPECT_EQ(access.Data(), address);
    }
    EXPECT_EQ(Memory().GetAllocationCount(), 0U);
}

}  // namespace
}  // namespace drv_gpu_lib::test
