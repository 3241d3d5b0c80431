#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "src/order/capturable_streams.hpp"
#include "src/order/deferred.hpp"
#include "src/order/loans.hpp"
#include "src/order/stream_list.hpp"

namespace drv_gpu_lib::detail {

/// The part of a DeviceContext that all backends of one native context have in common. What it
/// defers can outlive them all, and is then released by the next.
class SharedContext : public std::enable_shared_from_this<SharedContext> {
public:
    /// The one for a native context, for as long as anyone holds it.
    [[nodiscard]] static std::shared_ptr<SharedContext> Of(const void* native_context);

    [[nodiscard]] StreamList& GetStreams() noexcept { return streams_; }
    [[nodiscard]] DeferredReleases& GetDeferred() noexcept { return deferred_; }
    [[nodiscard]] CapturableStreams& GetCapturable() noexcept { return capturable_; }
    [[nodiscard]] Loans& GetLoans() noexcept { return loans_; }

    /// See BackendTraits::capture_scope.
    void SetCaptureScope(const void* scope) noexcept { capture_scope_ = scope; }
    /// The streams whose captures a wait for this whole context would break.
    [[nodiscard]] std::vector<Fence> ListExposedStreams();

    /// Lets go of what is ready here and in every other context, since a program may make no call
    /// on those: one may be only the context of a foreign cl_mem.
    void ReleaseFinished() noexcept;

    /// A listed timeline. With `lasting` it keeps this context, since a later backend's Synchronize
    /// may be all that can reach its tickets. Such a timeline is not for KeepUntilDone.
    [[nodiscard]] TimelinePtr AddStream(std::shared_ptr<IQueue> queue, Timeline::Kind kind,
                                        const void* native_context, StreamKey name, bool lasting);

private:
    std::atomic<const void*> capture_scope_{nullptr};
    StreamList streams_;
    CapturableStreams capturable_;
    Loans loans_;
    DeferredReleases deferred_{*this};
};

}  // namespace drv_gpu_lib::detail
