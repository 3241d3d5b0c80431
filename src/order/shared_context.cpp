#include "src/order/shared_context.hpp"

#include <map>
#include <mutex>
#include <utility>

#include "DrvGPU/detail/system/process.hpp"

namespace drv_gpu_lib::detail {

std::shared_ptr<SharedContext> SharedContext::Of(const void* native_context) {
    struct Contexts {
        std::mutex mutex;
        std::map<const void*, std::weak_ptr<SharedContext>> by_native;
    };
    static auto* const contexts = new Contexts;  // Static objects may open streams at exit.
    const std::lock_guard lock(contexts->mutex);
    auto& all = contexts->by_native;
    for (auto entry = all.begin(); entry != all.end();) {
        entry = entry->second.expired() ? all.erase(entry) : std::next(entry);
    }
    std::weak_ptr<SharedContext>& known = all[native_context];
    std::shared_ptr<SharedContext> context = known.lock();
    if (!context) known = context = MakeForkSafe<SharedContext>();
    return context;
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
