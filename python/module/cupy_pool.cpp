// What CuPy calls for each array. In Python it would be slower than CuPy's own pool.

#include <algorithm>
#include <map>
#include <utility>

#include "python/common/library_blocks.hpp"
#include "python/module/module.hpp"

namespace drv_gpu_lib::python {
namespace {

/// What CuPy has of one device's memory, or of pinned memory. The GIL guards it.
struct CuPyAccount {
    explicit CuPyAccount(const Manager& manager)
        : memory(*manager.memory),
          index(nb::int_(memory.GetBackend().GetDeviceInfo().index)),
          legacy(detail::BorrowLibraryStream(memory.GetBackend(), detail::Library::CuPy, nullptr,
                                             /*lasting=*/true)) {}

    /// A shared one, which is never destroyed.
    MemoryManager& memory;
    nb::object index;
    Stream legacy;
    std::size_t bytes = 0;
    std::size_t blocks = 0;
    /// The most since CuPy last gave its memory back.
    std::size_t peak_bytes = 0;
    std::size_t peak_blocks = 0;
    std::size_t limit = 0;
    /// None until the program uses a memory hook.
    nb::object hooks = nb::none();
};

/// It counts from its start, so that threads cannot pass the limit together.
struct CuPyBlock {
    CuPyBlock(CuPyAccount& owner, std::size_t bytes) noexcept : account(owner), size(bytes) {
        account.bytes += size;
        account.blocks += size != 0 ? 1 : 0;
    }
    CuPyBlock(const CuPyBlock&) = delete;
    CuPyBlock& operator=(const CuPyBlock&) = delete;
    ~CuPyBlock() {
        Tell("free_preprocess");
        account.bytes -= size;
        account.blocks -= size != 0 ? 1 : 0;
        if (pointer != nullptr && !detail::IsProcessHalted()) Free();
        Tell("free_postprocess");
    }

    void Confirm() noexcept {
        account.peak_bytes = std::max(account.peak_bytes, account.bytes);
        account.peak_blocks = std::max(account.peak_blocks, account.blocks);
    }

    void Free() noexcept {
        if (stream && !stream->IsTransient()) {
            account.memory.Free(pointer);
            return;
        }
        // CuPy keeps pinned memory until its copies are done.
        detail::Attempt("freeing a block", [&] {
            detail::FenceSet fences;
            if (stream) AddOpenFence(fences, stream);
            detail::GetState(account.memory).FreeBehind(pointer, fences);
        });
    }

    void Tell(const char* event) const noexcept {
        if (account.hooks.is_none() || pointer == nullptr) return;
        const nb::error_scope keep_error;
        const nb::object result = nb::steal(PyObject_CallMethod(
            account.hooks.ptr(), "tell_free", "sOnnn", event, account.index.ptr(),
            static_cast<Py_ssize_t>(size), static_cast<Py_ssize_t>(ToNumber(pointer)),
            static_cast<Py_ssize_t>(memory_id)));
        if (!result.is_valid()) PyErr_WriteUnraisable(account.hooks.ptr());
    }

    CuPyAccount& account;
    const std::size_t size;
    void* pointer = nullptr;
    detail::TimelinePtr stream;
    /// Python's id of the CuPy object that has it.
    std::uintptr_t memory_id = 0;
};

/// A capsule is quicker to make than an instance of a class.
nb::object ToCapsule(std::unique_ptr<CuPyBlock> block) {
    PyObject* const capsule = PyCapsule_New(block.get(), nullptr, [](PyObject* dying) {
        delete static_cast<CuPyBlock*>(PyCapsule_GetPointer(dying, nullptr));
    });
    if (capsule == nullptr) throw nb::python_error();
    static_cast<void>(block.release());
    return nb::steal(capsule);
}

/// The address, and what keeps it.
nb::tuple AllocatePinned(CuPyAccount& account, std::size_t bytes) {
    auto block = std::make_unique<CuPyBlock>(account, bytes);
    {
        const GilRelease release;
        block->pointer = account.memory.Allocate(bytes, {MemoryType::Shared});
    }
    block->Confirm();
    const std::uintptr_t address = ToNumber(block->pointer);
    return nb::make_tuple(address, ToCapsule(std::move(block)));
}

struct CuPyAllocator {
    /// Gives the CuPyAccount of a device.
    nb::object open;
    nb::object get_device;
    nb::object get_stream;
    nb::object make_memory;
    nb::object make_pointer;
    /// Raises CuPy's error.
    nb::object refuse;
    /// Whether it goes through the account's hooks, which call an allocator that does not.
    bool hooked;
    std::shared_ptr<std::map<int, CuPyAccount*>> accounts =
        std::make_shared<std::map<int, CuPyAccount*>>();
    nb::object ptr = nb::steal(PyUnicode_InternFromString("ptr"));

