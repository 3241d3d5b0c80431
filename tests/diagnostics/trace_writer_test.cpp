#include <sys/resource.h>

#include <csignal>

#include "tests/support/device_test.hpp"
#include "tests/support/temporary_folder.hpp"
#include "tools/trace/trace.hpp"

namespace drv_gpu_lib::test {
namespace {

DrvGPU OpenTraced(const std::string& path) {
    MemoryOptions options;
    options.trace_path = path;
    return DrvGPU(CreateBackend(BackendType::CPU), options);
}

TEST(TraceWriter, IsOneForAFileHoweverItsPathIsSpelt) {
    const TemporaryFolder folder;
    for (const char* const name : {"run.csv", "./run.csv"}) {
        static_cast<void>(OpenTraced(folder.GetPath(name)).GetMemoryManager().AllocateBuffer(64));
    }
    EXPECT_EQ(tools::ReadTrace(folder.GetPath("run.csv")).events.size(), 4U);
}

TEST(TraceWriter, ReportsAFullDiskOnceToAHandlerThatAllocates) {
    const TemporaryFolder folder;
    const DrvGPU gpu = OpenTraced(folder.GetPath("run.csv"));
    const auto allocate = [&] { static_cast<void>(gpu.GetMemoryManager().AllocateBuffer(64)); };
    int reports = 0;
    const ErrorHandler handler = SetErrorHandler([&](std::string_view /*message*/) {
        if (++reports < 5) allocate();
    });
    rlimit limit{};
    ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &limit), 0);
    const rlimit full{1, limit.rlim_max};
    const auto on_signal = std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &full);
    allocate();
    setrlimit(RLIMIT_FSIZE, &limit);
    static_cast<void>(std::signal(SIGXFSZ, on_signal));
    SetErrorHandler(handler);
    EXPECT_EQ(reports, 1);
}

TEST(TraceWriter, HasEachRowOfAQuietProgramInTheFileWhenItsCallReturns) {
    const TemporaryFolder folder;
    const DrvGPU gpu = OpenTraced(folder.GetPath("run.csv"));
    for (std::size_t pairs = 1; pairs <= 5; ++pairs) {
        static_cast<void>(gpu.GetMemoryManager().AllocateBuffer(64));
        EXPECT_EQ(tools::ReadTrace(folder.GetPath("run.csv")).events.size(), 2 * pairs);
    }
}

}  // namespace
}  // namespace drv_gpu_lib::test
