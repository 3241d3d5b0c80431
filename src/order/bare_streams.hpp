#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/detail/order/handle_slots.hpp"
#include "DrvGPU/detail/order/timeline.hpp"

namespace drv_gpu_lib::detail {

/// The timelines of a backend's bare handles. Not thread-safe.
///
/// A driver may not say which stream a handle is while that captures a graph. The stream then has
/// an Anonymous timeline for its captures, beside its Identified one.
class BareStreams {
public:
    /// Null until the caller fills it in.
    [[nodiscard]] TimelinePtr& Find(void* native, const StreamIdentity& identity);
    /// The Anonymous timeline of a stream, or null.
    [[nodiscard]] TimelinePtr FindAnonymous(void* native, const StreamIdentity& identity) const;
    /// Bare handles never say when they die. So whenever their number has doubled, this removes
    /// those that nothing refers to.
    [[nodiscard]] std::vector<TimelinePtr> TakeUnused();

    [[nodiscard]] std::size_t GetCount() const noexcept {
        return reliable_.size() + anonymous_.size();
    }

private:
    using Entries = std::unordered_map<std::uint64_t, TimelinePtr>;

    static constexpr std::size_t kAlwaysKept = 64;

    Entries reliable_;   // by StreamIdentity::key
    Entries anonymous_;  // by GetName
    std::size_t next_sweep_ = kAlwaysKept;
};

}  // namespace drv_gpu_lib::detail
