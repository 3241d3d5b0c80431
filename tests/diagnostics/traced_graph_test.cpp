#include "tests/support/graph_test.hpp"
#include "tests/support/temporary_folder.hpp"
#include "tools/trace/trace.hpp"

namespace drv_gpu_lib::test {
namespace {

class GraphsInATrace : public GraphTest {};
DRVGPU_RUN_ON_GRAPHS(GraphsInATrace);

TEST_P(GraphsInATrace, StayValidAndTheirCopiesAreLeftOut) {
    const TemporaryFolder folder;
    MemoryOptions options;
    options.trace_path = folder.GetPath("run.csv");
    Configure(options);
    const Stream stream(Backend());
    const Stream other(Backend());
    GPUBuffer first(&Backend(), 1024);
    GPUBuffer second(&Backend(), 1024);
    GPUBuffer aside(&Backend(), 1024);
    Fill(first, 1024, std::uint32_t{7});
    CopyAsync(second, first, 100, stream);  // whose events are polled during the capture
    CopyAsync({aside, 512}, aside, 200, other);
    const auto graph = Capture(stream, [&] {
        CopyAsync(second, first, 1024, stream);
        CopyAsync({aside, 512}, aside, 300, other);
    });
    Replay(*graph, stream);
    Memory().Synchronize();

    std::vector<std::size_t> sizes;
    for (const tools::TraceCopy& copy : tools::ReadTrace(folder.GetPath("run.csv")).copies) {
        sizes.push_back(copy.bytes);
        EXPECT_GT(copy.duration_ns, 0U);
    }
    EXPECT_THAT(sizes, ::testing::ElementsAre(100, 200, 300));
    EXPECT_EQ(ReadWords(second), Words(256, 7));
}

}  // namespace
}  // namespace drv_gpu_lib::test
