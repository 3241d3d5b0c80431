#include <list>
#include <map>
#include <numeric>
#include <thread>

#include "src/core/protected_ranges.hpp"
#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class Arenas : public DeviceTest {
protected:
    [[nodiscard]] MemoryType BestType() const {
        return Has(MemoryType::Unified) ? MemoryType::Unified : MemoryType::Shared;
    }
};
DRVGPU_RUN_ON_ALL(Arenas);

struct Plain : Managed {
    explicit Plain(bool fail = false) {
        if (fail) throw std::logic_error("no");
    }
    int value = 7;
};
struct alignas(512) Wide : Managed {};

TEST_P(Arenas, HoldStandardContainersOfEveryType) {
    for (const MemoryType type : kMemoryTypes) {
        if (type == MemoryType::Device || type == MemoryType::Host) {
            EXPECT_THROW(Arena(Memory(), type), InvalidArgument);
        } else if (!Has(type)) {
            EXPECT_THAT(MessageOf<Unsupported>([&] { const Arena arena(Memory(), type); }),
                        HasSubstr(ToString(type)));
        } else {
            Arena arena(Memory(), type);
            std::vector<int, ArenaAllocator<int>> numbers(arena);
            std::pmr::map<int, std::pmr::string> names(&arena);
            for (int i = 0; i < 5000; ++i)
                numbers.push_back(i);  // NOLINT(performance-inefficient-vector-operation)
            names[1] = "a name that is too long to fit in the string itself";
            EXPECT_TRUE(Memory().Owns(numbers.data()));
            EXPECT_EQ(std::accumulate(numbers.begin(), numbers.end(), 0), 12'497'500);
            EXPECT_THROW(
                static_cast<void>(ArenaAllocator<double>(arena).allocate((SIZE_MAX / 8) + 2)),
                OutOfMemory);
        }
        EXPECT_EQ(Memory().GetAllocationCount(), 0U);
    }
}

