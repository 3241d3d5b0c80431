// Where data should lie: the time from data that the host has written to a kernel that has read it.

#include <algorithm>
#include <numeric>
#include <vector>

#include "benchmarks/harness.hpp"
#include "benchmarks/peers.hpp"
#include "tools/workloads/kernels.hpp"
#include "tools/workloads/timing.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

/// Thread t adds up the words at (i * stride) % count for i = t, t + threads, and so on below
/// reads.
constexpr const char* kSumSource = R"(
    KERNEL void sum(GLOBAL const u64* words, GLOBAL u64* sums, u64 count, u64 reads, u64 stride) {
        u64 total = 0;
        for (u64 i = GLOBAL_ID; i < reads; i += GLOBAL_SIZE) {
            total += words[stride == 1 ? i : i * stride % count];
        }
        sums[GLOBAL_ID] = total;
    })";

struct Use {
    const char* name;
    UsageProfile profile;
};

struct Way {
    const char* name;
    Recommendation placement;
    bool pageable = false;
    bool prefetch = false;
};

Result TimeDelivery(IBackend& backend, const UsageProfile& use, const Way& way) {
    MemoryManager memory(&backend);
    const auto kernels = tools::Kernels::Compile(backend, kSumSource);
    const std::size_t count = use.bytes / sizeof(std::uint64_t);
    const std::size_t reads = use.pattern == AccessPattern::Sparse ? count / 1000 : count;
    const std::size_t stride = use.pattern == AccessPattern::Sequential ? 1 : 7'368'787;
    const std::size_t threads = std::min<std::size_t>(detail::AlignUp(reads, 256), 1U << 18U);
    const Buffer<std::uint64_t> sums(memory, threads);

    const auto target = AllocateRecommended(memory, use.bytes, way.placement);
    const bool copied = way.placement.delivery == Delivery::PinnedCopies;
    const auto source = copied
                            ? memory.AllocateBuffer(
                                  use.bytes, {way.pageable ? MemoryType::Host : MemoryType::Shared,
                                              {},
                                              way.placement.host_flags})
                            : target;
    std::uint64_t first = 0;
    const double seconds = tools::MedianOf(use.bytes < kMiB ? 201 : 11, [&] {
        // Whoever prefetches to the device also prefetches back.
        if (way.prefetch && Prefetch(*target, Location::Host)) target->Wait();
        auto* const words = source->Data<std::uint64_t>();
        std::iota(words, words + count, ++first);
        return tools::TimeOnce([&] {
            const DeviceAccess access(*target);
            if (copied) CopyAsync(*target, *source, use.bytes);
            if (way.prefetch) Prefetch(*target, Location::Device);
            for (unsigned pass = 0; pass < use.reuse; ++pass) {
                kernels->Run("sum", {threads, nullptr, 256},
                             {*target, *sums, count, reads, stride});
            }
            if (copied) target->Wait();
        });
    });
    std::uint64_t expected = 0;
    for (std::size_t i = 0; i < reads; ++i) expected += first + (i * stride % count);
    const std::vector<std::uint64_t> partial = sums.ToVector();
    if (std::accumulate(partial.begin(), partial.end(), std::uint64_t{0}) != expected) {
        throw DeviceError("the kernel did not read what the host wrote");
    }
    return {seconds};
}

struct ListNode {
    ListNode* next;
    std::uint64_t value;
};

/// The time to build a list from nothing, with `allocate` for each node.
template <typename Allocate, typename Free>
double TimeList(Allocate allocate, Free free) {
    constexpr std::uint64_t kNodes = 100'000;
    ListNode* head = nullptr;
    const double seconds = tools::TimeOnce([&] {
        for (std::uint64_t i = 1; i <= kNodes; ++i) head = new (allocate()) ListNode{head, i};
    });
    std::uint64_t sum = 0;
    while (head != nullptr) {
        sum += head->value;
        free(std::exchange(head, head->next));
    }
    if (sum != kNodes * (kNodes + 1) / 2) throw DeviceError("the list is damaged");
    return seconds;
}

void RegisterList(const std::shared_ptr<IBackend>& backend) {
    Register(backend, "list/100000/DrvGPU", [=] {
        return Result{tools::MedianOf(3, [&] {
            MemoryManager memory(backend.get());
            Arena arena(memory);
            return TimeList([&] { return arena.allocate(sizeof(ListNode)); },
                            [&](void* node) { arena.deallocate(node, sizeof(ListNode)); });
        })};
    });
#ifdef DRVGPU_CUDA_PEERS
    if (backend->GetType() != BackendType::CUDA) return;
    Register(backend, "list/100000/cudaMallocManaged", [=] {
        const AllocatorPtr peer = MakeCudaMallocManaged();
        const Stream stream(*backend);
        return Result{TimeList([&] { return peer->Allocate(sizeof(ListNode), stream); },
                               [&](void* node) { peer->Free(node, sizeof(ListNode), stream); })};
    });
#endif
}

}  // namespace

void RegisterPlacement(const std::shared_ptr<IBackend>& backend) {
    if (!backend->GetDeviceInfo().Supports(MemoryType::Unified)) return;
    RegisterList(backend);
    if (backend->GetType() == BackendType::CPU) return;
    constexpr std::size_t kLarge = 100'000'000;
    constexpr HostAccess kWrites = HostAccess::WritesOnly;
    const std::vector<Use> uses = {
        {"100MB-once", {kLarge, AccessPattern::Sequential, kWrites}},
        {"100MB-ten-times", {kLarge, AccessPattern::Sequential, kWrites, 10}},
        {"100MB-random", {kLarge, AccessPattern::Random, kWrites}},
        {"100MB-sparse", {kLarge, AccessPattern::Sparse, kWrites}},
        {"4KiB-once", {4 * kKiB, AccessPattern::Sequential, HostAccess::Reads}}};
    const Recommendation copies{MemoryType::Device, 0, Delivery::PinnedCopies, 0, {}};
    const Recommendation unified{MemoryType::Unified, 0, Delivery::InPlace, 0, {}};
    const std::vector<Way> ways = {{"pageable-copy", copies, true},
                                   {"pinned-copy", copies},
                                   {"zero-copy", {MemoryType::Shared, 0, Delivery::InPlace, 0, {}}},
                                   {"unified-on-demand", unified},
                                   {"unified-prefetch", unified, false, true}};
    for (const Use& use : uses) {
        const std::string name = std::string("placement/") + use.name + "/";
        Register(backend, name + "DrvGPU", [=] {
            MemoryManager memory(backend.get());
            return TimeDelivery(*backend, use.profile, {"", RecommendMemory(use.profile, memory)});
        });
        for (const Way& way : ways) {
            Register(backend, name + way.name,
                     [=] { return TimeDelivery(*backend, use.profile, way); });
        }
    }
}

}  // namespace drv_gpu_lib::benchmarks
