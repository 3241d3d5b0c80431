// How fast kernels read, against the size of the data and against the number of threads.

#include <algorithm>

#include "tools/profile/profile.hpp"

namespace drv_gpu_lib::tools {
namespace {

constexpr const char* kBandwidthSource = R"(
KERNEL void sweep(GLOBAL const uint4* data, GLOBAL u32* sums, u32 mask, u32 spread, u32 stride,
                  u32 steps) {
    u32 at = (u32)GROUP_ID * spread + (u32)LOCAL_ID;
    u32 sum = 0;
#pragma unroll 4
    for (u32 step = 0; step < steps; ++step, at += stride) {
        const uint4 words = data[at & mask];
        sum += words.x + words.y + words.z + words.w;
    }
    sums[GLOBAL_ID] = sum;
}
)";

constexpr std::uint32_t kVectorWords = 4;
constexpr std::size_t kVectorBytes = kVectorWords * sizeof(std::uint32_t);

struct Grid {
    std::uint32_t groups = 1;
    std::uint32_t group_size = 1;
};

/// A CPU runs the threads of a group one after another, so there each thread is a group.
Grid GetGrid(const ProfileScale& scale, std::uint32_t threads_per_unit) {
    const std::uint32_t group_size =
        scale.is_gpu ? std::min(threads_per_unit, ProfileScale::kGroupSize) : 1;
    return {scale.compute_units * (threads_per_unit / group_size), group_size};
}

Measurement MeasureSweep(Profiler& profiler, std::size_t bytes, Grid grid) {
    const ProfileScale& scale = profiler.GetScale();
    const auto vectors = static_cast<std::uint32_t>(bytes / kVectorBytes);
    const std::uint32_t threads = grid.groups * grid.group_size;
    const std::uint32_t steps = std::max(1U, scale.words / kVectorWords / threads);
    // On a GPU the whole grid moves through the data, by an odd number of groups: each group then
    // meets all of it, and cannot keep a share of its own in its first-level cache. On a CPU each
    // thread has a run of its own.
    const std::uint32_t spread = scale.is_gpu ? grid.group_size : steps;
    const std::uint32_t stride = scale.is_gpu ? (grid.groups | 1U) * grid.group_size : 1;

    const Profiler::Words data = profiler.MakeInput(vectors * kVectorWords);
    const Profiler::Words sums = profiler.MakeOutput(threads);
    const double seconds = profiler.Time([&] {
        profiler.Enqueue("sweep", threads, {*data, *sums, vectors - 1, spread, stride, steps},
                         grid.group_size);
    });

    const std::vector<std::uint32_t> by_thread = Profiler::Download(*sums);
    std::vector<std::uint32_t> by_group(grid.groups);
    for (std::uint32_t i = 0; i < threads; ++i) by_group[i / grid.group_size] += by_thread[i];
    Profiler::Check("sweep", by_group, [&](std::uint32_t group) {
        std::uint32_t sum = 0;
        for (std::uint32_t step = 0; step < steps; ++step) {
            const std::uint32_t first = ((group * spread) + (step * stride)) & (vectors - 1);
            sum += Profiler::SumInput(first * kVectorWords, grid.group_size * kVectorWords);
        }
        return sum;
    });
    return {static_cast<double>(kVectorBytes * threads * steps), seconds};
}

std::vector<ProfileGroup> ListBandwidth(const ProfileScale& scale) {
    const std::size_t largest = scale.words * sizeof(std::uint32_t);
    const auto make_case = [&](const std::string& name, std::size_t size, std::size_t bytes,
                               std::uint32_t threads_per_unit) {
        const Grid grid = GetGrid(scale, threads_per_unit);
        return ProfileCase{name, size,
                           [=](Profiler& profiler) { return MeasureSweep(profiler, bytes, grid); }};
    };
    // Any GPU of the last ten years runs 1024 threads on a unit at once. More would come in waves.
    const std::uint32_t resident = scale.is_gpu ? 1024 : 4;
    ProfileGroup sets{"working_set", "Read bandwidth against working set"};
    for (std::size_t bytes = 16 * kKiB; bytes <= largest; bytes *= 2)
        sets.cases.push_back(make_case(FormatBytes(bytes), bytes, bytes, resident));
    ProfileGroup occupancy{"occupancy", "Read bandwidth against threads per compute unit"};
    for (std::uint32_t threads = scale.is_gpu ? 32 : 1; threads <= 2 * resident; threads *= 2)
        occupancy.cases.push_back(make_case(std::to_string(threads), threads, largest, threads));
    return {sets, occupancy};
}

}  // namespace

ProfilePart GetBandwidthPart() {
    return {kBandwidthSource, ListBandwidth};
}

}  // namespace drv_gpu_lib::tools
