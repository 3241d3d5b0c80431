#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <thread>

#include "src/order/graphs.hpp"
#include "tests/support/device_test.hpp"
#include "tests/support/test_graphs.hpp"

namespace drv_gpu_lib::test {

/// A test that captures graphs.
class GraphTest : public DeviceTest {
protected:
    void SetUp() override {
        DeviceTest::SetUp();
        if (IsSkipped() || HasFatalFailure()) return;
        // The kernels are compiled at their first use, which must not be in a capture.
        Add(*Memory().AllocateBuffer(4), 1, 0);
        Memory().Synchronize();
        Configure({});
    }

    /// Throws if the capture fails, which ends the test.
    [[nodiscard]] std::unique_ptr<TestGraph> Capture(const Stream& stream,
                                                     const std::function<void()>& work) {
        std::unique_ptr<TestGraph> graph = CaptureGraph(Backend(), stream.GetNative(), work);
        if (!graph) throw std::runtime_error("the capture has failed");
        return graph;
    }

    static void Replay(TestGraph& graph, const Stream& stream) {
        graph.Launch(stream.GetNative());
        stream.Synchronize();
    }

    /// Whether the driver says when a graph has gone.
    [[nodiscard]] bool GraphsEnd() {
        const Stream stream(Backend());
        bool ends = false;
        GPUBuffer word(&Backend(), 4);
        static_cast<void>(Capture(stream, [&] {
            Add(word, 1, 0, stream.GetNative());
            ends =
                Backend().Find<IGraphCapture>()->WatchGraph(
                    StreamRef(stream).Resolve(Backend())->GetQueue()) != detail::GetEndlessGraph();
        }));
        return ends;
    }

    /// Checks that the manager comes to hold only `kept` bytes. A driver ends its graphs on a
    /// thread of its own.
    void ExpectAllGivenBack(std::size_t kept = 0) {
        if (!GraphsEnd()) return;
        const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
        do {
            Memory().Synchronize();
            Memory().Trim();
        } while (Memory().GetReservedMemory() != kept &&
                 std::chrono::steady_clock::now() < deadline);
        EXPECT_EQ(Memory().GetReservedMemory(), kept) << Memory().GetStatistics();
    }
};

}  // namespace drv_gpu_lib::test

#define DRVGPU_RUN_ON_GRAPHS(suite)                                                            \
    INSTANTIATE_TEST_SUITE_P(, suite, ::testing::Values("CUDA", "HIP", "FakeCUDA", "FakeHIP"), \
                             [](const auto& target) { return target.param; })
