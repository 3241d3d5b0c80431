#include "tools/profile/profile.hpp"

#include <algorithm>

#include "tools/workloads/timing.hpp"

namespace drv_gpu_lib::tools {
namespace {

constexpr const char* kFillSource = R"(
KERNEL void fill_words(GLOBAL u32* words, u32 count, u32 step) {
    const u32 i = (u32)GLOBAL_ID;
    if (i < count) words[i] = i * step;
}
)";

std::vector<ProfilePart> ListParts() {
    return {GetLatencyPart(), GetBandwidthPart(), GetAccessPart(), GetTechniquePart(),
            GetArithmeticPart()};
}

/// The budget makes the pool give back what earlier cases have left in it.
MemoryOptions GetProfileOptions(const ProfileScale& scale) {
    MemoryOptions options;
    options.budget[MemoryType::Device] = 2 * sizeof(std::uint32_t) * scale.words;
    options.reserve = 0;
    options.checking = false;
    options.trace_path = "";
    return options;
}

}  // namespace

ProfileScale ProfileScale::For(const DeviceInfo& device, std::size_t room) {
    const std::size_t bytes = detail::FloorPowerOfTwo(
        std::min({room / 2, device.max_allocation, device.is_gpu ? kGiB : 128 * kMiB}));
    if (bytes < 16 * kMiB) throw Unsupported("less than 32 MiB of memory can be spared");
    return {static_cast<std::uint32_t>(bytes / sizeof(std::uint32_t)),
            std::max(device.compute_units, 1U), device.is_gpu};
}

Profiler::Profiler(IBackend& backend, const ProfileScale& scale)
    : backend_(backend),
      scale_(scale),
      memory_(&backend, GetProfileOptions(scale)),
      kernels_(Kernels::Compile(backend, GetProfileSource())) {}

Profiler::Words Profiler::MakeInput(std::uint32_t words) {
    Words input = memory_.AllocateBuffer(words * sizeof(std::uint32_t));
    Enqueue("fill_words", words, {*input, words, kWordStep});
    return input;
}

Profiler::Words Profiler::MakeOutput(std::uint32_t words) {
    return memory_.AllocateBuffer(words * sizeof(std::uint32_t),
                                  AllocationOptions{MemoryType::Device, {}, MemoryFlags::Zeroed});
}

void Profiler::Enqueue(const char* kernel, std::uint32_t threads,
                       const std::vector<KernelArgument>& arguments, std::uint32_t group_size) {
    kernels_->Run(kernel, {threads, nullptr, group_size}, arguments);
}

double Profiler::Time(const std::function<void()>& enqueue) {
    // A batch this long hides the cost of the wait at its end.
    constexpr double kShortestBatch = 0.01;
    std::size_t count = 1;
    const auto run_batch = [&] {
        return TimeOnce([&] {
            for (std::size_t i = 0; i < count; ++i) enqueue();
            backend_.Synchronize();
        });
    };
    run_batch();  // Some drivers compile a kernel at its first launch.
    while (run_batch() < kShortestBatch) count *= 2;
    return MedianOf(3, run_batch) / static_cast<double>(count);
}

std::vector<std::uint32_t> Profiler::Download(IMemoryBuffer& buffer) {
    std::vector<std::uint32_t> words(buffer.GetSize() / sizeof(std::uint32_t));
    Copy(words.data(), buffer, buffer.GetSize());
    return words;
}

const char* ProfileGroup::GetUnitName() const noexcept {
    if (unit == ProfileUnit::Nanoseconds) return "ns";
    return unit == ProfileUnit::GigabytesPerSecond ? "GB/s" : "GFLOP/s";
}

double ProfileGroup::GetValue(const Measurement& measurement) const noexcept {
    const double per_ns = measurement.amount / measurement.seconds / 1e9;
    return unit == ProfileUnit::Nanoseconds ? 1 / per_ns : per_ns;
}

std::vector<ProfileGroup> ListProfile(const ProfileScale& scale) {
    std::vector<ProfileGroup> groups;
    for (const ProfilePart& part : ListParts()) {
        for (ProfileGroup& group : part.list(scale)) groups.push_back(std::move(group));
    }
    return groups;
}

std::string GetProfileSource() {
    std::string source = kFillSource;
    for (const ProfilePart& part : ListParts()) source += part.source;
    return source;
}

}  // namespace drv_gpu_lib::tools
