#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "tools/workloads/kernels.hpp"

// A profile of a device's memory, from real kernels. Each case computes on the host what its
// kernels must give, and throws DeviceError if they gave anything else.

namespace drv_gpu_lib::tools {

/// The sizes that suit a device.
struct ProfileScale {
    static constexpr std::uint32_t kGroupSize = 256;

    /// `room` is the most memory to use. Throws Unsupported if that is too little.
    [[nodiscard]] static ProfileScale For(const DeviceInfo& device, std::size_t room);

    /// The largest array, in words of 4 bytes: a power of two, beyond the caches if there is room.
    std::uint32_t words = 0;
    std::uint32_t compute_units = 1;
    bool is_gpu = false;
};

/// The compiled kernels of all cases, and the means to time and check them.
class Profiler {
public:
    using Words = std::shared_ptr<IMemoryBuffer>;
    /// Word i of an input is i times this. No two are alike, and a run's sum needs no loop.
    static constexpr std::uint32_t kWordStep = 2654435761U;

    /// Throws Unsupported where the backend has no compiler.
    Profiler(IBackend& backend, const ProfileScale& scale);

    [[nodiscard]] const ProfileScale& GetScale() const noexcept { return scale_; }
    [[nodiscard]] MemoryManager& GetMemory() noexcept { return memory_; }

    [[nodiscard]] Words MakeInput(std::uint32_t words);
    /// Zeroed, so that no result of an earlier case can pass for this one's.
    [[nodiscard]] Words MakeOutput(std::uint32_t words);
    /// The sum, modulo 2^32, of `count` words of an input.
    [[nodiscard]] static std::uint32_t SumInput(std::uint32_t first, std::uint32_t count) noexcept {
        const auto steps = static_cast<std::uint32_t>(std::uint64_t{count} * (count - 1) / 2);
        return ((first * count) + steps) * kWordStep;
    }

    /// `threads` is a multiple of `group_size`.
    void Enqueue(const char* kernel, std::uint32_t threads,
                 const std::vector<KernelArgument>& arguments,
                 std::uint32_t group_size = ProfileScale::kGroupSize);
    /// The seconds that the work of one call of `enqueue` takes, when many follow each other.
    [[nodiscard]] double Time(const std::function<void()>& enqueue);

    [[nodiscard]] static std::vector<std::uint32_t> Download(IMemoryBuffer& buffer);
    /// Throws DeviceError unless `got[i]` is `expected(i)` for each i.
    template <typename Expected>
    static void Check(const char* kernel, const std::vector<std::uint32_t>& got,
                      const Expected& expected) {
        for (std::uint32_t i = 0; i < got.size(); ++i) {
            const std::uint32_t right = expected(i);
            if (got[i] == right) continue;
            throw DeviceError(std::string("result ") + std::to_string(i) + " of the kernel " +
                              kernel + " is " + std::to_string(got[i]) + ", not " +
                              std::to_string(right));
        }
    }

private:
    IBackend& backend_;
    ProfileScale scale_;
    MemoryManager memory_;
    std::unique_ptr<Kernels> kernels_;
};

/// `amount` loads, useful bytes or floating-point operations took `seconds`.
struct Measurement {
    double amount = 0;
    double seconds = 0;
};

enum class ProfileUnit : std::uint8_t { Nanoseconds, GigabytesPerSecond, GigaflopsPerSecond };

struct ProfileCase {
    std::string name;
    /// The working set in bytes, or the threads of a compute unit, where the group varies that.
    std::size_t size = 0;
    std::function<Measurement(Profiler&)> run;
};

/// Cases that are read side by side.
struct ProfileGroup {
    std::string key;
    std::string title;
    ProfileUnit unit = ProfileUnit::GigabytesPerSecond;
    std::vector<ProfileCase> cases{};

    /// "ns", "GB/s" or "GFLOP/s".
    [[nodiscard]] const char* GetUnitName() const noexcept;
    [[nodiscard]] double GetValue(const Measurement& measurement) const noexcept;
};

/// Compiles and runs nothing.
[[nodiscard]] std::vector<ProfileGroup> ListProfile(const ProfileScale& scale);
[[nodiscard]] std::string GetProfileSource();

/// A part of the profile: some kernels, and the groups that use them.
struct ProfilePart {
    const char* source = nullptr;
    std::vector<ProfileGroup> (*list)(const ProfileScale&) = nullptr;
};

[[nodiscard]] ProfilePart GetLatencyPart();
[[nodiscard]] ProfilePart GetBandwidthPart();
[[nodiscard]] ProfilePart GetAccessPart();
[[nodiscard]] ProfilePart GetTechniquePart();
[[nodiscard]] ProfilePart GetArithmeticPart();

}  // namespace drv_gpu_lib::tools
