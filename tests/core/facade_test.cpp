#include <thread>

#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

TEST(Facade, RefusesUseBeforeInitialize) {
    const DrvGPU gpu(BackendType::CPU, 0);
    EXPECT_FALSE(gpu.IsInitialized());
    EXPECT_THAT(MessageOf<InvalidArgument>([&] { return &gpu.GetMemoryManager(); }),
                HasSubstr("Initialize"));
    EXPECT_THROW(static_cast<void>(gpu.GetBackend()), InvalidArgument);
    EXPECT_THROW(gpu.Synchronize(), InvalidArgument);
}

TEST(Facade, InitializesOnceAndSurvivesAMove) {
    DrvGPU gpu(BackendType::CPU, 0);
    gpu.Initialize();
    const MemoryManager* const memory = &gpu.GetMemoryManager();
    gpu.Initialize();
    const DrvGPU moved = std::move(gpu);
    EXPECT_EQ(&moved.GetMemoryManager(), memory);
    EXPECT_FALSE(moved.GetDeviceInfo().is_gpu);
}

TEST(Facade, NeverFallsBackFromANamedBackend) {
    for (const BackendType type :
         {BackendType::CUDA, BackendType::HIP, BackendType::OPENCL, BackendType::CPU}) {
        const BackendStatus status = ProbeBackend(type);
        DrvGPU beyond(type, static_cast<int>(status.devices.size()));
        if (status.devices.empty()) {
            EXPECT_THAT(MessageOf<Unsupported>([&] { beyond.Initialize(); }),
                        ::testing::AllOf(HasSubstr(ToString(type)), HasSubstr(status.reason)));
            EXPECT_NE(status.reason, "");
        } else {
            EXPECT_THAT(MessageOf<InvalidArgument>([&] { beyond.Initialize(); }),
                        HasSubstr("has no device"));
            EXPECT_THROW(static_cast<void>(CreateBackend(type, -1)), InvalidArgument);
        }
        EXPECT_FALSE(beyond.IsInitialized());
    }
}

TEST(Facade, AutoTakesTheFirstBackendPresentUnlessTheEnvironmentNamesOne) {
    BackendType first = BackendType::CPU;
    for (const BackendType type : {BackendType::OPENCL, BackendType::HIP, BackendType::CUDA}) {
        if (!ProbeBackend(type).devices.empty()) first = type;
    }
    {
        const ScopedVariable unset("DRVGPU_BACKEND", "");
        EXPECT_EQ(ProbeBackend(BackendType::AUTO).type, first);
    }
    {
        const ScopedVariable named("DRVGPU_BACKEND", "Cpu");
        EXPECT_EQ(CreateBackend(BackendType::AUTO)->GetType(), BackendType::CPU);
    }
    const ScopedVariable wrong("DRVGPU_BACKEND", "vulkan");
    EXPECT_THAT(MessageOf<InvalidArgument>([] { return CreateBackend(BackendType::AUTO); }),
                HasSubstr("DRVGPU_BACKEND"));
}

TEST(Errors, TheLastOneIsKeptForEachThread) {
    ErrorLog errors;
    const auto backend = CreateBackend(BackendType::CPU);
    GPUBuffer buffer(backend.get(), 8);
    ClearLastError();
    std::thread([&] {
        EXPECT_FALSE(buffer.Map());
        EXPECT_THAT(GetLastError(), HasSubstr("Map"));
    }).join();
    EXPECT_EQ(GetLastError(), "");
    EXPECT_THAT(errors.TakeOne(), HasSubstr("Device memory cannot be mapped"));
}

TEST(Errors, AHandlerThatThrowsDoesNotEscapeAFree) {
    const ErrorHandler previous =
        SetErrorHandler([](std::string_view /*message*/) { throw std::logic_error("no"); });
    int local = 0;
    ::testing::internal::CaptureStderr();
    CreateBackend(BackendType::CPU)->Free(&local);
    EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("IBackend::Free"));
    SetErrorHandler(previous);
}

TEST(Errors, AHandlerKeepsItsStateBetweenCalls) {
    int seen = 0;
    const ErrorHandler previous = SetErrorHandler(
        [&seen, calls = 0](std::string_view /*message*/) mutable { seen = ++calls; });
    for (int i = 0; i < 3; ++i) CreateBackend(BackendType::CPU)->Free(&seen);
    SetErrorHandler(previous);
    EXPECT_EQ(seen, 3);
}

}  // namespace
}  // namespace drv_gpu_lib::test
