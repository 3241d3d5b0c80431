#pragma once

#include <string>
#include <vector>

namespace drv_gpu_lib::detail {

/// hipRTC, or the NVRTC whose calls it copies.
struct RuntimeCompiler {
    std::vector<std::string> library_names;
    /// Of each symbol.
    std::string prefix;
    /// What the symbols call the code object.
    std::string output;
};

/// Gives the code object. Throws Unsupported.
[[nodiscard]] std::string CompileAtRunTime(const RuntimeCompiler& compiler, const char* source,
                                           const std::string& architecture);

}  // namespace drv_gpu_lib::detail
