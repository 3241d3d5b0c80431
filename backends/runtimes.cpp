#include "backends/providers.hpp"
#include "src/system/shared_library.hpp"
#include "src/system/system.hpp"

namespace drv_gpu_lib::detail {

std::vector<std::string> GetRuntimeNames(BackendType type) {
    if (type == BackendType::CUDA) return {"libcuda.so.1"};
    if (type == BackendType::OPENCL) return {"libOpenCL.so.1", "libOpenCL.so"};
    // ROCm's own folder is often outside the loader's path. The empty one is that path.
    std::vector<std::string> folders{"/opt/rocm/lib/", ""};
    if (const std::optional<std::string> root = GetEnvironment("ROCM_PATH")) {
        folders.insert(folders.begin(), *root + "/lib/");
    }
    std::vector<std::string> names;
    for (const std::string& folder : folders) {
        for (const char* const suffix : {".7", ".6", ".5", ""})
            names.push_back(folder + "libamdhip64.so" + suffix);
    }
    return names;
}

// Debian 12's HIP starts a compiler library, comgr, that holds a copy of Clang and links the
// system's LLVM. PoCL and Mesa link the system's Clang and that same LLVM, which aborts when the
// second Clang registers its options. AMD's own packages lie elsewhere, and have an LLVM to
// themselves.
const char* FindClash(BackendType type) {
    const std::string llvm = FindLoadedFolder("libLLVM-15.so.1");
    if (llvm.empty()) return nullptr;
    const bool has_comgr = FindLoadedFolder("libamd_comgr.so.2") == llvm;
    const bool has_clang = FindLoadedFolder("libclang-cpp.so.15") == llvm;
    if (type == BackendType::ROCm && has_clang && !has_comgr &&
        FindLoadedFolder("libamdhip64.so.5") == llvm) {
        return "this HIP runtime cannot start in a process that has loaded the system's Clang, as "
               "PoCL and Mesa do";
    }
    if (type == BackendType::OPENCL && has_comgr && !has_clang) {
        return "PoCL and Mesa cannot start in a process that has started this HIP runtime";
    }
    return nullptr;
}

}  // namespace drv_gpu_lib::detail
