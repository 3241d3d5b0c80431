#include <atomic>
#include <random>
#include <thread>

#include "src/core/protected_ranges.hpp"
#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class Manager : public DeviceTest {
protected:
    [[nodiscard]] std::array<std::size_t, 4> Counters() const {
        return {Memory().GetAllocationCount(), Memory().GetCurrentMemoryUsage(),
                Memory().GetPeakMemoryUsage(), Memory().GetTotalAllocatedBytes()};
    }
};
DRVGPU_RUN_ON_ALL(Manager);

TEST_P(Manager, CountsTheBytesThatWereAskedFor) {
    void* const raw = Memory().Allocate(1001);
    auto shared = Memory().AllocateBuffer(30, MemoryType::Shared);
    const auto host = Memory().AllocateBuffer(5, MemoryType::Host);
    EXPECT_THAT(Counters(), ::testing::ElementsAre(3, 1036, 1036, 1036));
    Memory().Free(raw);
    shared = Memory().AllocateBuffer(2, MemoryType::Shared);
    EXPECT_THAT(Counters(), ::testing::ElementsAre(2, 7, 1036, 1038));
    EXPECT_GE(Memory().GetReservedMemory(), 1036U);
    Memory().ResetStatistics();
    EXPECT_THAT(Counters(), ::testing::ElementsAre(2, 7, 7, 0));
    Memory().Free(Memory().Allocate(10));
    EXPECT_THAT(Counters(), ::testing::ElementsAre(2, 7, 17, 10));
    ::testing::internal::CaptureStdout();
    Memory().PrintStatistics();
    EXPECT_EQ(::testing::internal::GetCapturedStdout(), Memory().GetStatistics());
    EXPECT_THAT(Memory().GetStatistics(), HasSubstr("17 B"));
}

TEST_P(Manager, RefusesBadRequestsAndCountsNothing) {
    EXPECT_EQ(Memory().Allocate(0), nullptr);
    Memory().Free(nullptr);
    for (const std::size_t size : {SIZE_MAX, SIZE_MAX - 3, SIZE_MAX / 2, std::size_t{1} << 48U}) {
        EXPECT_THROW(static_cast<void>(Memory().Allocate(size)), OutOfMemory);
        for (const MemoryType type : {MemoryType::Host, MemoryType::Shared}) {
            EXPECT_THROW(static_cast<void>(Memory().AllocateBuffer(size, type)), std::bad_alloc);
        }
    }
    EXPECT_THROW(static_cast<void>(Memory().Allocate(8, 1U << 20U)), InvalidArgument);
    EXPECT_THROW(static_cast<void>(Memory().Allocate(0, 1U << 20U)), InvalidArgument);
    EXPECT_THROW(static_cast<void>(Memory().Allocate(8, MemoryFlags::WriteCombined)),
                 InvalidArgument);
    EXPECT_THROW(static_cast<void>(Memory().Allocate(8, {MemoryType::Device, {}, 0, 384})),
                 InvalidArgument);
    EXPECT_THROW(MemoryManager(nullptr), InvalidArgument);
    EXPECT_THAT(Counters(), ::testing::Each(0));
    EXPECT_EQ(Memory().GetReservedMemory(), 0U);
}

TEST_P(Manager, NeverServesAHugeRequestFromASmallFreeBlock) {
    const auto neighbour = Memory().AllocateBuffer(kMiB, MemoryType::Host);
    EXPECT_THROW(static_cast<void>(
                     Memory().AllocateBuffer((std::size_t{1} << 44U) + kMiB, MemoryType::Host)),
                 OutOfMemory);
}

TEST_P(Manager, ReportsADoubleFreeOnceAndHandsOutDistinctBlocks) {
    void* const block = Memory().Allocate(512);
    Memory().Free(block);
    Memory().Free(block);
    EXPECT_THAT(Errors().TakeOne(), HasSubstr("freed already"));
    void* const first = Memory().Allocate(512);
    void* const second = Memory().Allocate(512);
    EXPECT_NE(first, second);
    EXPECT_EQ(Memory().GetAllocationCount(), 2U);
    Memory().Free(first);
    Memory().Free(second);
}

TEST_P(Manager, ReportsAFreeOfWhatIsNotARawAllocation) {
    void* const block = Memory().Allocate(4096);
    const auto buffer = Memory().AllocateBuffer(64);
    MemoryManager other(&Backend());
    void* const others = other.Allocate(64);
    const auto before = Counters();
    int local = 0;
    for (void* const pointer :
         {static_cast<void*>(&local), others, static_cast<void*>(static_cast<char*>(block) + 256),
          static_cast<void*>(static_cast<char*>(block) + 1)}) {
        EXPECT_FALSE(Memory().Owns(pointer));
        Memory().Free(pointer);
        EXPECT_THAT(Errors().TakeOne(), HasSubstr("not a live allocation"));
    }
    Memory().Free(buffer->Data());
    EXPECT_THAT(Errors().TakeOne(), HasSubstr("belongs to a buffer"));
    EXPECT_EQ(Counters(), before);
    EXPECT_TRUE(Memory().Owns(block));
    EXPECT_TRUE(Memory().Owns(buffer->Data()));
    Memory().Free(block);
    EXPECT_FALSE(Memory().Owns(block));
    other.Free(others);
}

