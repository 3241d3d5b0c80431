#pragma once

#include <dlfcn.h>

#include <chrono>
#include <future>
#include <memory>
#include <utility>

#include "src/system/shared_library.hpp"
#include "tests/amd/stand_in/hold.hpp"
#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {

/// Calls the HIP runtime that the backend has loaded, as an application would, and gives its
/// result. Every handle is a void*.
template <typename... Arguments>
[[nodiscard]] int CallHip(const char* name, Arguments... arguments) {
    int (*function)(Arguments...) = nullptr;
    detail::SharedLibrary({"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"})
        .Bind(function, name);
    return function(arguments...);
}

#define DRVGPU_EXPECT_HIP(name, ...) EXPECT_EQ(::drv_gpu_lib::test::CallHip(#name, __VA_ARGS__), 0)

/// A test of AMD's runtime over the stand-in. It is skipped anywhere else.
class AmdTest : public DeviceTest {
protected:
    using Handle = std::shared_ptr<void>;

    void SetUp() override {
        if (hold_ == nullptr) GTEST_SKIP() << "it needs the simulated device of `make amd-test`";
        DeviceTest::SetUp();
        if (!IsSkipped() && !HasFatalFailure()) Stall(nullptr, 0);  // which compiles the kernels
    }
    void TearDown() override {
        if (hold_ != nullptr) Release();
        DeviceTest::TearDown();
    }

    /// As 603 for 6.3.
    [[nodiscard]] static int GetHipVersion() {
        int version = 0;
        DRVGPU_EXPECT_HIP(hipRuntimeGetVersion, &version);
        return version / 100'000;
    }
    /// A non-blocking stream of the application's.
    [[nodiscard]] static Handle MakeHandle() {
        void* stream = nullptr;
        DRVGPU_EXPECT_HIP(hipStreamCreateWithFlags, &stream, 1U);
        return {stream, [](void* dying) { DRVGPU_EXPECT_HIP(hipStreamDestroy, dying); }};
    }
    [[nodiscard]] static StreamRef Name(const Handle& stream) {
        return StreamRef::FromNative(stream.get());
    }

    /// Runs `work` while `stream` captures, in the strictest mode. The capture must stay valid.
    template <typename Work>
    static Handle Capture(void* stream, Work work) {
        DRVGPU_EXPECT_HIP(hipStreamBeginCapture, stream, 0);
        EXPECT_NO_THROW(work());
        void* graph = nullptr;
        DRVGPU_EXPECT_HIP(hipStreamEndCapture, stream, &graph);
        if (graph == nullptr) return nullptr;
        return {graph, [](void* dying) { DRVGPU_EXPECT_HIP(hipGraphDestroy, dying); }};
    }

    /// Keeps what is enqueued on `stream` from now on pending, until Release.
    void Hold(void* stream) {
        Backend().Synchronize();
        hold_(true);
        Stall(stream, 0);
    }
    void Release() const { hold_(false); }
    /// Whether `work` returns while the queues are held. If not, they are released.
    template <typename Work>
    [[nodiscard]] bool ReturnsWhileHeld(Work work) const {
        std::future<void> done = std::async(std::launch::async, std::move(work));
        const bool returned = done.wait_for(std::chrono::seconds(5)) == std::future_status::ready;
        if (!returned) Release();
        done.get();
        return returned;
    }

private:
    decltype(&drvgpu_hsa_hold_queues) hold_ =
        reinterpret_cast<decltype(hold_)>(dlsym(RTLD_DEFAULT, "drvgpu_hsa_hold_queues"));
};

}  // namespace drv_gpu_lib::test
