// The least that a backend outside this tree has to write, from the public headers alone.

#include <cstdlib>
#include <cstring>

#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class DoneEvent final : public IEvent {
public:
    bool Query() override { return true; }
    void Wait() override {}
    double GetSecondsSince(IEvent& /*start*/) override { throw InvalidArgument("no timing"); }
};

class ImmediateQueue final : public IQueue {
public:
    [[nodiscard]] void* GetNative() const noexcept override { return nullptr; }
    void Copy(const Region& dst, const Region& src, std::size_t bytes) override {
        std::memcpy(dst.Address(), src.Address(), bytes);
    }
    void Fill(const Region& dst, std::size_t bytes, std::uint32_t pattern,
              std::size_t pattern_bytes) override {
        for (std::size_t at = 0; at < bytes; at += pattern_bytes) {
            std::memcpy(dst.Address() + at, &pattern, pattern_bytes);
        }
    }
    std::shared_ptr<IEvent> Record(bool /*timed*/) override {
        return std::make_shared<DoneEvent>();
    }
    bool Await(IEvent& /*event*/) override { return false; }
    void Finish() override {}
    bool IsIdle() override { return true; }
};

/// Its driver tells nothing of the device's size.
class MinimalBackend final : public IBackend {
public:
    MinimalBackend() { info_.memory_types = {MemoryType::Device, MemoryType::Host}; }

    [[nodiscard]] BackendType GetType() const noexcept override { return BackendType::Custom; }
    [[nodiscard]] const DeviceInfo& GetDeviceInfo() const noexcept override { return info_; }
    [[nodiscard]] std::optional<std::size_t> GetFreeMemory() const override { return {}; }
    [[nodiscard]] void* GetNativeContext() const noexcept override { return context_.get(); }
    [[nodiscard]] void* GetNativeDevice() const noexcept override { return nullptr; }
    [[nodiscard]] bool IsDivisible(MemoryType /*type*/) const noexcept override { return true; }

protected:
    Allocation AllocateFromDriver(const AllocationRequest& request) override {
        const std::size_t units = (request.size + request.alignment - 1) / request.alignment;
        void* const memory = std::aligned_alloc(request.alignment, units * request.alignment);
        if (memory == nullptr) throw OutOfMemory("the host is full");
        return {{memory}, request.size, {memory, std::free}};
    }
    std::shared_ptr<IQueue> OpenDefaultQueue() override { return CreateQueue(false); }
    std::shared_ptr<IQueue> CreateQueue(bool /*timed*/) override {
        return std::make_shared<ImmediateQueue>();
    }
    std::shared_ptr<IQueue> BorrowQueue(void* /*native*/) override { return CreateQueue(false); }

private:
    DeviceInfo info_;
    std::unique_ptr<char> context_ = std::make_unique<char>();
};

TEST(CustomBackend, GetsPoolingCopiesAndStatistics) {
    const DrvGPU gpu(std::make_shared<MinimalBackend>());
    MemoryManager& memory = gpu.GetMemoryManager();
    const Stream stream(gpu.GetBackend());
    for (const std::size_t size : {kKiB + 1, 33 * kMiB}) {
        const Bytes data = MakeBytes(size);
        const auto buffer = memory.AllocateBuffer(size);
        CopyAsync(*buffer, data.data(), size, stream);
        EXPECT_TRUE(SameBytes(ReadBytes(*buffer), data));
    }
    const std::size_t reserved = memory.GetReservedMemory();
    memory.Free(memory.Allocate(33 * kMiB));
    EXPECT_EQ(memory.GetReservedMemory(), reserved);
    EXPECT_EQ(memory.GetPeakMemoryUsage(), 33 * kMiB);
    EXPECT_GT(memory.GetAvailableMemory(), reserved);
    EXPECT_THROW(static_cast<void>(memory.AllocateBuffer(8, MemoryType::Shared)), Unsupported);
    EXPECT_EQ(RecommendMemory({64}, memory).type, MemoryType::Device);
    EXPECT_THROW(static_cast<void>(CreateBackend(BackendType::Custom)), InvalidArgument);
}

TEST(CustomBackend, ThatIsPartOfAnotherObjectLivesAsLongAsItsBuffers) {
    auto whole = std::make_shared<std::array<MinimalBackend, 1>>();
    const std::weak_ptr<void> watched = whole;
    auto buffer = DrvGPU(std::shared_ptr<IBackend>(whole, whole->data()))
                      .GetMemoryManager()
                      .AllocateBuffer(8);
    whole.reset();
    EXPECT_FALSE(watched.expired());
    buffer.reset();
    EXPECT_TRUE(watched.expired());
}

}  // namespace
}  // namespace drv_gpu_lib::test
