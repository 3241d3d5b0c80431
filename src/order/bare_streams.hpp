#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <unordered_map>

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
    static constexpr std::size_t kChecksForEach = 3;
    /// Some may be null.
    using Unused = std::array<TimelinePtr, kChecksForEach>;

    /// Null until the caller fills it in.
    [[nodiscard]] TimelinePtr& Find(void* native, const StreamIdentity& identity);
    /// The Anonymous timeline of a stream, or null.
    [[nodiscard]] TimelinePtr FindAnonymous(void* native, const StreamIdentity& identity) const;
    /// Bare handles never say when they die. So for each new one this looks at a few of the others
    /// in turn, and removes those that nothing refers to.
    [[nodiscard]] Unused TakeUnused();

    [[nodiscard]] std::size_t GetCount() const noexcept { return to_check_.size(); }

private:
    using Entries = std::unordered_map<std::uint64_t, TimelinePtr>;
    struct Place {
        Entries* entries;
        std::uint64_t key;
    };

    static constexpr std::size_t kAlwaysKept = 64;

    Entries reliable_;   // by StreamIdentity::key
    Entries anonymous_;  // by GetName
    std::list<Place> to_check_;
    std::size_t checks_due_ = 0;
};

}  // namespace drv_gpu_lib::detail
