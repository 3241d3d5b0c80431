#include <array>
#include <numeric>
#include <thread>

#include "DrvGPU/drv_gpu.h"
#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class CApi : public testing::Test {
protected:
    void SetUp() override { ASSERT_EQ(drvgpu_open("cpu", 0, &device_), DRVGPU_OK); }
    void TearDown() override { drvgpu_close(device_); }

    [[nodiscard]] drvgpu_device* Device() const { return device_; }
    [[nodiscard]] drvgpu_buffer* Allocate(std::size_t bytes,
                                          int type = DRVGPU_MEMORY_DEVICE) const {
        drvgpu_buffer* buffer = nullptr;
        EXPECT_EQ(drvgpu_allocate(device_, bytes, type, nullptr, &buffer), DRVGPU_OK);
        return buffer;
    }
    static void ExpectFailure(drvgpu_status found, drvgpu_status expected, const char* words) {
        EXPECT_EQ(found, expected);
        EXPECT_THAT(drvgpu_last_error(), HasSubstr(words));
    }

private:
    drvgpu_device* device_ = nullptr;
};

TEST_F(CApi, CopiesAtOffsetsAndABufferOutlivesItsDevice) {
    std::array<char, 8> bytes{};
    std::iota(bytes.begin(), bytes.end(), 'a');
    drvgpu_device* other = nullptr;
    drvgpu_buffer* second = nullptr;
    ASSERT_EQ(drvgpu_open("cpu", 0, &other), DRVGPU_OK);
    ASSERT_EQ(drvgpu_allocate(other, 8, DRVGPU_MEMORY_SHARED, nullptr, &second), DRVGPU_OK);
    drvgpu_close(other);
    drvgpu_buffer* const first = Allocate(16);
    EXPECT_EQ(drvgpu_buffer_size(first), 16U);
    EXPECT_EQ(drvgpu_copy_from_host(first, 8, bytes.data(), 8), DRVGPU_OK);
    EXPECT_EQ(drvgpu_copy(second, 1, first, 10, 4), DRVGPU_OK);
    EXPECT_EQ(drvgpu_copy_to_host(bytes.data(), second, 2, 3), DRVGPU_OK);
    EXPECT_EQ(std::string(bytes.data(), 8), "defdefgh");
    drvgpu_free(first);
    drvgpu_free(second);
}

TEST_F(CApi, AStreamHasAHandleThatCanBeBorrowed) {
    drvgpu_stream* own = nullptr;
    drvgpu_stream* borrowed = nullptr;
    void* handle = nullptr;
    void* same = nullptr;
    ASSERT_EQ(drvgpu_stream_create(Device(), &own), DRVGPU_OK);
    ASSERT_EQ(drvgpu_stream_native(Device(), own, &handle), DRVGPU_OK);
    ASSERT_EQ(drvgpu_stream_borrow(Device(), handle, &borrowed), DRVGPU_OK);
    EXPECT_EQ(drvgpu_stream_native(Device(), borrowed, &same), DRVGPU_OK);
    EXPECT_EQ(same, handle);

    drvgpu_buffer* const buffer = Allocate(4, DRVGPU_MEMORY_SHARED);
    void* for_kernels = nullptr;
    void* for_host = nullptr;
    EXPECT_EQ(drvgpu_device_pointer(buffer, borrowed, &for_kernels), DRVGPU_OK);
    EXPECT_EQ(drvgpu_stream_synchronize(Device(), borrowed), DRVGPU_OK);
    EXPECT_EQ(drvgpu_stream_synchronize(Device(), nullptr), DRVGPU_OK);
    EXPECT_EQ(drvgpu_host_pointer(buffer, &for_host), DRVGPU_OK);
    EXPECT_NE(for_host, nullptr);
    EXPECT_EQ(for_host, for_kernels);
    drvgpu_stream_destroy(borrowed);
    drvgpu_stream_destroy(own);
    drvgpu_free(buffer);
}

