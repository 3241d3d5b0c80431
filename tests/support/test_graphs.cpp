#include "tests/support/test_graphs.hpp"

#include <gtest/gtest.h>

#include <exception>
#include <string>

#include "examples/kernels/runtime_library.hpp"
#include "tests/support/fake_drivers.hpp"

namespace drv_gpu_lib::test {
namespace {

/// A call that both vendors have, with the device current.
template <typename... Arguments>
int CallVendor(IBackend& backend, std::string name, Arguments... arguments) {
    const bool nvidia = backend.GetDeviceInfo().vendor == "NVIDIA";
    if (nvidia && name == "StreamBeginCapture") name += "_v2";
    const tools::RuntimeLibrary library(
        nvidia
            ? std::vector<std::string>{"libcuda.so.1"}
            : std::vector<std::string>{"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"});
    const std::shared_ptr<void> current = backend.Find<ICurrentDevice>()->MakeCurrent();
    return library.Find<int(Arguments...)>((nvidia ? "cu" : "hip") + name)(arguments...);
}

class VendorGraph final : public TestGraph {
public:
    /// Another capture may be going on, which allows these calls only in the relaxed mode.
    VendorGraph(IBackend& backend, void* graph) : backend_(backend) {
        int mode = 2;
        EXPECT_EQ(CallVendor(backend_, "ThreadExchangeStreamCaptureMode", &mode), 0);
        EXPECT_EQ(CallVendor(backend_, "GraphInstantiateWithFlags", &instance_, graph, 0ULL), 0);
        EXPECT_EQ(CallVendor(backend_, "GraphDestroy", graph), 0);
        EXPECT_EQ(CallVendor(backend_, "ThreadExchangeStreamCaptureMode", &mode), 0);
    }
    VendorGraph(const VendorGraph&) = delete;
    VendorGraph& operator=(const VendorGraph&) = delete;
    ~VendorGraph() override {
        EXPECT_NO_THROW(EXPECT_EQ(CallVendor(backend_, "GraphExecDestroy", instance_), 0));
    }

    void Launch(void* stream) override {
        EXPECT_EQ(CallVendor(backend_, "GraphLaunch", instance_, stream), 0);
    }

private:
    IBackend& backend_;
    void* instance_ = nullptr;
};

class DoubleGraph final : public TestGraph {
public:
    DoubleGraph(fake::Gpu& gpu, std::uint64_t graph) noexcept : gpu_(gpu), graph_(graph) {}
    DoubleGraph(const DoubleGraph&) = delete;
    DoubleGraph& operator=(const DoubleGraph&) = delete;
    ~DoubleGraph() override { gpu_.DestroyGraph(graph_); }

    void Launch(void* stream) override {
        EXPECT_EQ(gpu_.LaunchGraph(graph_, stream), fake::Success);
    }

private:
    fake::Gpu& gpu_;
    std::uint64_t graph_;
};

std::unique_ptr<TestGraph> EndCapture(IBackend& backend, void* stream) {
    if (fake::Gpu* const gpu = FindDouble(backend)) {
        const std::uint64_t graph = gpu->EndCapture(stream);
        return graph == 0 ? nullptr : std::make_unique<DoubleGraph>(*gpu, graph);
    }
    void* graph = nullptr;
    const bool ended = CallVendor(backend, "StreamEndCapture", stream, &graph) == 0;
    return ended ? std::make_unique<VendorGraph>(backend, graph) : nullptr;
}

}  // namespace

fake::Gpu* FindDouble(const IBackend& backend) {
    if (backend.GetDeviceInfo().name.rfind("Fake", 0) != 0) return nullptr;
    return &(backend.GetType() == BackendType::CUDA ? fake::FindCuda() : fake::FindHip())->gpu;
}

std::unique_ptr<TestGraph> CaptureGraph(IBackend& backend, void* stream,
                                        const std::function<void()>& work) {
    if (fake::Gpu* const gpu = FindDouble(backend)) {
        gpu->BeginCapture(stream);
    } else {
        EXPECT_EQ(CallVendor(backend, "StreamBeginCapture", stream, 0), 0);
    }
    try {
        work();
    } catch (...) {
        static_cast<void>(EndCapture(backend, stream));
        throw;
    }
    return EndCapture(backend, stream);
}

void BreakCapture(IBackend& backend, void* stream) {
    if (fake::Gpu* const gpu = FindDouble(backend)) {
        gpu->FailCapture(stream);
    } else {
        EXPECT_NE(CallVendor(backend, "StreamSynchronize", stream), 0);
    }
}

}  // namespace drv_gpu_lib::test
