#pragma once

#include <ATen/ThreadLocalPythonObjects.h>

#include <atomic>
#include <memory>
#include <string>

#include "python/torch/interface.hpp"

namespace drv_gpu_lib::pytorch {

/// The scope that a thread allocates in. It lies in the state that PyTorch hands to the threads
/// that work for this one, such as those of backward().
class ThreadScope final : public c10::SafePyObject {
public:
    explicit ThreadScope(Scope scope) : SafePyObject(nullptr, nullptr), scope_(scope) {}

    [[nodiscard]] static Scope Get() {
        if (!ever_set.load(std::memory_order_relaxed) || !Objects::contains(kKey)) return 0;
        return static_cast<const ThreadScope&>(*Objects::get(kKey)).scope_;
    }

    static Scope Exchange(Scope scope) {
        const Scope before = Get();
        if (scope != before) {
            ever_set = true;
            Objects::set(kKey, std::make_shared<ThreadScope>(scope));
        }
        return before;
    }

private:
    using Objects = at::impl::ThreadLocalPythonObjects;
    static constexpr const char* kKey = "drvgpu.scope";
    static inline std::atomic<bool> ever_set{false};

    Scope scope_;
};

}  // namespace drv_gpu_lib::pytorch
