#include "src/core/shared_pages.hpp"

#include <map>
#include <mutex>
#include <utility>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/detail/system/process.hpp"
#include "src/system/keep_together.hpp"
#include "src/system/shared_memory.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// Never destroyed: static objects may hold buffers. HIP opens the same pages at the same address,
/// so a pointer may be here more than once.
struct SharedPagesTable {
    static SharedPagesTable& Get() {
        static auto* const table = new SharedPagesTable;
        return *table;
    }
    std::mutex mutex;
    std::multimap<const void*, SharedPages> by_pointer;
};

class SharedPagesListing {
public:
    explicit SharedPagesListing(const SharedAllocation& shared) : owner_(shared.allocation.owner) {
        const std::lock_guard lock(table_.mutex);
        entry_ = table_.by_pointer.emplace(shared.allocation.block.pointer, shared.pages);
    }
    SharedPagesListing(const SharedPagesListing&) = delete;
    SharedPagesListing& operator=(const SharedPagesListing&) = delete;
    ~SharedPagesListing() {
        if (IsProcessHalted()) return;
        const std::lock_guard lock(table_.mutex);
        table_.by_pointer.erase(entry_);
    }

private:
    SharedPagesTable& table_ = SharedPagesTable::Get();
    std::shared_ptr<void> owner_;
    std::multimap<const void*, SharedPages>::iterator entry_;
};

SharedAllocation MapSharedHostPages(Descriptor file, std::size_t bytes) {
    const SharedPages pages{SharedKind::Host, bytes, file.Get()};
    std::shared_ptr<void> memory = MapMemoryFile(file.Get(), bytes);
    const Block block{memory.get()};
    return {{block, bytes, KeepTogether(std::move(file), std::move(memory))}, pages};
}

}  // namespace

std::size_t MeasureShareable(IBackend& backend, std::size_t bytes) {
    auto* const sharing = backend.Find<ISharedMemory>();
    const std::size_t page = sharing == nullptr ? 0 : sharing->GetSharedPageSize();
    if (page == 0) {
        throw Unsupported(backend.Describe() + " cannot share its memory: use Copy instead");
    }
    return AlignUp(bytes, page);
}

Allocation ListSharedPages(const SharedAllocation& shared) {
    return {shared.allocation.block, shared.allocation.size,
            std::make_shared<SharedPagesListing>(shared)};
}

std::optional<SharedPages> FindSharedPages(const void* pointer) {
    SharedPagesTable& table = SharedPagesTable::Get();
    const std::lock_guard lock(table.mutex);
    const auto found = table.by_pointer.find(pointer);
    return found == table.by_pointer.end() ? std::nullopt : std::optional(found->second);
}

SharedAllocation AllocateSharedHostPages(std::size_t bytes) {
    return MapSharedHostPages(CreateMemoryFile(bytes), bytes);
}

SharedAllocation OpenSharedHostPages(const SharedPages& pages) {
    return MapSharedHostPages(Descriptor::Duplicate(pages.descriptor), pages.size);
}

}  // namespace drv_gpu_lib::detail
