#pragma once

#include <cstddef>
#include <functional>
#include <mutex>
#include <vector>

namespace drv_gpu_lib::detail {

/// The pages of a range that are mapped for reading and not for writing. Finding them reads /proc.
/// While an object has only private ones, other threads wait to make one: they would find the pages
/// writable during WhileWritable, and read-only again by the time they pinned them.
class ReadOnlyPages {
public:
    ReadOnlyPages(const void* address, std::size_t bytes);

    [[nodiscard]] bool IsEmpty() const noexcept { return parts_.empty(); }
    [[nodiscard]] bool CoversAll() const noexcept { return missing_ == 0; }
    /// Whether some are of a MAP_SHARED mapping, which a write would change for others too.
    [[nodiscard]] bool HasShared() const noexcept { return has_shared_; }

    /// Runs `work` while the pages, none of which is shared, may be written.
    void WhileWritable(const std::function<void()>& work) const;

private:
    struct Part {
        void* begin;
        std::size_t bytes;
        int protection;
    };

    std::unique_lock<std::mutex> turn_;
    std::vector<Part> parts_;
    std::size_t missing_ = 0;
    bool has_shared_ = false;
};

}  // namespace drv_gpu_lib::detail
