// The FP32 rate, which is the flat part of the roofline.

#include <cstring>

#include "tools/profile/profile.hpp"

namespace drv_gpu_lib::tools {
namespace {

// The chains do not depend on each other, so they fill a GPU's pipeline or a CPU's vectors. The
// factor and the term are arguments, so that the compiler cannot work the result out.
constexpr const char* kArithmeticSource = R"(
KERNEL void multiply_add(GLOBAL float* sums, float factor, float term, u32 rounds) {
    float chains[64];
#pragma unroll
    for (u32 i = 0; i < 64; ++i) chains[i] = (float)((u32)LOCAL_ID + i);
#pragma unroll 4
    for (u32 done = 0; done < rounds; ++done) {
#pragma unroll
        for (u32 i = 0; i < 64; ++i) chains[i] = chains[i] * factor + term;
    }
    float sum = 0;
#pragma unroll
    for (u32 i = 0; i < 64; ++i) sum += chains[i];
    sums[GLOBAL_ID] = sum;
}
)";

Measurement MeasureArithmetic(Profiler& profiler) {
    constexpr std::uint32_t kChains = 64;
    // Every value stays a whole number below 2^24, so the result is exact.
    constexpr std::uint32_t kRounds = 2048;
    const ProfileScale& scale = profiler.GetScale();
    const std::uint32_t threads =
        scale.compute_units * ProfileScale::kGroupSize * (scale.is_gpu ? 48 : 4);
    const Profiler::Words sums = profiler.MakeOutput(threads);
    const double seconds = profiler.Time(
        [&] { profiler.Enqueue("multiply_add", threads, {*sums, 1.0F, 1.0F, kRounds}); });
    Profiler::Check("multiply_add", Profiler::Download(*sums), [](std::uint32_t thread) {
        const std::uint32_t whole = (kChains * ((thread % ProfileScale::kGroupSize) + kRounds)) +
                                    (kChains * (kChains - 1) / 2);
        const auto sum = static_cast<float>(whole);
        std::uint32_t bits = 0;
        std::memcpy(&bits, &sum, sizeof bits);
        return bits;
    });
    return {2.0 * kChains * kRounds * threads, seconds};
}

std::vector<ProfileGroup> ListArithmetic(const ProfileScale& /*scale*/) {
    return {{"arithmetic",
             "Arithmetic",
             ProfileUnit::GigaflopsPerSecond,
             {{"FP32 multiply-add", 0, MeasureArithmetic}}}};
}

}  // namespace

ProfilePart GetArithmeticPart() {
    return {kArithmeticSource, ListArithmetic};
}

}  // namespace drv_gpu_lib::tools
