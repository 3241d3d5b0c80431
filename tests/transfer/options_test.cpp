#include <sched.h>

#include "src/system/system.hpp"
#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

TEST(TransferSettings, StartFromTheEnvironment) {
    const ScopedVariable threads("DRVGPU_COPY_THREADS", "5");
    const ScopedVariable staging("DRVGPU_STAGING", "1.5 MiB");
    const TransferOptions options;
    EXPECT_EQ(std::tuple(options.threads, options.staging_limit, options.staging_threshold),
              std::tuple(5U, 1536 * kKiB, 512 * kKiB));
    for (const char* const bad : {"-1", "257", "2 threads"}) {
        const ScopedVariable count("DRVGPU_COPY_THREADS", bad);
        EXPECT_THAT(MessageOf<InvalidArgument>([] { return TransferOptions(); }),
                    HasSubstr("DRVGPU_COPY_THREADS"));
    }
}

TEST(TransferSettings, TakeNoMoreCoresThanTheAffinityMaskHas) {
    const ScopedVariable unset("DRVGPU_COPY_THREADS", "");
    cpu_set_t all;
    ASSERT_EQ(sched_getaffinity(0, sizeof all, &all), 0);
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(static_cast<std::size_t>(sched_getcpu()), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(detail::GetUsableCores(), 1U);
    EXPECT_EQ(TransferOptions().threads, 1U);
    EXPECT_EQ(sched_setaffinity(0, sizeof all, &all), 0);
}

}  // namespace
}  // namespace drv_gpu_lib::test
