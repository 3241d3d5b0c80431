#pragma once

#include <dlfcn.h>

#include <array>
#include <climits>
#include <string>
#include <vector>

#include "DrvGPU/core/errors.hpp"

namespace drv_gpu_lib::tools {

/// A vendor's library, opened at run time so that the program starts on a machine without it.
/// It is never closed, because drivers do not survive being unloaded.
class RuntimeLibrary {
public:
    /// Opens the first of `names` that the process has loaded, which is the version that DrvGPU
    /// uses, or else the first that loads. Throws Unsupported with the loader's reasons.
    explicit RuntimeLibrary(const std::vector<std::string>& names) {
        std::string reasons;
        for (const int mode : {RTLD_NOLOAD, 0}) {
            for (const std::string& name : names) {
                name_ = name;
                handle_ = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | mode);
                if (handle_ != nullptr) return;
                const char* const reason = dlerror();  // NOLINT(concurrency-mt-unsafe): per thread
                if (mode == 0 && reason != nullptr) reasons += std::string("\n  ") + reason;
            }
        }
        throw Unsupported("cannot load " + names.at(0) + ":" + reasons);
    }

    /// Throws Unsupported if the library lacks `symbol`.
    template <typename Function>
    [[nodiscard]] Function* Find(const std::string& symbol) const {
        void* const address = dlsym(handle_, symbol.c_str());
        if (address == nullptr) throw Unsupported(name_ + " is too old: it has no " + symbol);
        return reinterpret_cast<Function*>(address);
    }

    [[nodiscard]] std::string GetFolder() const {
        std::array<char, PATH_MAX> folder{};
        dlinfo(handle_, RTLD_DI_ORIGIN, folder.data());
        return folder.data();
    }

private:
    void* handle_ = nullptr;
    std::string name_;
};

}  // namespace drv_gpu_lib::tools
