#pragma once

#include <utility>

namespace drv_gpu_lib::detail {

/// Marks this thread as running a callback of the application's, which may call the library again.
/// The library then does not call the same callback from inside itself.
class InCallback {
public:
    explicit InCallback(const void* callback) noexcept
        : callback_(callback), outer_(std::exchange(GetInnermost(), this)) {}
    InCallback(const InCallback&) = delete;
    InCallback& operator=(const InCallback&) = delete;
    ~InCallback() { GetInnermost() = outer_; }

    [[nodiscard]] static bool IsIn(const void* callback) noexcept {
        const InCallback* call = GetInnermost();
        while (call != nullptr && call->callback_ != callback) call = call->outer_;
        return call != nullptr;
    }

private:
    [[nodiscard]] static const InCallback*& GetInnermost() noexcept {
        thread_local const InCallback* innermost = nullptr;
        return innermost;
    }

    const void* callback_;
    const InCallback* outer_;
};

}  // namespace drv_gpu_lib::detail
