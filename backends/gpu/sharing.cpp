#include "backends/gpu/sharing.hpp"

#include <map>
#include <mutex>
#include <string>

#include "backends/release.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// What this process has made or opened, by its IPC handle. A driver opens a handle only in other
/// processes, and there perhaps only once.
template <typename Object>
class OpenHandles {
public:
    /// Never destroyed: static objects may hold buffers.
    [[nodiscard]] static OpenHandles& Get() {
        static auto* const handles = new OpenHandles;
        return *handles;
    }

    template <typename Open>
    [[nodiscard]] std::shared_ptr<Object> FindOrAdd(const GpuDriver& driver,
                                                    const IpcHandle& handle, Open open) {
        const std::lock_guard lock(mutex_);
        if (objects_.size() > 2 * kept_) {
            for (auto entry = objects_.begin(); entry != objects_.end();) {
                entry = entry->second.expired() ? objects_.erase(entry) : std::next(entry);
            }
            kept_ = objects_.size();
        }
        std::weak_ptr<Object>& known = objects_[{driver.GetContext(), handle}];
        std::shared_ptr<Object> object = known.lock();
        if (!object) known = object = open();
        return object;
    }

private:
    std::mutex mutex_;
    std::map<std::pair<const void*, IpcHandle>, std::weak_ptr<Object>> objects_;
    std::size_t kept_ = 0;
};

/// The memory of an IPC handle, which `open` gives unless this process has it.
template <typename Open>
SharedAllocation FindOrOpenPages(const GpuDriver& driver, const SharedPages& pages, Open open) {
    if (pages.kind != SharedKind::Hip) return open();
    const auto known = OpenHandles<SharedAllocation>::Get().FindOrAdd(
        driver, pages.handle, [&] { return std::make_shared<SharedAllocation>(open()); });
    return {{known->allocation.block, known->allocation.size, known}, known->pages};
}

class GpuSharedEvent final : public ISharedEvent {
public:
    /// With no handle it makes a new event.
    GpuSharedEvent(GpuContext& context, const IpcHandle* handle)
        : driver_(&context.GetDriver()),
          event_(context.Own(
              handle != nullptr ? driver_->OpenIpcEvent(*handle) : driver_->CreateIpcEvent(),
              [](GpuDriver& driver, void* dying) { driver.DestroyEvent(dying); })),
          handle_(handle != nullptr ? *handle : driver_->GetIpcHandle(event_.get())) {}

    [[nodiscard]] IpcHandle GetHandle() const noexcept override { return handle_; }
    void Record(IQueue& queue) override { driver_->RecordEvent(event_.get(), queue.GetNative()); }
    void Precede(IQueue& queue) override {
        if (!driver_->AwaitEvent(queue.GetNative(), event_.get())) Wait();
    }
    bool Query() override { return driver_->QueryEvent(event_.get()); }
    void Wait() override { driver_->WaitEvent(event_.get()); }

private:
    GpuDriver* driver_;  // The event keeps it.
    std::shared_ptr<void> event_;
    IpcHandle handle_;
};

}  // namespace

SharedAllocation GpuSharing::AllocateShareable(std::size_t bytes) {
    SharedAllocation fresh = driver_->AllocateShareable(bytes);
    // On a stream of its own the fill waits for no other work, and joins no capture.
    const std::shared_ptr<void> stream =
        Own(driver_->CreateStream(0), [&](void* dying) { driver_->DestroyStream(dying); });
    driver_->Fill(fresh.allocation.block.pointer, bytes / 4, 0, 4, stream.get());
    try {
        driver_->FinishStream(stream.get());
    } catch (...) {
        ReleaseQuietly([&] { driver_->FinishStream(stream.get()); });  // before the pages go
        throw;
    }
    return FindOrOpenPages(*driver_, fresh.pages, [&] { return fresh; });
}

SharedAllocation GpuSharing::OpenShared(const SharedPages& pages) {
    SharedAllocation opened =
        FindOrOpenPages(*driver_, pages, [&] { return driver_->OpenShared(pages); });
    if (opened.pages.size == pages.size) return opened;
    throw InvalidArgument("the shared pages have " + std::to_string(opened.pages.size) +
                          " bytes, not " + std::to_string(pages.size));
}

std::shared_ptr<ISharedEvent> GpuSharing::CreateSharedEvent() {
    auto event = std::make_shared<GpuSharedEvent>(*context_, nullptr);
    return OpenHandles<ISharedEvent>::Get().FindOrAdd(*driver_, event->GetHandle(),
                                                      [&] { return event; });
}

std::shared_ptr<ISharedEvent> GpuSharing::OpenSharedEvent(const IpcHandle& handle) {
    return OpenHandles<ISharedEvent>::Get().FindOrAdd(
        *driver_, handle, [&] { return std::make_shared<GpuSharedEvent>(*context_, &handle); });
}

}  // namespace drv_gpu_lib::detail
