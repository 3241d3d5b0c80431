#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <memory>
#include <string>

#include "DrvGPU/drv_gpu.hpp"

// drvgpu._core: the library's objects as Python's. The package gives them their public shape.
namespace drv_gpu_lib::python {

namespace nb = nanobind;

/// Lets go of the GIL. Python ends a daemon thread that wants it back during the exit by unwinding
/// its stack, and that would abort the process here. So such a thread sleeps until the end.
class GilRelease {
public:
    GilRelease() noexcept : thread_(PyEval_SaveThread()) {}
    GilRelease(const GilRelease&) = delete;
    GilRelease& operator=(const GilRelease&) = delete;
    ~GilRelease() {
        try {
            PyEval_RestoreThread(thread_);
        } catch (...) {
            for (;;) pause();
        }
    }

private:
    PyThreadState* thread_;
};

/// For each call that may wait. A stream may be running Python code.
using WithoutGil = nb::call_guard<GilRelease>;

/// For the destructor of a Python object whose end may wait for the device.
template <typename Thing>
void DropWithoutGil(std::shared_ptr<Thing>& thing) noexcept {
    if (!thing) return;
    const GilRelease release;
    thing.reset();
}

struct Manager {
    std::shared_ptr<MemoryManager> memory;
};

struct Bytes {
    std::shared_ptr<IMemoryBuffer> buffer;

    /// For a library whose streams we do not know: the memory is reused only after all work that
    /// is on the device when it is freed.
    void Lend() const { detail::GetStorage(*buffer)->ReleaseAfterDevice(); }
};

[[nodiscard]] inline StreamRef Name(const Stream* stream) noexcept {
    return stream == nullptr ? StreamRef() : StreamRef(*stream);
}
[[nodiscard]] inline std::uintptr_t ToNumber(const void* pointer) noexcept {
    return reinterpret_cast<std::uintptr_t>(pointer);
}
[[nodiscard]] inline void* ToPointer(std::uintptr_t number) noexcept {
    return reinterpret_cast<void*>(number);
}

void BindStreams(nb::module_& module);
void BindBuffers(nb::module_& module);
void BindManagers(nb::module_& module);
void BindDlPack(nb::module_& module);
void BindLibraries(nb::module_& module);
void BindCuPy(nb::module_& module);

}  // namespace drv_gpu_lib::python
