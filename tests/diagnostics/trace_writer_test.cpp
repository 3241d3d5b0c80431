#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <iostream>

#include "tests/support/device_test.hpp"
#include "tests/support/sockets.hpp"
#include "tests/support/temporary_folder.hpp"
#include "tools/trace/trace.hpp"

namespace drv_gpu_lib::test {
namespace {

DrvGPU OpenTraced(const std::string& path) {
    MemoryOptions options;
    options.trace_path = path;
    return DrvGPU(CreateBackend(BackendType::CPU), options);
}

void AllocateTraced(const std::string& path) {
    static_cast<void>(OpenTraced(path).GetMemoryManager().AllocateBuffer(64));
}

TEST(TraceWriter, IsOneForAFileHoweverItsPathIsSpelt) {
    const TemporaryFolder folder;
    for (const char* const name : {"run.csv", "./run.csv"}) {
        AllocateTraced(folder.GetPath(name));
    }
    EXPECT_EQ(tools::ReadTrace(folder.GetPath("run.csv")).events.size(), 4U);
}

TEST(TraceWriter, IsOneForAFileWithTwoNames) {
    const TemporaryFolder folder;
    AllocateTraced(folder.GetPath("run.csv"));
    std::filesystem::create_hard_link(folder.GetPath("run.csv"), folder.GetPath("same.csv"));
    const ErrorLog errors;
    AllocateTraced(folder.GetPath("same.csv"));
    EXPECT_EQ(tools::ReadTrace(folder.GetPath("run.csv")).events.size(), 4U);
}

TEST(TraceWriter, BeginsANewFileWhereTheOldOneWasMovedAway) {
    const TemporaryFolder folder;
    const std::string path =
        folder.GetPath(std::to_string(getpid()) + "-" + std::to_string(getpid()));
    AllocateTraced(folder.GetPath("%p-%p"));
    std::filesystem::rename(path, folder.GetPath("first.csv"));
    AllocateTraced(folder.GetPath("%p-%p"));
    EXPECT_EQ(tools::ReadTrace(folder.GetPath("first.csv")).events.size(), 2U);
    EXPECT_EQ(tools::ReadTrace(path).events.size(), 2U);
}

TEST(TraceWriter, KeepsFewDescriptorsHoweverManyFilesItHasWritten) {
    const TemporaryFolder folder;
    const DrvGPU lasting = OpenTraced(folder.GetPath("lasting"));
    const std::ptrdiff_t before = CountDescriptors();
    for (int job = 0; job < 100; ++job) AllocateTraced(folder.GetPath(std::to_string(job)));
    AllocateTraced(folder.GetPath("0"));
    static_cast<void>(lasting.GetMemoryManager().AllocateBuffer(64));
    EXPECT_LE(CountDescriptors() - before, 32);
    for (const char* const name : {"lasting", "0"}) {
        const detail::Descriptor other(open(folder.GetPath(name).c_str(), O_RDONLY | O_CLOEXEC));
        EXPECT_NE(flock(other.Get(), LOCK_EX | LOCK_NB), 0) << name;
    }
    EXPECT_EQ(tools::ReadTrace(folder.GetPath("0")).events.size(), 4U);
    EXPECT_EQ(tools::ReadTrace(folder.GetPath("lasting")).events.size(), 2U);
}

TEST(TraceWriter, LeavesWhatADescriptorsFileAlreadyHolds) {
    const TemporaryFolder folder;
    const detail::Descriptor log(
        open(folder.Write("log", "earlier\n").c_str(), O_WRONLY | O_CLOEXEC));
    AllocateTraced("/dev/fd/" + std::to_string(log.Get()));
    EXPECT_THAT(folder.Read("log"), ::testing::StartsWith("earlier\nop,id"));

    const detail::Descriptor input(
        open(folder.Write("input", "data").c_str(), O_RDONLY | O_CLOEXEC));
    EXPECT_THAT(MessageOf<InvalidArgument>(
                    [&] { AllocateTraced("/dev/fd/" + std::to_string(input.Get())); }),
                HasSubstr("only for reading"));
    EXPECT_EQ(folder.Read("input"), "data");
}

TEST(TraceWriter, TakesTurnsWithTheProgramInARedirectedOutput) {
    ::testing::internal::CaptureStderr();
    std::cerr << "before\n";
    AllocateTraced("/dev/stderr");
    std::cerr << "after\n";
    EXPECT_THAT(::testing::internal::GetCapturedStderr(),
                ::testing::MatchesRegex("before\nop,id[^\n]*\nalloc,[^\n]*\nfree,[^\n]*\nafter\n"));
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
    AllocateTraced(path);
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
