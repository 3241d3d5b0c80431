#include <nanobind/ndarray.h>

#include <array>

#include "python/module/module.hpp"

namespace drv_gpu_lib::python {
namespace {

template <typename Byte>
using HostBytes = nb::ndarray<Byte, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

/// The base of a Python class whose buffer is that of the NumPy array from its _host_view method.
/// Before Python 3.12 such a class cannot have the protocol by itself.
struct Viewable {};

int GetBuffer(PyObject* self, Py_buffer* view, int flags) {
    const nb::object array = nb::steal(PyObject_CallMethod(self, "_host_view", nullptr));
    view->obj = nullptr;
    return array.is_valid() ? PyObject_GetBuffer(array.ptr(), view, flags) : -1;
}

template <typename Byte>
nb::object ViewMapped(const Bytes& self) {
    return nb::cast(nb::ndarray<nb::numpy, Byte, nb::ndim<1>>(
        self.buffer->GetMappedPointer(), {self.buffer->GetSize()}, nb::find(self)));
}

nb::object MapBytes(const Bytes& self) {
    {
        const GilRelease release;
        detail::GetStorage(*self.buffer)->Map();
    }
    return IsReadOnly(*self.buffer) ? ViewMapped<const std::uint8_t>(self)
                                    : ViewMapped<std::uint8_t>(self);
}

std::uintptr_t GiveToKernels(const Bytes& self, const Stream* stream) {
    if (self.buffer->GetType() == MemoryType::Host)
        throw InvalidArgument("kernels cannot reach host memory");
    if (self.buffer->GetType() != MemoryType::Device) detail::GetStorage(*self.buffer)->Unmap();
    return ToNumber(self.buffer->Data(Name(stream)));
}

void CopyOn(const Stream* stream, const Destination& dst, const Source& src, std::size_t bytes) {
    if (stream == nullptr) {
        Copy(dst, src, bytes);
    } else {
        CopyAsync(dst, src, bytes, *stream);
    }
}

void ReadRanges(const nb::bytes& path, const std::vector<std::pair<Bytes, std::size_t>>& ranges) {
    const std::string name(path.c_str(), path.size());
    const GilRelease release;
    std::vector<FileItem> items;
    items.reserve(ranges.size());
    for (const auto& [bytes, offset] : ranges)
        items.push_back({*bytes.buffer, {offset, bytes.buffer->GetSize()}});
    ReadFileBatch(items, name);
}

}  // namespace

void BindBuffers(nb::module_& module) {
    static const std::array<PyType_Slot, 2> slots{
        {{Py_bf_getbuffer, reinterpret_cast<void*>(&GetBuffer)}, {0, nullptr}}};
    nb::class_<Viewable>(module, "Viewable", nb::type_slots(slots.data())).def(nb::init<>());

    const auto stream = nb::arg("stream").none();
    nb::class_<Bytes>(module, "Bytes")
        .def_prop_ro("size", [](const Bytes& self) { return self.buffer->GetSize(); })
        .def_prop_ro("readonly", [](const Bytes& self) { return IsReadOnly(*self.buffer); })
        .def_prop_ro("type", [](const Bytes& self) { return self.buffer->GetType(); })
        .def(
            "wait", [](const Bytes& self) { self.buffer->Wait(); }, WithoutGil())
        .def(
            "is_ready", [](const Bytes& self) { return self.buffer->IsReady(); }, WithoutGil())
        .def("map", &MapBytes)
        .def("pointer", &GiveToKernels, stream, WithoutGil())
        .def("lend", &Bytes::Lend)
        .def(
            "finish_streams",
            [](const Bytes& self) { detail::GetStorage(*self.buffer)->FinishStreams(); },
            WithoutGil())
        .def(
            "read",
            [](const Bytes& self, const HostBytes<std::uint8_t>& dst) {
                Copy(dst.data(), *self.buffer, dst.size());
            },
            nb::arg("dst").noconvert(), WithoutGil())
        // The source may be pinned, and an asynchronous copy would then outlive it.
        .def(
            "write",
            [](const Bytes& self, const HostBytes<const std::uint8_t>& src) {
                Copy(*self.buffer, src.data(), src.size());
            },
            WithoutGil())
        .def(
            "copy_from",
            [](const Bytes& self, const Bytes& src, const Stream* on) {
                CopyOn(on, *self.buffer, *src.buffer, src.buffer->GetSize());
            },
            nb::arg("src"), stream, WithoutGil())
        .def(
            "send", [](const Bytes& self, int socket) { SendBuffer(socket, *self.buffer); },
            WithoutGil());
    module.def("read_file", &ReadRanges);
}

}  // namespace drv_gpu_lib::python
