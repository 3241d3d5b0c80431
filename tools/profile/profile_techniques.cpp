// Three jobs, each written in a plain way and in better ones. Every way of a job is credited with
// the same bytes, those of its input and output, so the rates compare as the times do.

#include "tools/profile/profile.hpp"

namespace drv_gpu_lib::tools {
namespace {

// A group of 256 threads transposes a tile of 32 by 32 words, or sums 256 words.
constexpr const char* kTechniqueSource = R"(
KERNEL void transpose_naive(GLOBAL const u32* in, GLOBAL u32* out, u32 side) {
    const u32 top = (u32)GROUP_ID / (side / 32) * 32, left = (u32)GROUP_ID % (side / 32) * 32;
    const u32 x = (u32)LOCAL_ID % 32, first = (u32)LOCAL_ID / 32;
    for (u32 y = 0; y < 32; y += 8)
        out[(left + x) * side + top + first + y] = in[(top + first + y) * side + left + x];
}

KERNEL void transpose_tiled(GLOBAL const u32* in, GLOBAL u32* out, u32 side, u32 pitch) {
    LOCAL u32 tile[32 * 33];
    const u32 top = (u32)GROUP_ID / (side / 32) * 32, left = (u32)GROUP_ID % (side / 32) * 32;
    const u32 x = (u32)LOCAL_ID % 32, first = (u32)LOCAL_ID / 32;
    for (u32 y = 0; y < 32; y += 8)
        tile[(first + y) * pitch + x] = in[(top + first + y) * side + left + x];
    BARRIER;
    for (u32 y = 0; y < 32; y += 8)
        out[(left + first + y) * side + top + x] = tile[x * pitch + first + y];
}

KERNEL void reduce_divergent(GLOBAL const u32* in, GLOBAL u32* sums) {
    LOCAL u32 part[256];
    const u32 i = (u32)LOCAL_ID;
    part[i] = in[GLOBAL_ID];
    BARRIER;
    for (u32 gap = 1; gap < 256; gap *= 2) {
        if ((i & (2 * gap - 1)) == 0) part[i] += part[i + gap];
        BARRIER;
    }
    if (i == 0) sums[GROUP_ID] = part[0];
}

KERNEL void reduce_convergent(GLOBAL const u32* in, GLOBAL u32* sums) {
    LOCAL u32 part[256];
    const u32 i = (u32)LOCAL_ID;
    part[i] = in[GLOBAL_ID];
    BARRIER;
    for (u32 gap = 128; gap > 0; gap /= 2) {
        if (i < gap) part[i] += part[i + gap];
        BARRIER;
    }
    if (i == 0) sums[GROUP_ID] = part[0];
}

KERNEL void scale_words(GLOBAL const u32* in, GLOBAL u32* out) {
    out[GLOBAL_ID] = in[GLOBAL_ID] * 3;
}

KERNEL void offset_words(GLOBAL const u32* in, GLOBAL u32* out) {
    out[GLOBAL_ID] = in[GLOBAL_ID] + 7;
}

KERNEL void scale_and_offset_words(GLOBAL const u32* in, GLOBAL u32* out) {
    out[GLOBAL_ID] = in[GLOBAL_ID] * 3 + 7;
}
)";

std::uint32_t GetJobWords(const Profiler& profiler) {
    return profiler.GetScale().words / 4;
}

/// `pitch` is the words in a row of the tile, or 0 for no tile. With 32, a column lies in one bank.
Measurement MeasureTranspose(Profiler& profiler, std::uint32_t pitch) {
    const std::uint32_t bits = detail::FloorLog2(GetJobWords(profiler)) / 2;
    const std::uint32_t side = 1U << bits;
    const Profiler::Words in = profiler.MakeInput(side * side);
    const Profiler::Words out = profiler.MakeOutput(side * side);
    const char* const kernel = pitch == 0 ? "transpose_naive" : "transpose_tiled";
    std::vector<KernelArgument> arguments = {*in, *out, side};
    if (pitch != 0) arguments.emplace_back(pitch);
    const double seconds =
        profiler.Time([&] { profiler.Enqueue(kernel, side * side / 4, arguments); });
    Profiler::Check(kernel, Profiler::Download(*out), [&](std::uint32_t i) {
        return (((i & (side - 1)) << bits) + (i >> bits)) * Profiler::kWordStep;
    });
    return {2 * static_cast<double>(in->GetSize()), seconds};
}

Measurement MeasureReduction(Profiler& profiler, const char* kernel) {
    constexpr std::uint32_t kGroup = ProfileScale::kGroupSize;
    const std::uint32_t words = GetJobWords(profiler) / (profiler.GetScale().is_gpu ? 1 : 4);
    const Profiler::Words in = profiler.MakeInput(words);
    const Profiler::Words sums = profiler.MakeOutput(words / kGroup);
    const double seconds = profiler.Time([&] { profiler.Enqueue(kernel, words, {*in, *sums}); });
    Profiler::Check(kernel, Profiler::Download(*sums),
                    [](std::uint32_t group) { return Profiler::SumInput(group * kGroup, kGroup); });
    return {static_cast<double>(in->GetSize() + sums->GetSize()), seconds};
}

Measurement MeasureFusion(Profiler& profiler, bool fused) {
    const std::uint32_t words = GetJobWords(profiler);
    const Profiler::Words in = profiler.MakeInput(words);
    const Profiler::Words between = fused ? nullptr : profiler.MakeOutput(words);
    const Profiler::Words out = profiler.MakeOutput(words);
    const char* const last = fused ? "scale_and_offset_words" : "offset_words";
    const double seconds = profiler.Time([&] {
        if (!fused) profiler.Enqueue("scale_words", words, {*in, *between});
        profiler.Enqueue(last, words, {fused ? *in : *between, *out});
    });
    Profiler::Check(last, Profiler::Download(*out),
                    [](std::uint32_t i) { return (i * Profiler::kWordStep * 3) + 7; });
    return {2 * static_cast<double>(in->GetSize()), seconds};
}

std::vector<ProfileGroup> ListTechniques(const ProfileScale& /*scale*/) {
    const auto way = [](const char* name, auto measure, auto choice) {
        return ProfileCase{name, 0, [=](Profiler& profiler) { return measure(profiler, choice); }};
    };
    constexpr ProfileUnit kUnit = ProfileUnit::GigabytesPerSecond;
    return {{"transpose",
             "Transpose",
             kUnit,
             {way("naive", MeasureTranspose, 0U), way("tiled", MeasureTranspose, 32U),
              way("tiled without bank conflicts", MeasureTranspose, 33U)}},
            {"reduction",
             "Reduction",
             kUnit,
             {way("divergent", MeasureReduction, "reduce_divergent"),
              way("not divergent", MeasureReduction, "reduce_convergent")}},
            {"fusion",
             "Scale, then offset",
             kUnit,
             {way("two kernels", MeasureFusion, false), way("fused", MeasureFusion, true)}}};
}

}  // namespace

ProfilePart GetTechniquePart() {
    return {kTechniqueSource, ListTechniques};
}

}  // namespace drv_gpu_lib::tools
