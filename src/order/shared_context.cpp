#include "src/order/shared_context.hpp"

#include <map>
#include <mutex>
#include <utility>

#include "DrvGPU/detail/system/process.hpp"

namespace drv_gpu_lib::detail {
namespace {

struct Contexts {
    std::mutex mutex;
    std::map<const void*, std::weak_ptr<SharedContext>> by_native;
};

/// Never destroyed: static objects may open streams at exit.
Contexts& GetContexts() {
    static auto* const contexts = new Contexts;
    return *contexts;
}

}  // namespace

std::shared_ptr<SharedContext> SharedContext::Of(const void* native_context) {
    const std::lock_guard lock(GetContexts().mutex);
    auto& all = GetContexts().by_native;
    for (auto entry = all.begin(); entry != all.end();) {
        entry = entry->second.expired() ? all.erase(entry) : std::next(entry);
    }
    std::weak_ptr<SharedContext>& known = all[native_context];
    std::shared_ptr<SharedContext> context = known.lock();
    if (!context) known = context = MakeForkSafe<SharedContext>();
    return context;
}

std::vector<Fence> SharedContext::ListExposedStreams() {
    if (capture_scope_ == nullptr) return streams_.GetAll();
    std::vector<std::weak_ptr<SharedContext>> all;
    {
        const std::lock_guard lock(GetContexts().mutex);
        for (const auto& [native, context] : GetContexts().by_native) all.push_back(context);
    }
    std::vector<Fence> streams;
    for (const std::weak_ptr<SharedContext>& known : all) {
        const std::shared_ptr<SharedContext> context = known.lock();
        if (!context || context->capture_scope_ != capture_scope_) continue;
        const std::vector<Fence> more = context->streams_.GetAll();
        streams.insert(streams.end(), more.begin(), more.end());
    }
    return streams;
}

void SharedContext::ReleaseFinished() noexcept {
    if (IsProcessHalted() || this_thread.stream_holds != 0) return;
    const bool graph_ended = graph_has_ended && graph_has_ended.exchange(false);
    deferred_.ReleaseFinished();
    if (!graph_ended && DeferredReleases::CountInProcess() <= deferred_.GetCount()) return;

    std::unique_lock lock(GetContexts().mutex);
    auto& all = GetContexts().by_native;
    for (auto next = all.begin(); next != all.end();) {
        const void* const native = next->first;
        std::shared_ptr<SharedContext> other = next->second.lock();
        lock.unlock();
        if (other && other.get() != this) other->deferred_.ReleaseFinished();
        other.reset();
        lock.lock();
        next = all.upper_bound(native);
    }
}

TimelinePtr SharedContext::AddStream(std::shared_ptr<IQueue> queue, Timeline::Kind kind,
                                     const void* native_context, StreamKey name, bool lasting) {
    struct Listed : Timeline {
        using Timeline::Timeline;
        std::shared_ptr<SharedContext> context;
    };
    const auto timeline = MakeForkSafe<Listed>(std::move(queue), kind, native_context, name);
    if (lasting) timeline->context = shared_from_this();
    streams_.Add(timeline);
    return timeline;
}

}  // namespace drv_gpu_lib::detail
