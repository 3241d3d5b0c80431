// Callbacks of the application's that call the library again.

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <optional>

#include "tests/support/device_test.hpp"
#include "tests/support/temporary_folder.hpp"
#include "tests/support/vector_buffer.hpp"

namespace drv_gpu_lib::test {
namespace {

class Reentry : public DeviceTest {};
DRVGPU_RUN_ON_ALL(Reentry);

TEST_P(Reentry, DeletersThatCallTheLibraryRunOneAfterAnother) {
    constexpr int kAdapters = 50;
    Bytes host(16);
    for (const bool waits : {false, true}) {
        const Stream stream(Backend());
        int deleted = 0;
        int depth = 0;
        int deepest = 0;
        const auto deleter = [&](void* /*pointer*/) {
            deepest = std::max(deepest, ++depth);
            static_cast<void>(Memory().GetSnapshot());
            if (waits) static_cast<void>(Memory().Trim());
            if (waits) Memory().Synchronize();
            --depth;
            ++deleted;
        };
        std::vector<std::shared_ptr<IMemoryBuffer>> adapters(kAdapters);
        for (auto& adapter : adapters) {
            adapter = std::make_shared<ExternalPointerAdapter>(
                &Backend(), host.data(), host.size(), ExternalOptions{stream, {}, false, deleter});
        }
        Stall(stream.GetNative());
        adapters.clear();
        Memory().Synchronize();
        EXPECT_EQ(deleted, kAdapters);
        // If the stream ends early, one deleter runs at once, and those that wait run inside it.
        EXPECT_LE(deepest, 2);
    }
}

TEST_P(Reentry, WhatADeleterDropsAndWaitsForGoesInTheSameCall) {
    Bytes host(16);
    const Stream stream(Backend());
    const auto wrap = [&](std::function<void(void*)> deleter) {
        return std::make_shared<ExternalPointerAdapter>(
            &Backend(), host.data(), host.size(),
            ExternalOptions{stream, {}, false, std::move(deleter)});
    };
    bool deleted = false;
    auto second = wrap([&](void* /*pointer*/) { deleted = true; });
    auto first = wrap([&](void* /*pointer*/) {
        Stall(stream.GetNative());
        second.reset();
        Memory().Synchronize();
    });
    Stall(stream.GetNative());
    first.reset();
    Backend().Synchronize();
    EXPECT_TRUE(deleted);
}

TEST_P(Reentry, ABufferClassMayDropTheStreamOfTheOtherEndOfABatch) {
    const Bytes data = MakeBytes(64);
    std::optional<Stream> stream(std::in_place, Backend());
    const auto source = Memory().AllocateBuffer(data.size(), {MemoryType::Device, *stream});
    Copy(*source, data.data(), data.size());
    VectorBuffer own(data.size());
    own.BeforeWrites([&] { stream.reset(); });
    CopyBatch({{own, *source, data.size()}});
    EXPECT_FALSE(stream.has_value());
    EXPECT_TRUE(SameBytes(ReadBytes(own), data));
}

TEST(HandlerReentry, ItMayUseTheDeviceWhoseOpeningItHearsOf) {
    const TemporaryFolder folder;
    MemoryOptions options;
    options.trace_path = folder.Write("run.csv", "theirs");
    const int theirs = open(options.trace_path->c_str(), O_RDONLY | O_CLOEXEC);
    ASSERT_EQ(flock(theirs, LOCK_EX), 0);
    DrvGPU gpu(BackendType::CPU, 0, options);
    std::vector<bool> was_open;
    const ErrorHandler before = SetErrorHandler([&](std::string_view /*message*/) {
        was_open.push_back(gpu.IsInitialized());
        if (was_open.back()) gpu.Initialize();
    });
    gpu.Initialize();
    SetErrorHandler(before);
    close(theirs);
    EXPECT_THAT(was_open, ::testing::ElementsAre(true));
}

TEST(HandlerReentry, ItsOwnFailureDoesNotReplaceTheLastError) {
    const DrvGPU gpu(CreateBackend(BackendType::CPU));
    const auto buffer = gpu.GetMemoryManager().AllocateBuffer(8);
    const ErrorHandler before =
        SetErrorHandler([&](std::string_view /*message*/) { EXPECT_FALSE(buffer->Map()); });
    EXPECT_FALSE(buffer->CopyFromHost(nullptr, 8, 0));
    SetErrorHandler(before);
    EXPECT_THAT(GetLastError(), HasSubstr("CopyFromHost"));
}

#ifdef __HIP_PLATFORM_AMD__
[[noreturn]] void ProbeFromTheHandlerAndExit() {
    bool probed = false;
    {
        const TemporaryFolder folder;
        std::filesystem::create_directory(folder.GetPath("lib"));
        static_cast<void>(folder.Write("lib/libamdhip64.so.7", "no library"));
        const ScopedVariable rocm("ROCM_PATH", folder.GetPath("").c_str());
        SetErrorHandler([&](std::string_view /*message*/) {
            probed = ProbeBackend(BackendType::ROCm).type == BackendType::ROCm;
        });
        static_cast<void>(ProbeBackend(BackendType::ROCm));
    }
    std::_Exit(probed ? 0 : 1);
}

// A runtime is loaded once, so this needs a new process.
TEST(HandlerReentry, ItMayProbeTheBackendWhoseLoadingItHearsOf) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    EXPECT_EXIT(ProbeFromTheHandlerAndExit(), ::testing::ExitedWithCode(0), "");
}
#endif

}  // namespace
}  // namespace drv_gpu_lib::test
