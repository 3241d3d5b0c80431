#include "python/module/module.hpp"

#include <system_error>
#include <thread>

namespace drv_gpu_lib::python {
namespace {

/// A tag may end only on its own thread.
class Tag {
public:
    explicit Tag(std::string name) : tag_(std::make_unique<ScopedTag>(std::move(name))) {}
    Tag(const Tag&) = delete;
    Tag& operator=(const Tag&) = delete;
    ~Tag() {
        if (std::this_thread::get_id() != thread_) static_cast<void>(tag_.release());
    }

    void End() {
        if (std::this_thread::get_id() != thread_)
            throw InvalidArgument("a tag must end on the thread that began it");
        tag_.reset();
    }

private:
    std::unique_ptr<ScopedTag> tag_;
    std::thread::id thread_ = std::this_thread::get_id();
};

/// A message may hold a path that is not UTF-8.
nb::object ToText(const std::exception& error) {
    return nb::steal(PyUnicode_DecodeFSDefault(error.what()));
}

void TranslateError(const std::exception_ptr& failure, void* /*payload*/) {
    try {
        std::rethrow_exception(failure);
    } catch (const OutOfMemory& error) {
        PyErr_SetObject(PyExc_MemoryError, ToText(error).ptr());
    } catch (const InvalidArgument& error) {
        PyErr_SetObject(PyExc_ValueError, ToText(error).ptr());
    } catch (const std::system_error& error) {
        PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), ToText(error)).ptr());
    }
}

void BindEnums(nb::module_& module) {
    nb::enum_<MemoryType>(module, "MemoryType")
        .value("device", MemoryType::Device)
        .value("host", MemoryType::Host)
        .value("shared", MemoryType::Shared)
        .value("svm", MemoryType::SVM)
        .value("unified", MemoryType::Unified);
    nb::enum_<SuspendMode>(module, "SuspendMode")
        .value("keep", SuspendMode::Keep)
        .value("discard", SuspendMode::Discard)
        .value("on_host", SuspendMode::OnHost);
}

void BindAll(nb::module_& module) {
    nb::set_leak_warnings(false);  // Other libraries hold our objects until the process ends.
    nb::register_exception_translator(TranslateError);
    const nb::exception<Unsupported> unsupported(module, "UnsupportedError", PyExc_RuntimeError);
    const nb::exception<DeviceError> device_error(module, "DeviceError", PyExc_RuntimeError);
    module.attr("VERSION") = GetVersion();
    module.attr("BACKENDS") = DRVGPU_BACKENDS;
    nb::class_<Tag>(module, "Tag").def(nb::init<std::string>()).def("end", &Tag::End);
    BindEnums(module);
    BindStreams(module);
    BindBuffers(module);
    BindManagers(module);
    BindDlPack(module);
    BindLibraries(module);
    BindCuPy(module);
}

}  // namespace
}  // namespace drv_gpu_lib::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param): nanobind's signature
    drv_gpu_lib::python::BindAll(module);
}
