// Stands in for a profiler. It prints each range as it begins and ends, through rocTX's functions
// when it is preloaded, and through NVTX's when that loads it.

#include <cstdint>
#include <cstdio>

#ifdef DRVGPU_HAS_NVTX
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#endif

namespace {

std::uint64_t Begin(const char* name) {
    static std::uint64_t ranges = 0;
    std::printf("begin %ju %s\n", std::uintmax_t{++ranges}, name);
    return ranges;
}

void End(std::uint64_t range) {
    std::printf("end %ju\n", std::uintmax_t{range});
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// NOLINTBEGIN(readability-identifier-naming): rocTX's names.
std::uint64_t roctxRangeStartA(const char* name) {
    return Begin(name);
}
void roctxRangeStop(std::uint64_t range) {
    End(range);
}
// NOLINTEND(readability-identifier-naming)

#ifdef DRVGPU_HAS_NVTX
int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
    const auto* const callbacks =
        static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS));
    NvtxFunctionTable functions = nullptr;
    unsigned count = 0;
    if (callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &functions, &count) == 0) return 0;
    *functions[NVTX_CBID_CORE_RangeStartA] = reinterpret_cast<NvtxFunctionPointer>(Begin);
    *functions[NVTX_CBID_CORE_RangeEnd] = reinterpret_cast<NvtxFunctionPointer>(End);
    return 1;
}
#endif
}
#pragma GCC visibility pop