    nb::object operator()(std::size_t bytes) const {
        const nb::object device = get_device();
        CuPyAccount*& account = (*accounts)[nb::cast<int>(device)];
        // It is never destroyed: arrays are freed at any point of the exit.
        if (account == nullptr) account = nb::cast<CuPyAccount*>(open(device).release());
        const std::size_t size = bytes == 0 ? 0 : RoundToUnit(bytes);
        if (hooked && !account->hooks.is_none())
            return account->hooks.attr("malloc")(device, bytes, size);

        // As CuPy's pool does, collect garbage before giving up.
        std::unique_ptr<CuPyBlock> block;
        for (bool collected = false; !block; collected = true) {
            try {
                block = Allocate(*account, size);
            } catch (const OutOfMemory& error) {
                if (collected) return refuse(size, device, error.what());
                nb::module_::import_("gc").attr("collect")();
            }
        }
        CuPyBlock& made = *block;
        const nb::object memory =
            make_memory(ToNumber(made.pointer), size, ToCapsule(std::move(block)), device);
        made.memory_id = ToNumber(memory.ptr());
        return make_pointer(memory, 0);
    }

    [[nodiscard]] std::unique_ptr<CuPyBlock> Allocate(CuPyAccount& account,
                                                      std::size_t size) const {
        if (size == 0) return std::make_unique<CuPyBlock>(account, 0);
        if (account.limit != 0 && detail::SaturatingAdd(account.bytes, size) > account.limit)
            throw OutOfMemory("that is above the limit of CuPy's pool");
        auto block = std::make_unique<CuPyBlock>(account, size);
        void* const handle =
            ToPointer(nb::cast<std::uintptr_t>(nb::getattr(get_stream(account.index), ptr)));
        std::optional<Stream> other;
        if (handle != nullptr) {
            other = detail::BorrowLibraryStream(account.memory.GetBackend(), detail::Library::CuPy,
                                                handle, /*lasting=*/false);
        }
        const StreamRef stream = other ? *other : account.legacy;
        block->stream = *stream.Peek();
        block->pointer = TryAllocateUnits(account.memory, size, stream);
        if (block->pointer == nullptr) {
            const GilRelease release;
            block->pointer = AllocateUnits(account.memory, size, {MemoryType::Device, stream});
        }
        block->Confirm();
        return block;
    }
};

nb::object MakeCuPyAllocator(nb::object open, nb::object get_device, nb::object get_stream,
                             nb::object make_memory, nb::object make_pointer, nb::object refuse,
                             bool hooked) {
    return nb::cpp_function(
        CuPyAllocator{std::move(open), std::move(get_device), std::move(get_stream),
                      std::move(make_memory), std::move(make_pointer), std::move(refuse), hooked},
        nb::arg("size"));
}

}  // namespace

void BindCuPy(nb::module_& module) {
    nb::class_<CuPyAccount>(module, "CuPyAccount")
        .def(nb::init<const Manager&>())
        .def_ro("bytes", &CuPyAccount::bytes)
        .def_ro("blocks", &CuPyAccount::blocks)
        .def_rw("peak_bytes", &CuPyAccount::peak_bytes)
        .def_rw("peak_blocks", &CuPyAccount::peak_blocks)
        .def_rw("limit", &CuPyAccount::limit)
        .def_rw("hooks", &CuPyAccount::hooks, nb::for_setter(nb::arg("hooks").none()))
        .def("allocate_pinned", &AllocatePinned);
    module.def("make_cupy_allocator", &MakeCuPyAllocator);
}

}  // namespace drv_gpu_lib::python
