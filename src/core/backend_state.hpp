#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "DrvGPU/core/i_backend.hpp"
#include "src/core/stream_list.hpp"

namespace drv_gpu_lib {
namespace detail {

struct BareStream {
    std::shared_ptr<Timeline> timeline;
    void* native;
    bool reliable;
};

/// By StreamIdentity::key.
using BareStreams = std::unordered_map<std::uint64_t, BareStream>;

}  // namespace detail

/// What IBackend keeps for every backend, whoever implements it.
struct IBackend::State {
    std::mutex mutex;

    std::shared_ptr<detail::Timeline> default_timeline;
    std::atomic<bool> has_default_timeline{false};
    std::shared_ptr<detail::StreamList> streams;  // set with the default timeline
    detail::BareStreams bare_streams;

    std::unordered_map<void*, Allocation> raw_allocations;

    std::shared_ptr<void> transfer_state;
    std::atomic<bool> has_transfer_state{false};
};

}  // namespace drv_gpu_lib
