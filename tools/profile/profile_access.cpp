// What the order of accesses and the layout of records cost. Only the bytes that are used count.

#include "tools/profile/profile.hpp"

namespace drv_gpu_lib::tools {
namespace {

// A stride rotates the bits of the index, so no word is read twice.
constexpr const char* kAccessSource = R"(
KERNEL void read_strided(GLOBAL const u32* data, GLOBAL u32* sums, u32 bits, u32 spread, u32 stride,
                         u32 steps, u32 shift) {
    u32 load = (u32)GLOBAL_ID * spread;
    u32 sum = 0;
#pragma unroll 8
    for (u32 step = 0; step < steps; ++step, load += stride)
        sum += data[((load << shift) | (load >> (bits - shift))) & ((1u << bits) - 1)];
    sums[GLOBAL_ID] = sum;
}

KERNEL void read_random(GLOBAL const u32* data, GLOBAL u32* sums, u32 bits, u32 spread, u32 stride,
                        u32 steps) {
    u32 load = (u32)GLOBAL_ID * spread;
    u32 sum = 0;
#pragma unroll 8
    for (u32 step = 0; step < steps; ++step, load += stride) {
        const u32 mixed = load * 0x85EBCA6Bu;
        sum += data[((mixed ^ (mixed >> 15)) * 0xC2B2AE35u) >> (32 - bits)];
    }
    sums[GLOBAL_ID] = sum;
}

KERNEL void add_fields(GLOBAL const u32* records, GLOBAL u32* sums, u32 record_step,
                       u32 field_step) {
    const u32 first = (u32)GLOBAL_ID * record_step;
    sums[GLOBAL_ID] = records[first] + records[first + field_step];
}
)";

/// Reads a part of the largest array. `locate` gives the word of each load, as the kernel does.
template <typename Locate>
Measurement MeasureReads(Profiler& profiler, const char* kernel,
                         const std::vector<KernelArgument>& own_arguments, const Locate& locate) {
    constexpr std::uint32_t kSteps = 64;
    const ProfileScale& scale = profiler.GetScale();
    const std::uint32_t loads = scale.words / (scale.is_gpu ? 4 : 16);
    const std::uint32_t threads = loads / kSteps;
    const std::uint32_t bits = detail::FloorLog2(scale.words);
    // Loads that follow each other belong to neighbouring threads on a GPU, and to one on a CPU.
    const std::uint32_t spread = scale.is_gpu ? 1 : kSteps;
    const std::uint32_t stride = scale.is_gpu ? threads : 1;

    const Profiler::Words data = profiler.MakeInput(scale.words);
    const Profiler::Words sums = profiler.MakeOutput(threads);
    std::vector<KernelArgument> arguments = {*data, *sums, bits, spread, stride, kSteps};
    for (const KernelArgument& argument : own_arguments) arguments.push_back(argument);
    const double seconds = profiler.Time([&] { profiler.Enqueue(kernel, threads, arguments); });
    Profiler::Check(kernel, Profiler::Download(*sums), [&](std::uint32_t thread) {
        std::uint32_t sum = 0;
        for (std::uint32_t step = 0; step < kSteps; ++step)
            sum += locate((thread * spread) + (step * stride), bits);
        return sum * Profiler::kWordStep;
    });
    return {static_cast<double>(loads * sizeof(std::uint32_t)), seconds};
}

Measurement MeasureStrided(Profiler& profiler, std::uint32_t shift) {
    return MeasureReads(
        profiler, "read_strided", {shift}, [=](std::uint32_t load, std::uint32_t bits) {
            return ((load << shift) | (load >> (bits - shift))) & ((1U << bits) - 1);
        });
}

Measurement MeasureRandom(Profiler& profiler) {
    return MeasureReads(profiler, "read_random", {}, [](std::uint32_t load, std::uint32_t bits) {
        const std::uint32_t mixed = load * 0x85EBCA6BU;
        return ((mixed ^ (mixed >> 15U)) * 0xC2B2AE35U) >> (32 - bits);
    });
}

Measurement MeasureLayout(Profiler& profiler, bool array_of_structs) {
    constexpr std::uint32_t kFields = 8;
    const std::uint32_t count = profiler.GetScale().words / kFields;
    const std::uint32_t record_step = array_of_structs ? kFields : 1;
    const std::uint32_t field_step = array_of_structs ? 1 : count;
    const Profiler::Words records = profiler.MakeInput(count * kFields);
    const Profiler::Words sums = profiler.MakeOutput(count);
    const double seconds = profiler.Time(
        [&] { profiler.Enqueue("add_fields", count, {*records, *sums, record_step, field_step}); });
    Profiler::Check("add_fields", Profiler::Download(*sums), [&](std::uint32_t record) {
        return ((2 * record * record_step) + field_step) * Profiler::kWordStep;
    });
    return {3 * static_cast<double>(sums->GetSize()), seconds};
}

std::vector<ProfileGroup> ListAccess(const ProfileScale& /*scale*/) {
    ProfileGroup access{"access", "Order of 4-byte reads"};
    for (std::uint32_t shift = 0; shift <= 5; ++shift) {
        access.cases.push_back(
            {shift == 0 ? "coalesced" : "stride " + std::to_string(1U << shift), 0,
             [=](Profiler& profiler) { return MeasureStrided(profiler, shift); }});
    }
    access.cases.push_back({"random", 0, MeasureRandom});
    ProfileGroup layout{"layout", "Adding two fields of eight"};
    for (const bool structs : {true, false}) {
        layout.cases.push_back(
            {structs ? "array of structs" : "struct of arrays", 0,
             [=](Profiler& profiler) { return MeasureLayout(profiler, structs); }});
    }
    return {access, layout};
}

}  // namespace

ProfilePart GetAccessPart() {
    return {kAccessSource, ListAccess};
}

}  // namespace drv_gpu_lib::tools