TEST_F(CApi, EachFailureIsACodeWithAMessageAndLeavesTheResultAlone) {
    drvgpu_device* device = Device();
    ExpectFailure(drvgpu_open("voodoo", 0, &device), DRVGPU_INVALID_ARGUMENT, "voodoo");
    ExpectFailure(drvgpu_open(nullptr, 0, &device), DRVGPU_INVALID_ARGUMENT, "null");
    ExpectFailure(drvgpu_open_shared("cpu", 9, &device), DRVGPU_INVALID_ARGUMENT, "9");
    EXPECT_EQ(device, Device());

    drvgpu_buffer* const kept = Allocate(4);
    drvgpu_buffer* buffer = kept;
    void* pointer = nullptr;
    ExpectFailure(drvgpu_allocate(device, 4, 5, nullptr, &buffer), DRVGPU_INVALID_ARGUMENT, "5");
    ExpectFailure(drvgpu_allocate(nullptr, 4, 0, nullptr, &buffer), DRVGPU_INVALID_ARGUMENT,
                  "null");
    ExpectFailure(drvgpu_allocate(device, 4, 0, nullptr, nullptr), DRVGPU_INVALID_ARGUMENT, "null");
    ExpectFailure(drvgpu_copy_from_host(kept, 1, "four", 4), DRVGPU_INVALID_ARGUMENT, "4");
    ExpectFailure(drvgpu_copy_from_host(kept, 0, nullptr, 4), DRVGPU_INVALID_ARGUMENT, "null");
    ExpectFailure(drvgpu_host_pointer(kept, &pointer), DRVGPU_INVALID_ARGUMENT, "Device");
    ASSERT_EQ(drvgpu_set_budget(device, DRVGPU_MEMORY_DEVICE, 8 * kMiB), DRVGPU_OK);
    ExpectFailure(drvgpu_allocate(device, kGiB, 0, nullptr, &buffer), DRVGPU_OUT_OF_MEMORY,
                  "8 MiB");
    EXPECT_EQ(buffer, kept);
    std::thread([] { EXPECT_STREQ(drvgpu_last_error(), ""); }).join();
    drvgpu_free(kept);
    drvgpu_free(nullptr);
}

TEST_F(CApi, StatisticsFillAStructOfAnyVersion) {
    drvgpu_free(Allocate(100));
    drvgpu_buffer* const live = Allocate(30);
    struct {
        drvgpu_statistics known{};
        std::size_t later = 7;
    } newer;
    ASSERT_EQ(drvgpu_get_statistics(Device(), &newer.known, sizeof newer), DRVGPU_OK);
    EXPECT_EQ(newer.known.live_bytes, 30U);
    EXPECT_EQ(newer.known.peak_bytes, 100U);
    EXPECT_EQ(newer.known.total_count, 2U);
    EXPECT_EQ(newer.later, 0U);

    drvgpu_free(live);
    ASSERT_EQ(drvgpu_trim(Device()), DRVGPU_OK);
    ASSERT_EQ(drvgpu_get_statistics(Device(), &newer.known, sizeof(std::size_t)), DRVGPU_OK);
    EXPECT_EQ(newer.known.live_bytes, 0U);
    EXPECT_EQ(newer.known.live_count, 1U);
}

TEST_F(CApi, ASharedDeviceIsTheOneThatCxxGetsAndAsksForReliefBeforeItFails) {
    MemoryManager& memory = GetSharedDevice(BackendType::CPU).GetMemoryManager();
    const auto spare = std::make_shared<std::shared_ptr<IMemoryBuffer>>();
    detail::OnSharedShortage(
        [spare](MemoryManager& /*short*/) { return std::exchange(*spare, nullptr) != nullptr; });
    memory.SetBudget(8 * kMiB);
    *spare = memory.AllocateBuffer(8 * kMiB);

    drvgpu_device* shared = nullptr;
    drvgpu_buffer* buffer = nullptr;
    ASSERT_EQ(drvgpu_open_shared("cpu", 0, &shared), DRVGPU_OK);
    ASSERT_EQ(drvgpu_allocate(shared, 6 * kMiB, 0, nullptr, &buffer), DRVGPU_OK);
    drvgpu_close(shared);
    EXPECT_EQ(memory.GetCurrentMemoryUsage(), 6 * kMiB);
    drvgpu_free(buffer);
    memory.SetBudget(kUnlimited);
}

}  // namespace
}  // namespace drv_gpu_lib::test