TEST_P(Arenas, PackSmallObjectsAndReuseTheirRoom) {
    Arena arena(Memory(), BestType());
    std::list<int, ArenaAllocator<int>> nodes(100'000, 1, arena);
    const std::size_t used = Memory().GetCurrentMemoryUsage();
    EXPECT_LE(used, 100'000U * 48);
    EXPECT_LE(Memory().GetAllocationCount(), 8U);
    nodes.clear();
    nodes.resize(100'000);
    EXPECT_EQ(Memory().GetCurrentMemoryUsage(), used);
    for (const std::size_t alignment : {1U, 32U, 16U, 256U, 64U, 4096U}) {
        void* const room = arena.allocate(40, alignment);
        EXPECT_EQ(reinterpret_cast<std::uintptr_t>(room) % alignment, 0U);
        arena.deallocate(room, 40, alignment);
    }
}

TEST_P(Arenas, UseTheirBudgetUpAndGetOverAShortage) {
    SetBudget(1900 * kKiB, BestType());
    Arena arena(Memory(), BestType());
    const auto take = [&] { static_cast<void>(arena.allocate(kKiB)); };
    {
        const auto all = Memory().AllocateBuffer(1900 * kKiB, BestType());
        for (int i = 0; i < 6; ++i) EXPECT_THROW(take(), OutOfMemory);
    }
    int taken = 0;
    while (detail::Succeeds(take)) ++taken;
    EXPECT_GT(taken, 1850);
}

TEST_P(Arenas, ReportAFreeOfWhatTheyDoNotHold) {
    Arena arena(Memory(), BestType());
    void* const first = arena.allocate(32);
    arena.deallocate(first, kMiB);
    EXPECT_THAT(Errors().TakeOne(), HasSubstr("with that size"));
    arena.deallocate(first, 32);
    alignas(16) std::array<char, 32> local{};
    for (void* const wrong : {first, static_cast<void*>(local.data())}) {
        arena.deallocate(wrong, 32);
        EXPECT_THAT(Errors().TakeOne(), HasSubstr("Arena::deallocate"));
    }
    EXPECT_EQ(arena.allocate(32), first);
    EXPECT_EQ(arena.allocate(32), static_cast<char*>(first) + 32);
}

TEST_P(Arenas, AreRefusedToKernelsThatCannotFollowTheirPointers) {
    if (Has(MemoryType::Unified)) GTEST_SKIP() << "its kernels can follow pointers";
    Arena arena(Memory(), BestType());
    const std::pmr::vector<std::uint32_t> words(16, 1, &arena);
    EXPECT_THAT(MessageOf<Unsupported>([&] { const ArenaAccess access(arena); }),
                HasSubstr("fine-grain SVM"));
}

TEST_P(Arenas, GoToKernelsAsAWhole) {
    if (!Has(MemoryType::Unified)) GTEST_SKIP() << "the device has no Unified memory";
    Arena arena(Memory(), BestType());
    std::pmr::vector<std::uint32_t> small(16, 1, &arena);
    std::pmr::vector<std::uint32_t> large(50'000, 1, &arena);
    const Stream stream(Backend());
    for (std::uint32_t round = 2; round < 4; ++round) {
        {
            const ArenaAccess access(arena, stream);
            EXPECT_EQ(access.GetPointers().size(), 2U);
            static_cast<void>(ArenaAccess(arena));
            SetSlowly(tools::KernelArgument::Pointer(small.data()), 16, round, stream.GetNative());
            Add(tools::KernelArgument::Pointer(large.data()), 50'000, 1, stream.GetNative());
            if (!Backend().GetDeviceInfo().sharing.fine_grain) {
                EXPECT_THROW(static_cast<void>(arena.allocate(8)), InvalidArgument);
            }
        }
        EXPECT_EQ(small.back(), round);
        EXPECT_EQ(large.back(), round);
    }
}

TEST_P(Arenas, WaitForKernelsOnWhatWasAllocatedDuringTheAccess) {
    if (!Backend().GetDeviceInfo().sharing.fine_grain) GTEST_SKIP() << "no memory is coherent";
    Arena arena(Memory(), BestType());
    const Stream stream(Backend());
    ArenaPtr<std::uint32_t> word;
    {
        const ArenaAccess access(arena, stream);
        word = MakeUnique<std::uint32_t>(arena, 1U);
        SetSlowly(tools::KernelArgument::Pointer(word.get()), 1, 2, stream.GetNative());
    }
    EXPECT_EQ(*word, 2U);
}

TEST_P(Arenas, TakeObjectsFromNewAndMakeUnique) {
    Arena arena(Memory(), BestType());
    Arena* const before = SetDefaultArena(&arena);
    // NOLINTNEXTLINE(modernize-make-unique): `new` is the point
    const std::unique_ptr<Plain> bare(new Plain);
    const auto many = std::make_unique<Plain[]>(5000);
    const auto wide = std::make_unique<Wide>();
    EXPECT_EQ(SetDefaultArena(before), &arena);
    EXPECT_EQ(Memory().GetAllocationCount(), 3U);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(wide.get()) % 512, 0U);
    EXPECT_EQ(bare->value + many[4999].value, 14);

    const void* const room = std::unique_ptr<Plain>(new (arena) Plain).get();
    EXPECT_THROW(static_cast<void>(new (arena) Plain(true)), std::logic_error);
    EXPECT_EQ(std::unique_ptr<Plain>(new (arena) Plain).get(), room);
    const void* const other_room = MakeUnique<Plain>(arena).get();
    EXPECT_THROW(static_cast<void>(MakeUnique<Plain>(arena, true)), std::logic_error);
    EXPECT_EQ(MakeUnique<Plain>(arena).get(), other_room);
}

TEST_P(Arenas, ServeThreadsAndOutliveTheirManager) {
    Arena arena(Memory(), BestType());
    Configure({});
    const auto fill = [&](int value) {
        const std::pmr::list<int> nodes(20'000, value, &arena);
        EXPECT_EQ(std::accumulate(nodes.begin(), nodes.end(), 0), 20'000 * value);
    };
    std::thread other(fill, 1);
    fill(2);
    other.join();
}

TEST(DefaultArena, IsTheLibrarysOwnUntilOneIsSet) {
    const auto object = std::make_unique<Plain>();
    EXPECT_EQ(GetDefaultArena().GetBackend().GetType(), ProbeBackend(BackendType::AUTO).type);
    EXPECT_TRUE(detail::FindProtected(object.get()));
}

}  // namespace
}  // namespace drv_gpu_lib::test
