#pragma once

#include <atomic>
#include <string>

namespace drv_gpu_lib {

/// Names the allocations that this thread makes during a scope, from any MemoryManager. The name
/// shows in statistics, traces, leak reports and error messages. In nested scopes the innermost
/// name counts. While a tag is open, or a tagged block is live, allocation takes a slower path.
class ScopedTag {
public:
    explicit ScopedTag(std::string name);
    ScopedTag(const ScopedTag&) = delete;
    ScopedTag& operator=(const ScopedTag&) = delete;
    ~ScopedTag();

    /// The innermost tag of this thread, or null.
    [[nodiscard]] static const std::string* GetCurrent() noexcept;

private:
    std::string name_;
    const std::string* outer_;
};

namespace detail {

/// How many ScopedTag objects exist, on all threads.
extern std::atomic<unsigned> open_tags;

}  // namespace detail
}  // namespace drv_gpu_lib
