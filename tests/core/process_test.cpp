#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class Forks : public DeviceTest {};
DRVGPU_RUN_ON_ALL(Forks);

TEST_P(Forks, AForkedChildGetsErrorsAndLeavesTheDriverAlone) {
    auto buffer = Memory().AllocateBuffer(64);
    const Bytes data = MakeBytes(64);
    Copy(*buffer, data.data(), data.size());
    bool deleted = false;
    auto adapter = std::make_unique<ExternalPointerAdapter>(
        &Backend(), &deleted, 1,
        ExternalOptions{{}, {}, false, [](void* flag) { *static_cast<bool*>(flag) = true; }});
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
        close(STDERR_FILENO);
        const bool refused = !buffer->CopyFromHost(data.data(), 1) &&
                             !detail::Succeeds([&] { static_cast<void>(Memory().Allocate(64)); }) &&
                             !detail::Succeeds([&] { Backend().Synchronize(); });
        buffer.reset();
        adapter.reset();
        _exit(refused && !deleted ? 0 : 1);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
    EXPECT_TRUE(SameBytes(ReadBytes(*buffer), data));
    adapter.reset();
    Backend().Synchronize();
    EXPECT_TRUE(deleted);
}

}  // namespace
}  // namespace drv_gpu_lib::test
