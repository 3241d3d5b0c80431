#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "DrvGPU/core/i_backend.hpp"

namespace drv_gpu_lib {

/// What IBackend keeps for every backend, whoever implements it.
struct IBackend::State {
    std::mutex mutex;

    std::shared_ptr<detail::Timeline> default_timeline;
    std::atomic<bool> has_default_timeline{false};
    std::vector<std::weak_ptr<detail::Timeline>> timelines;
    std::unordered_map<std::uint64_t, std::shared_ptr<detail::Timeline>> bare_timelines;

    std::unordered_map<void*, Allocation> raw_allocations;

    std::shared_ptr<void> transfer_state;
    std::atomic<bool> has_transfer_state{false};
};

}  // namespace drv_gpu_lib
