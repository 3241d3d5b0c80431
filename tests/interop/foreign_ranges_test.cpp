// Ranges that a driver sees as several objects, as part of one, or as read-only.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "src/system/read_only_pages.hpp"
#include "tests/support/device_test.hpp"
#include "tests/support/temporary_folder.hpp"

#if __has_include(<dlpack/dlpack.h>)
#include "DrvGPU/interop/dlpack.hpp"
#endif

namespace drv_gpu_lib::test {
namespace {

class ForeignRanges : public DeviceTest {
protected:
    void CheckReadOnlyFile(int sharing) {
        if (IsOpenCl()) GTEST_SKIP() << "OpenCL cannot register memory";
        const Bytes data = MakeBytes(4 * kMiB);
        const TemporaryFolder folder;
        const std::string path = folder.Write("weights", std::string(data.begin(), data.end()));
        const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
        const std::shared_ptr<void> mapped(mmap(nullptr, data.size(), PROT_READ, sharing, file, 0),
                                           [&](void* pages) { munmap(pages, data.size()); });
        close(file);
        std::optional<HostRegistration> pinned;
        try {
            pinned.emplace(Backend(), static_cast<const void*>(mapped.get()), data.size());
        } catch (const Unsupported& error) {
            ASSERT_THAT(error.what(), HasSubstr("AMD's runtime did not pin read-only memory"));
            return;
        }
        EXPECT_TRUE(detail::ReadOnlyPages(mapped.get(), data.size()).CoversAll());
        const auto device = Memory().AllocateBuffer(data.size());
        const std::size_t direct = GetTransferStatistics(Backend())[Route::Direct];
        CopyAsync(*device, mapped.get(), data.size()).Wait();
        if (Backend().GetDeviceInfo().is_gpu) {
            EXPECT_EQ(GetTransferStatistics(Backend())[Route::Direct] - direct, data.size());
        }
        EXPECT_TRUE(SameBytes(ReadBytes(*device), data));
    }

    void CheckPagesRegisteredBy([[maybe_unused]] IBackend& registrar) {
#if __has_include(<dlpack/dlpack.h>)
        if (IsOpenCl()) GTEST_SKIP() << "OpenCL cannot register memory";
        constexpr std::size_t kPage = 4096;
        Bytes room(3 * kPage);
        std::uint8_t* const host =
            room.data() + (-reinterpret_cast<std::uintptr_t>(room.data()) % kPage);
        const auto device = Memory().AllocateBuffer(2 * kPage);
        for (const unsigned registered : {0b00U, 0b01U, 0b10U, 0b11U}) {
            SCOPED_TRACE(registered);
            const HostRegistration first(registrar, host, (registered & 1U) * kPage);
            const HostRegistration second(registrar, host + kPage, (registered >> 1U) * kPage);
            std::int64_t length = 2 * kPage;
            DLManagedTensor tensor{
                {host, {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &length, nullptr, 0}, nullptr, nullptr};
            ImportedTensor imported = FromDLPack(Backend(), &tensor);
            EXPECT_EQ(imported.buffer->GetType(), MemoryType::Host);

            const Bytes up = MakeBytes(2 * kPage, registered + 1);
            std::copy(up.begin(), up.end(), host);
            Copy(*device, *imported.buffer, up.size());
            EXPECT_TRUE(SameBytes(ReadBytes(*device), up));
            std::fill_n(host, up.size(), 0);
            CopyAsync(*imported.buffer, *device, up.size()).Wait();
            EXPECT_TRUE(SameBytes(Bytes(host, host + up.size()), up));
            imported.buffer.reset();
            Backend().Synchronize();
        }
#else
        GTEST_SKIP() << "this build has no <dlpack/dlpack.h>";
#endif
    }
};
DRVGPU_RUN_ON_ALL(ForeignRanges);

TEST_P(ForeignRanges, ASharedMappingOfAFileIsPinnedForReading) {
    CheckReadOnlyFile(MAP_SHARED);
}

TEST_P(ForeignRanges, APrivateMappingOfAFileIsPinnedForReading) {
    CheckReadOnlyFile(MAP_PRIVATE);
}

TEST_P(ForeignRanges, ASharedMappingThatIsReadOnlyInPartIsNotPinned) {
    if (IsOpenCl() || !Backend().GetDeviceInfo().is_gpu) GTEST_SKIP() << "no driver pins memory";
    void* const pages = mmap(nullptr, 8192, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ASSERT_EQ(mprotect(pages, 4096, PROT_READ | PROT_WRITE), 0);
    EXPECT_THAT(MessageOf<InvalidArgument>([&] { HostRegistration(Backend(), pages, 8192); }),
                HasSubstr("read-only in part"));
    munmap(pages, 8192);
}

TEST_P(ForeignRanges, HostMemoryImportsAsOneTensorHoweverItsPagesAreRegistered) {
    CheckPagesRegisteredBy(Backend());
}

TEST_P(ForeignRanges, HostMemoryImportsAsOneTensorWhoeverRegisteredItsPages) {
    CheckPagesRegisteredBy(*OpenTarget(GetParam()));
}

TEST_P(ForeignRanges, AnAdapterOfReservedAddressesEndsWhereThePagesDo) {
    auto* const memory = Backend().Find<IVirtualMemory>();
    if (memory == nullptr || memory->GetPageSize() == 0 || !Backend().GetDeviceInfo().is_gpu) {
        GTEST_SKIP() << "the device has no virtual memory of its own";
    }
    const Allocation addresses = memory->ReserveAddresses(12 * kMiB);
    auto* const start = static_cast<std::byte*>(addresses.block.pointer);
    const std::array<Allocation, 3> pages = {memory->CommitPages(start, 2 * kMiB),
                                             memory->CommitPages(start + (2 * kMiB), 4 * kMiB),
                                             memory->CommitPages(start + (8 * kMiB), 4 * kMiB)};
    for (const std::size_t bytes : {(6 * kMiB) + 1, 8 * kMiB, 12 * kMiB}) {
        EXPECT_THAT(
            MessageOf<InvalidArgument>([&] { ExternalPointerAdapter(&Backend(), start, bytes); }),
            HasSubstr("exceeds the 6291456"));
    }
    if (Backend().GetType() == BackendType::CUDA) {  // To HIP, the gap is like host memory.
        EXPECT_THROW(ExternalPointerAdapter(&Backend(), start + (7 * kMiB), 1), InvalidArgument);
    }
    ExternalPointerAdapter mapped(&Backend(), start + 256, (6 * kMiB) - 256);
    const Bytes data = MakeBytes(mapped.GetSize());
    Copy(mapped, data.data(), data.size());
    EXPECT_TRUE(SameBytes(ReadBytes(mapped), data));
}

}  // namespace
}  // namespace drv_gpu_lib::test
