#pragma once

#include <memory>
#include <utility>

namespace drv_gpu_lib::detail {

/// One owner for two things. `user` is released before the `base` that it depends on.
template <typename Base, typename User>
[[nodiscard]] std::shared_ptr<void> KeepTogether(Base base, User user) {
    struct Both {
        Base base;
        User user;
    };
    Both both{std::move(base), std::move(user)};
    return std::make_shared<Both>(std::move(both));
}

}  // namespace drv_gpu_lib::detail
