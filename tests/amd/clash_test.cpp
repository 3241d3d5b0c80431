// Debian 12's HIP and its PoCL end a process that starts both. `make amd-test` runs each of these
// in a process of its own.

#include "src/system/shared_library.hpp"
#include "src/system/system.hpp"
#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class AmdClash : public ::testing::Test {
protected:
    void SetUp() override {
        if (detail::GetEnvironment("DRVGPU_TEST_HIP_VERSION") != "5.2")
            GTEST_SKIP() << "it needs Debian 12's HIP on the simulated device";
    }
};

TEST_F(AmdClash, AfterOpenClTheAutomaticChoiceLeavesHipAlone) {
    const std::shared_ptr<IBackend> first = CreateBackend(BackendType::OPENCL);
    EXPECT_EQ(CreateBackend(BackendType::AUTO)->GetType(), BackendType::OPENCL);
    EXPECT_THAT(ProbeBackend(BackendType::ROCm).reason, HasSubstr("PoCL"));
}

TEST_F(AmdClash, AfterHipsCompilerTheAutomaticChoiceLeavesOpenClAlone) {
    // As when HIP has started, and then turns out to have no device that we can use.
    const detail::SharedLibrary compiler({"libamd_comgr.so.2"});
    const ScopedVariable hidden("HIP_VISIBLE_DEVICES", "-1");
    ErrorLog errors;
    EXPECT_EQ(CreateBackend(BackendType::AUTO)->GetType(), BackendType::CPU);
    EXPECT_THAT(errors.TakeOne(), HasSubstr("DRVGPU_BACKEND=opencl"));
}

}  // namespace
}  // namespace drv_gpu_lib::test
