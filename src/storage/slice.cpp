#include "src/storage/slice.hpp"

#include <memory>
#include <string>
#include <utility>

#include "DrvGPU/core/errors.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// It tells the whole of each stream and graph that it is used on, so it has nothing to give back.
class SliceStorage final : public Storage {
public:
    SliceStorage(const Storage& whole, Allocation view, TimelinePtr stream, bool unnamed) noexcept
        : Storage(view.block, view.size, whole.GetType(), whole.GetFlags(), unnamed),
          device_(whole.GetDevice()),
          stream_(std::move(stream)),
          handle_(std::move(view.owner)) {}

    [[nodiscard]] DeviceContext& GetDevice() const noexcept override { return device_; }
    [[nodiscard]] bool IsDriverAllocation() const override { return false; }

private:
    ~SliceStorage() override = default;

    void Destroy() noexcept override {
        if (IsForkedChild()) return;
        LeaveWhole();
        handle_.reset();
        stream_.reset();
        DropParts();
        delete this;
    }
    [[nodiscard]] const TimelinePtr& GetFirstStream() const noexcept override { return stream_; }
    LateRelease MakeLateRelease() override { return nullptr; }

    DeviceContext& device_;
    TimelinePtr stream_;
    std::shared_ptr<void> handle_;
};

Allocation CutBlock(const Storage& whole, std::size_t offset, std::size_t bytes) {
    const Block& block = whole.GetBlock();
    Allocation view{{}, bytes, nullptr};
    if (block.handle != nullptr) {
        constexpr std::size_t kViewAlignment = 4096;
        if (offset % kViewAlignment != 0) {
            throw InvalidArgument("a slice on " + whole.GetBackend().Describe() +
                                  " must start at a multiple of 4096, not at " +
                                  std::to_string(offset));
        }
        auto* const handles = whole.GetBackend().Find<IHandleImport>();
        const Region root = handles->GetRoot({Space::Device, block.handle, offset});
        view = handles->CreateView(root.base, root.offset, bytes);
    }
    if (!whole.IsOpaque()) view.block.pointer = static_cast<std::byte*>(block.pointer) + offset;
    view.block.mapping = block.mapping;
    return view;
}

}  // namespace

StoragePtr MakeSliceStorage(Storage& whole, std::size_t offset, std::size_t bytes,
                            StreamRef named) {
    RequireRunningProcess();
    const TimelinePtr stream = named.Resolve(whole.GetBackend());
    RefuseInCapture(*stream, Uncapturable::OwnStream);
    StoragePtr slice = StoragePtr::Adopt(new SliceStorage(
        whole, CutBlock(whole, offset, bytes), stream, whole.GetDevice().NamesNoStream(named)));
    slice->BecomePartOf(whole, offset);
    return slice;
}

}  // namespace drv_gpu_lib::detail
