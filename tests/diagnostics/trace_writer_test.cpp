#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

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
    setrlimit(RLIMIT_FSIZE, &full);
    allocate();
    setrlimit(RLIMIT_FSIZE, &limit);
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

TEST(TraceWriter, ReportsOnceThatThePipesReaderHasLeft) {
    const TemporaryFolder folder;
    const std::string path = folder.GetPath("pipe");
    ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
    const int reader = open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    const DrvGPU gpu = OpenTraced(path);
    ASSERT_EQ(close(reader), 0);
    ErrorLog errors;
    for (int i = 0; i < 3; ++i)
        EXPECT_EQ(gpu.GetMemoryManager().AllocateBuffer(64)->GetSize(), 64U);
    EXPECT_THAT(errors.TakeOne(), HasSubstr("Broken pipe"));
}

TEST(TraceWriter, LeavesTheFileOfAnotherProcessWholeAndSaysWhereItsOwnIs) {
    const TemporaryFolder folder;
    const std::string path = folder.Write("run.csv", "theirs");
    const int theirs = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    ASSERT_EQ(flock(theirs, LOCK_EX), 0);
    ErrorLog errors;
    static_cast<void>(OpenTraced(path).GetMemoryManager().AllocateBuffer(64));
    const std::string own = folder.GetPath("run." + std::to_string(getpid()) + ".csv");
    EXPECT_THAT(errors.TakeOne(), HasSubstr(own));
    EXPECT_EQ(folder.Read("run.csv"), "theirs");
    EXPECT_EQ(tools::ReadTrace(own).events.size(), 2U);
    close(theirs);

    const int second = open(own.c_str(), O_RDONLY | O_CLOEXEC);
    EXPECT_NE(flock(second, LOCK_EX | LOCK_NB), 0) << "it holds its own file in the same way";
    close(second);
}

TEST(TraceWriter, TakesASwitchInItsVariableForNoFileName) {
    namespace fs = std::filesystem;
    const TemporaryFolder folder;
    const fs::path before = fs::current_path();
    fs::current_path(folder.GetPath(""));
    for (const char* const value : {"0", "off", "False", "1"}) {
        EXPECT_TRUE(fs::is_empty(".")) << value;
        const ScopedVariable trace("DRVGPU_TRACE", value);
        DrvGPU(BackendType::CPU, 0).Initialize();
    }
    fs::current_path(before);
    EXPECT_THAT(folder.Read("drvgpu_trace.csv"), HasSubstr("op,id"));
}

}  // namespace
}  // namespace drv_gpu_lib::test
