#include "DrvGPU/detail/pool/heap.hpp"

#include <gtest/gtest.h>

#include <random>

namespace drv_gpu_lib::detail {
namespace {

std::vector<std::size_t> ListFreeSizes(const Heap& heap) {
    std::vector<std::size_t> sizes;
    heap.ForEachFree([&](NodeId id) { sizes.push_back(heap[id].Size()); });
    return sizes;
}

TEST(Heap, CoalescesToOneBlockInAnyOrder) {
    Heap heap;
    heap.Add({kMiB, kGiB, Zone::Small}, false, false, 0);
    std::mt19937 random(1);
    std::vector<std::uintptr_t> addresses;
    for (int i = 0; i < 5000; ++i) {
        const std::size_t bytes = (1 + (random() % 100)) * kMinAlignment;
        const NodeId free = heap.Find(Zone::Small, bytes);
        addresses.push_back(heap[heap.Take(free, heap[free].Address(), bytes)].Address());
    }
    std::shuffle(addresses.begin(), addresses.end(), random);
    for (const std::uintptr_t address : addresses) heap.Release(heap.Lookup(address), 0);
    EXPECT_EQ(ListFreeSizes(heap), std::vector<std::size_t>{kGiB});
    EXPECT_EQ(heap.Lookup(kMiB), 0U);
}

TEST(Heap, JoinsRangesOnlyWhereItMay) {
    Heap heap;
    heap.Add({2 * kMiB, 2 * kMiB, Zone::Large}, true, true, 0);
    heap.Add({6 * kMiB, 2 * kMiB, Zone::Large}, true, true, 0);
    heap.Add({4 * kMiB, 2 * kMiB, Zone::Large}, true, false, 0);
    EXPECT_EQ(ListFreeSizes(heap), (std::vector<std::size_t>{2 * kMiB, 4 * kMiB}));
    EXPECT_EQ(heap.Find(Zone::Large, 5 * kMiB), 0U);

    heap.Remove(heap.Find(Zone::Large, 4 * kMiB), 3 * kMiB, kMiB);
    EXPECT_EQ(heap.GetFreeBefore(3 * kMiB), kMiB);
    EXPECT_EQ(heap.GetFreeAfter(4 * kMiB), 2 * kMiB);
    EXPECT_EQ(heap.GetFreeBytes(), 5 * kMiB);
}

TEST(Heap, FindsTheOnlyFitAmongManyNearMissesWhenThorough) {
    Heap heap;
    const std::size_t wanted = (64 * kMiB) + 512;
    for (std::size_t i = 0; i < 20; ++i)
        heap.Add({i * kGiB, i == 0 ? wanted : wanted - 256, Zone::Large}, false, false, 0);
    EXPECT_EQ(heap[heap.Find(Zone::Large, wanted, /*thorough=*/true)].Size(), wanted);
}

TEST(Heap, ForSlabsTakesTheBestFitWhereverItLies) {
    for (const Fit fit : {Fit::Lowest, Fit::Best}) {
        Heap heap(fit);
        heap.Add({2 * kGiB, 65 * kMiB, Zone::Large}, false, false, 0);
        heap.Add({kGiB, (65 * kMiB) + 512, Zone::Large}, false, false, 0);
        heap.Add({3 * kGiB, 64 * kMiB, Zone::Large}, false, false, 0);
        EXPECT_EQ(heap[heap.Find(Zone::Large, (64 * kMiB) + 256)].Address(),
                  fit == Fit::Best ? 2 * kGiB : kGiB);
    }
}

TEST(Heap, ForSlabsPutsAMuchSmallerBlockAtTheFarEnd) {
    Heap heap(Fit::Best);
    heap.Add({kGiB, (64 * kMiB) + 256, Zone::Large}, false, false, 0);
    const NodeId slab = heap.Find(Zone::Large, kMiB);
    EXPECT_EQ(heap.ChooseAddress(slab, 32 * kMiB, 256), kGiB);
    EXPECT_EQ(heap.ChooseAddress(slab, 2 * kMiB, 256), kGiB + (62 * kMiB) + 256);
    EXPECT_EQ(heap.ChooseAddress(slab, 2 * kMiB, 4096), kGiB + (62 * kMiB));
}

TEST(SizeBins, RiseWithSizeAndCoverEverySize) {
    unsigned previous = 0;
    for (std::uint64_t units = 1; units <= UINT32_MAX; units += 1 + (units / 100)) {
        const unsigned bin = SizeBins::Of(static_cast<std::uint32_t>(units));
        ASSERT_TRUE(bin == previous || bin == previous + 1) << units;
        previous = bin;
    }
    EXPECT_EQ(SizeBins::Of(UINT32_MAX), SizeBins::kCount - 1);
}

}  // namespace
}  // namespace drv_gpu_lib::detail
