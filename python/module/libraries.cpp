// Raw blocks for the allocators of CuPy and PyOpenCL, and the pages of PyTorch's shared tensors.

#include <algorithm>
#include <map>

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

/// Its end frees it after the work so far on its stream and on those of its group, if it has any.
struct RawBlock {
    RawBlock(std::shared_ptr<MemoryManager> manager, std::size_t bytes) noexcept
        : memory(std::move(manager)), size(bytes) {}
    RawBlock(RawBlock&& other) noexcept
        : memory(std::move(other.memory)),
          size(other.size),
          pointer(std::exchange(other.pointer, nullptr)),
          stream(std::move(other.stream)),
          group(std::move(other.group)) {}
    RawBlock& operator=(RawBlock&&) = delete;
    ~RawBlock() {
        if (pointer == nullptr || detail::IsProcessHalted()) return;
        if (stream && !stream->IsTransient()) {
            memory->Free(pointer);
            return;
        }
        detail::Attempt("freeing a block", [&] {
            detail::FenceSet fences;
            if (stream) AddOpenFence(fences, stream);
            if (group) {
                for (const detail::TimelinePtr& member : *group) AddOpenFence(fences, member);
            }
            detail::GetState(*memory).FreeBehind(pointer, fences);
        });
    }

    std::shared_ptr<MemoryManager> memory;
    std::size_t size;
    void* pointer = nullptr;
    detail::TimelinePtr stream;
    std::shared_ptr<std::vector<detail::TimelinePtr>> group;
};

/// For a library that keeps the block until its copies are done.
RawBlock AllocatePinned(const Manager& manager, std::size_t bytes) {
    RawBlock block(manager.memory, bytes);
    block.pointer = manager.memory->Allocate(bytes, {MemoryType::Shared});
    return block;
}

RawBlock AllocateForGroup(const Manager& manager, std::size_t bytes, const Stream& stream,
                          const StreamGroup& group) {
    RawBlock block(manager.memory, bytes);
    block.group = group.streams;
    const GilRelease release;
    block.pointer = manager.memory->Allocate(bytes, stream);
    return block;
}

/// What cupy.cuda.set_allocator takes. In Python it would be slower than CuPy's own pool.
struct CuPyAllocator {
    nb::object open;
    nb::object get_device;
    nb::object get_stream;
    nb::object make_memory;
    nb::object make_pointer;
    /// Raises CuPy's error.
    nb::object refuse;
    /// They are the shared ones, which are never destroyed.
    std::shared_ptr<std::map<int, MemoryManager*>> managers =
        std::make_shared<std::map<int, MemoryManager*>>();
    nb::object ptr = nb::steal(PyUnicode_InternFromString("ptr"));

    nb::object operator()(std::size_t bytes) const {
        const nb::object device = get_device();
        MemoryManager*& memory = (*managers)[nb::cast<int>(device)];
        if (memory == nullptr) memory = nb::cast<Manager>(open(device)).memory.get();
        const nb::object current = get_stream(device);
        const StreamRef stream = StreamRef::FromNativeOrLegacy(
            ToPointer(nb::cast<std::uintptr_t>(nb::getattr(current, ptr))));

        RawBlock block({std::shared_ptr<void>(), memory}, bytes == 0 ? 0 : RoundToUnit(bytes));
        block.stream = stream.Resolve(memory->GetBackend());
        block.pointer = detail::GetState(*memory).TryAllocate(block.size, stream);
        if (ToNumber(block.pointer) % kBlockUnit != 0)
            memory->Free(std::exchange(block.pointer, nullptr));
        // As CuPy's pool does, collect garbage before giving up.
        for (bool collected = false; block.size != 0 && block.pointer == nullptr;
             collected = true) {
            try {
                const GilRelease release;
                block.pointer = AllocateUnits(*memory, block.size, {MemoryType::Device, stream});
            } catch (const OutOfMemory& error) {
                if (collected) return refuse(bytes, device, error.what());
                PyGC_Collect();
            }
        }
        const std::uintptr_t address = ToNumber(block.pointer);
        const std::size_t size = block.size;
        return make_pointer(make_memory(address, size, ToCapsule(std::move(block)), device), 0);
    }

    /// It is quicker to make than an instance of a class.
    static nb::object ToCapsule(RawBlock&& block) {
        auto owned = std::make_unique<RawBlock>(std::move(block));
        PyObject* const capsule = PyCapsule_New(owned.get(), nullptr, [](PyObject* dying) {
            delete static_cast<RawBlock*>(PyCapsule_GetPointer(dying, nullptr));
        });
        if (capsule == nullptr) throw nb::python_error();
        static_cast<void>(owned.release());
        return nb::steal(capsule);
    }
};

nb::object MakeCuPyAllocator(nb::object open, nb::object get_device, nb::object get_stream,
                             nb::object make_memory, nb::object make_pointer, nb::object refuse) {
    return nb::cpp_function(CuPyAllocator{std::move(open), std::move(get_device),
                                          std::move(get_stream), std::move(make_memory),
                                          std::move(make_pointer), std::move(refuse)});
}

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
    nb::class_<RawBlock>(module, "RawBlock")
        .def_prop_ro("ptr", [](const RawBlock& self) { return ToNumber(self.pointer); })
        .def_ro("size", &RawBlock::size);
    module.def("allocate_pinned", &AllocatePinned, WithoutGil());
    module.def("allocate_for_group", &AllocateForGroup);
    module.def("make_cupy_allocator", &MakeCuPyAllocator);

    nb::class_<ImportedPages>(module, "ImportedPages")
        .def_prop_ro("ptr",
                     [](const ImportedPages& self) { return ToNumber(self.pages->block.pointer); });
    module.def("export_pages", &ExportPages, WithoutGil());
    module.def("import_pages", &ImportPages, WithoutGil());
}

}  // namespace drv_gpu_lib::python
