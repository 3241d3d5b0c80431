// Raw blocks for PyOpenCL's allocator, and the pages of PyTorch's shared tensors.

#include <algorithm>

#include "python/common/library_blocks.hpp"
#include "python/module/module.hpp"

namespace drv_gpu_lib::python {
namespace {

/// Streams that may each use any block of a library. The GIL guards it.
struct StreamGroup {
    std::shared_ptr<std::vector<detail::TimelinePtr>> streams =
        std::make_shared<std::vector<detail::TimelinePtr>>();

    /// Also forgets those that are closed and done. Returns how many there are now.
    std::size_t Add(const Stream& stream) const {
        const auto is_over = [](const detail::TimelinePtr& known) {
            return known->IsClosed() && known->Poll(known->Now());
        };
        streams->erase(std::remove_if(streams->begin(), streams->end(), is_over), streams->end());
        streams->push_back(StreamRef(stream).Resolve(stream.GetBackend()));
        return streams->size();
    }
};

/// Its end frees it after the work so far on the streams of its group.
struct GroupBlock {
    GroupBlock(const Manager& manager, std::size_t bytes, const Stream& stream,
               const StreamGroup& users)
        : memory(manager.memory), group(users.streams) {
        const GilRelease release;
        pointer = memory->Allocate(bytes, stream);
    }
    GroupBlock(const GroupBlock&) = delete;
    GroupBlock& operator=(const GroupBlock&) = delete;
    ~GroupBlock() {
        if (detail::IsProcessHalted()) return;
        detail::Attempt("freeing a block", [&] {
            detail::FenceSet fences;
            for (const detail::TimelinePtr& member : *group) AddOpenFence(fences, member);
            detail::GetState(*memory).FreeBehind(pointer, fences);
        });
    }

    std::shared_ptr<MemoryManager> memory;
    std::shared_ptr<std::vector<detail::TimelinePtr>> group;
    void* pointer = nullptr;
};

using PageList = std::vector<std::pair<std::size_t, int>>;  // each size, with its descriptor

IPageExport& GetPageExport(const Manager& manager) {
    detail::RequireRunningProcess();
    auto* const ability = manager.memory->GetBackend().Find<IPageExport>();
    if (ability != nullptr) return *ability;
    throw Unsupported(manager.memory->GetBackend().Describe() + " cannot share pages of its pool");
}

std::pair<std::size_t, PageList> ExportPages(const Manager& manager, std::uintptr_t address,
                                             std::size_t bytes) {
    const PageRun run = GetPageExport(manager).ExportPages(ToPointer(address), bytes);
    PageList pages;
    for (const SharedPages& part : run.pages) pages.emplace_back(part.size, part.descriptor);
    return {run.offset, pages};
}

struct ImportedPages {
    std::shared_ptr<Allocation> pages;
};

ImportedPages ImportPages(const Manager& manager, const PageList& listed) {
    std::vector<SharedPages> pages;
    for (const auto& [size, descriptor] : listed)
        pages.push_back({SharedKind::Cuda, size, descriptor});
    return {detail::MakeForkSafe<Allocation>(GetPageExport(manager).ImportPages(pages))};
}

}  // namespace

void BindLibraries(nb::module_& module) {
    nb::class_<StreamGroup>(module, "StreamGroup").def(nb::init<>()).def("add", &StreamGroup::Add);
    nb::class_<GroupBlock>(module, "GroupBlock")
        .def(nb::init<const Manager&, std::size_t, const Stream&, const StreamGroup&>())
        .def_prop_ro("ptr", [](const GroupBlock& self) { return ToNumber(self.pointer); });

    nb::class_<ImportedPages>(module, "ImportedPages")
        .def_prop_ro("ptr",
                     [](const ImportedPages& self) { return ToNumber(self.pages->block.pointer); });
    module.def("export_pages", &ExportPages, WithoutGil());
    module.def("import_pages", &ImportPages, WithoutGil());
}

}  // namespace drv_gpu_lib::python