TEST_P(Manager, AlignsFreshAndRecycledBlocks) {
    for (const MemoryType type : Types()) {
        if (IsOpenCl() && type == MemoryType::Device) continue;  // a handle has no alignment
        std::vector<std::shared_ptr<IMemoryBuffer>> held(3);
        std::size_t turn = 0;
        for (const std::size_t alignment : {1U, 256U, 8192U, 1U << 21U, 256U, 8192U}) {
            for (const std::size_t size : {1U, 257U, 4099U, 1'048'577U}) {
                const auto& buffer = held[turn++ % 3] =
                    Memory().AllocateBuffer(size, {type, {}, 0, alignment});
                EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer->Data()) %
                              std::max(alignment, kMinAlignment),
                          0U)
                    << ToString(type) << ' ' << size << ' ' << alignment;
            }
        }
    }
}

TEST_P(Manager, ZeroesRecycledMemoryWhenAsked) {
    for (const MemoryType type : Types()) {
        Fill(*Memory().AllocateBuffer(3001, type), 3001, std::uint8_t{0xFF});
        Backend().Synchronize();
        const auto buffer = Memory().AllocateBuffer(3001, {type, {}, MemoryFlags::Zeroed});
        EXPECT_TRUE(SameBytes(ReadBytes(*buffer), Bytes(3001))) << ToString(type);
    }
}

TEST_P(Manager, ServesRepeatedRequestsFromThePool) {
    for (const MemoryType type : Types()) {
        for (int i = 0; i < 10; ++i) {
            static_cast<void>(Memory().AllocateBuffer(kMiB, type));
            Backend().Synchronize();
        }
        EXPECT_EQ(Memory().GetSnapshot().types[type].cache_hits, 9U) << ToString(type);
    }
}

TEST_P(Manager, GivesDedicatedAndUnpooledBlocksStraightBack) {
    const auto check = [&](unsigned flags) {
        for (const MemoryType type : Types()) {
            auto buffer = Memory().AllocateBuffer(1001, {type, {}, flags});
            EXPECT_EQ(Memory().GetReservedMemory(), 1001U);
            EXPECT_EQ(Memory().GetCurrentMemoryUsage(), 1001U);
            buffer.reset();
            Memory().Synchronize();
            EXPECT_EQ(Memory().GetReservedMemory(), 0U);
        }
    };
    check(MemoryFlags::Dedicated);
    const ScopedVariable off("DRVGPU_POOL", "off");
    Configure({});
    check(MemoryFlags::Default);
}

TEST_P(Manager, IsExactUnderThreadsThatFreeEachOthersBlocks) {
    constexpr unsigned kThreads = 8;
    constexpr std::size_t kSteps = 1500;
    std::array<std::atomic<void*>, 32> exchange{};
    std::atomic<std::size_t> asked{0};
    std::vector<std::thread> threads;
    threads.reserve(kThreads);
    for (unsigned seed = 0; seed < kThreads; ++seed) {
        threads.emplace_back([&, seed] {
            const Stream stream(Backend());
            std::mt19937 random(seed);
            for (std::size_t step = 0; step < kSteps; ++step) {
                const std::size_t size = 1 + (random() % 5000);
                asked += size;
                void* const block =
                    seed % 2 == 0 ? Memory().Allocate(size) : Memory().Allocate(size, stream);
                Memory().Free(exchange.at(random() % exchange.size()).exchange(block));
            }
        });
    }
    for (std::thread& thread : threads) thread.join();
    EXPECT_EQ(Memory().GetAllocationCount(), exchange.size());
    EXPECT_GE(Memory().GetPeakMemoryUsage(), Memory().GetCurrentMemoryUsage());
    EXPECT_LE(Memory().GetPeakMemoryUsage(), (exchange.size() + kThreads) * 5000);
    for (std::atomic<void*>& block : exchange) Memory().Free(block);
    EXPECT_EQ(Memory().GetCurrentMemoryUsage(), 0U);
    EXPECT_EQ(Memory().GetTotalAllocatedBytes(), asked);
    Memory().Trim();
    EXPECT_EQ(Memory().GetReservedMemory(), 0U);
}

TEST_P(Manager, LeavesNeitherItsCallbackNorACacheToItsSurvivors) {
    auto cache = std::make_shared<std::shared_ptr<IMemoryBuffer>>();
    MemoryOptions options;
    options.on_out_of_memory = [cache](const Shortage& /*shortage*/) { return !*cache; };
    Configure(std::move(options));
    const std::weak_ptr<IMemoryBuffer> cached = *cache = Memory().AllocateBuffer(kMiB);
    cache.reset();
    const auto small = Memory().AllocateBuffer(16);
    auto large = Memory().AllocateBuffer(48 * kMiB, MemoryType::Shared);
    auto later = Memory().AllocateBuffer(48 * kMiB, MemoryType::Shared);
    const void* const address = large->Data();
    Configure({});
    EXPECT_TRUE(cached.expired());
    EXPECT_TRUE(detail::FindProtected(address));
    large.reset();
    Backend().Synchronize();
    later.reset();
    EXPECT_FALSE(detail::FindProtected(address));
}

}  // namespace
}  // namespace drv_gpu_lib::test
