#pragma once

#include <string>
#include <vector>

namespace drv_gpu_lib::detail {

/// A library opened at run time. It is never closed: drivers do not survive being unloaded.
class SharedLibrary {
public:
    /// Opens the first of `names` that the process has loaded, or else the first that loads.
    /// A path to a file that is there and does not load gets a warning. Throws Unsupported with the
    /// loader's reason.
    explicit SharedLibrary(const std::vector<std::string>& names);

    [[nodiscard]] static bool IsInstalled(const std::vector<std::string>& names) noexcept;

    /// Leaves `function` null if the library lacks `symbol`.
    template <typename Function>
    void BindOptional(Function*& function, const char* symbol) const noexcept {
        function = reinterpret_cast<Function*>(Find(symbol));
    }

    /// Throws Unsupported if the library lacks `symbol`.
    template <typename Function>
    void Bind(Function*& function, const char* symbol) const {
        BindOptional(function, symbol);
        if (function == nullptr) ThrowMissing(symbol);
    }

private:
    [[nodiscard]] void* Find(const char* symbol) const noexcept;
    [[noreturn]] void ThrowMissing(const char* symbol) const;

    void* handle_ = nullptr;
    std::string name_;
};

/// The folder of a library that the process has loaded; empty if it has not.
[[nodiscard]] std::string FindLoadedFolder(const char* name);

}  // namespace drv_gpu_lib::detail

/// The symbol that a vendor's header maps `name` to: "cuMemAlloc_v2" for cuMemAlloc.
#define DRVGPU_SYMBOL_OF(name) DRVGPU_QUOTE(name)
#define DRVGPU_QUOTE(name) #name
