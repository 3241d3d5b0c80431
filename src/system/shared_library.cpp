#include "src/system/shared_library.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <climits>

#include "DrvGPU/core/errors.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// A path where nothing is would only lengthen the message.
bool IsAbsentFile(const std::string& name) noexcept {
    return name.find('/') != std::string::npos && access(name.c_str(), F_OK) != 0;
}

}  // namespace

SharedLibrary::SharedLibrary(const std::vector<std::string>& names) {
    std::string reason;
    for (const int mode : {RTLD_NOLOAD, 0}) {
        for (const std::string& name : names) {
            handle_ = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | mode);
            name_ = name;
            if (handle_ != nullptr) return;
            const char* const error = dlerror();  // NOLINT(concurrency-mt-unsafe): per thread
            if (mode == 0 && reason.empty() && error != nullptr && !IsAbsentFile(name))
                reason = error;
        }
    }
    std::string tried;
    for (const std::string& name : names) {
        if (!IsAbsentFile(name)) tried += (tried.empty() ? "" : ", ") + name;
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
