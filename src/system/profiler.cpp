#include "src/system/profiler.hpp"

#include <dlfcn.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#ifdef DRVGPU_HAS_NVTX
#include <nvtx3/nvToolsExt.h>
#endif

#include "DrvGPU/detail/system/process.hpp"

namespace drv_gpu_lib::detail {
namespace {

struct Profiler {
    std::uint64_t (*begin)(const char*) = nullptr;
    void (*end)(std::uint64_t) = nullptr;
};

/// NVIDIA's tools attach by naming their library in this variable.
Profiler FindNvtx() noexcept {
#ifdef DRVGPU_HAS_NVTX
    // NOLINTNEXTLINE(concurrency-mt-unsafe): we never set one
    if (std::getenv("NVTX_INJECTION64_PATH") != nullptr) return {nvtxRangeStartA, nvtxRangeEnd};
#endif
    return {};
}

/// AMD's preload rocTX, unless the program is linked with it.
Profiler FindRoctx() noexcept {
    const Profiler found{
        reinterpret_cast<decltype(Profiler::begin)>(dlsym(RTLD_DEFAULT, "roctxRangeStartA")),
        reinterpret_cast<decltype(Profiler::end)>(dlsym(RTLD_DEFAULT, "roctxRangeStop"))};
    return found.end != nullptr && found.begin != nullptr ? found : Profiler();
}

struct Profilers {
    Profiler nvtx = FindNvtx();
    Profiler roctx = FindRoctx();
    bool any = nvtx.begin != nullptr || roctx.begin != nullptr;
};

/// Null if there is none. In a forked child, and at exit, a profiler may no longer work.
const Profilers* FindProfilers() noexcept {
    static const Profilers profilers;
    return profilers.any && !IsProcessHalted() ? &profilers : nullptr;
}

}  // namespace

RangeIds BeginRange(const char* what, const char* name) noexcept {
    const Profilers* const profilers = FindProfilers();
    if (profilers == nullptr) return {};
    std::array<char, 256> text{};  // A longer name is cut.
    static_cast<void>(std::snprintf(text.data(), text.size(), "DrvGPU: %s%s", what, name));
    const auto begin = [&](const Profiler& profiler) {
        return profiler.begin != nullptr ? profiler.begin(text.data()) : 0;
    };
    return {begin(profilers->nvtx), begin(profilers->roctx)};
}

void EndRange(RangeIds range) noexcept {
    const Profilers* const profilers = FindProfilers();
    if (profilers == nullptr) return;
    if (profilers->nvtx.end != nullptr) profilers->nvtx.end(range.nvtx);
    if (profilers->roctx.end != nullptr) profilers->roctx.end(range.roctx);
}

}  // namespace drv_gpu_lib::detail
