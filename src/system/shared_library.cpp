#include "src/system/shared_library.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <climits>

#include "DrvGPU/core/errors.hpp"

namespace drv_gpu_lib::detail {

SharedLibrary::SharedLibrary(const std::vector<std::string>& names) {
    const auto open = [&](const std::string& name, int mode) {
        name_ = name;
        handle_ = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | mode);
        return handle_ != nullptr;
    };
    for (const std::string& name : names) {
        if (open(name, RTLD_NOLOAD)) return;
    }
    std::string tried;
    std::string reason;
    for (const std::string& name : names) {
        const bool is_path = name.find('/') != std::string::npos;
        if (is_path && access(name.c_str(), F_OK) != 0) continue;
        if (open(name, 0)) return;
        const char* const error = dlerror();  // NOLINT(concurrency-mt-unsafe): per thread
        if (is_path) ReportError("warning", "passing over " + name + " (" + error + ")");
        if (reason.empty()) reason = error;
        tried += (tried.empty() ? "" : ", ") + name;
    }
    throw Unsupported("cannot load " + tried + " (" + reason + ")");
}

bool SharedLibrary::IsInstalled(const std::vector<std::string>& names) noexcept {
    return Succeeds([&] { const SharedLibrary library(names); });
}

void* SharedLibrary::Find(const char* symbol) const noexcept {
    return dlsym(handle_, symbol);
}

void SharedLibrary::ThrowMissing(const char* symbol) const {
    throw Unsupported(name_ + " is too old: it has no " + symbol);
}

std::string FindLoadedFolder(const char* name) {
    void* const handle = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    std::array<char, PATH_MAX> folder{};
    if (handle != nullptr) dlinfo(handle, RTLD_DI_ORIGIN, folder.data());
    return folder.data();
}

}  // namespace drv_gpu_lib::detail
