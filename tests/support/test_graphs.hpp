#pragma once

#include <functional>
#include <memory>

#include "DrvGPU/drv_gpu.hpp"
#include "tests/support/fake_gpu.hpp"

// Graphs as an application makes them, with the vendor's own calls, on a GPU or its double.
namespace drv_gpu_lib::test {

/// Null for a real device.
[[nodiscard]] fake::Gpu* FindDouble(const IBackend& backend);

/// An instance of a graph. The graph that it was made from has already been destroyed.
class TestGraph {
public:
    virtual ~TestGraph() = default;
    virtual void Launch(void* stream) = 0;
};

/// Captures `work` on `stream`, in the global mode. Null if the capture fails, as it does if `work`
/// throws; that is then thrown again.
[[nodiscard]] std::unique_ptr<TestGraph> CaptureGraph(IBackend& backend, void* stream,
                                                      const std::function<void()>& work);
/// Makes the capture of `stream` fail, as a wait for it does.
void BreakCapture(IBackend& backend, void* stream);

}  // namespace drv_gpu_lib::test
