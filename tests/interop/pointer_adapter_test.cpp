#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class PointerAdapters : public DeviceTest {};
DRVGPU_RUN_ON_ALL(PointerAdapters);

TEST_P(PointerAdapters, WrapHostMemoryAndCallTheDeleterAfterItsLastUse) {
    Bytes host = MakeBytes(1000);
    int deleted = 0;
    const ExternalOptions options{
        {}, {}, false, [&](void* pointer) { deleted += pointer == &host[10] ? 1 : 100; }};
    {
        ExternalPointerAdapter adapter(&Backend(), &host[10], 990, options);
        EXPECT_EQ(adapter.GetType(), MemoryType::Host);
        const auto device = Memory().AllocateBuffer(990);
        EXPECT_TRUE(adapter.CopyToDevice(*device, 990));
        EXPECT_TRUE(SameBytes(ReadBytes(*device), Bytes(host.begin() + 10, host.end())));
        EXPECT_EQ(deleted, 0);
    }
    Backend().Synchronize();
    EXPECT_EQ(deleted, 1);
    EXPECT_THROW(ExternalPointerAdapter(&Backend(), nullptr, 8, options), InvalidArgument);
    EXPECT_TRUE(ExternalPointerAdapter(&Backend(), nullptr, 0).CopyToHost(nullptr, 0));
    EXPECT_THROW(ExternalPointerAdapter(&Backend(), host.data(), SIZE_MAX, options),
                 InvalidArgument);
    EXPECT_THROW(ExternalPointerAdapter(&Backend(), host.data(), 8, {{}, {}, true, {}}),
                 InvalidArgument);
    EXPECT_EQ(deleted, 1);
}

TEST_P(PointerAdapters, WrapTheInsideOfSvmOnItsOwnersStream) {
    if (!Has(MemoryType::SVM)) GTEST_SKIP() << "the device has no SVM";
    const Stream owner(Backend());
    SVMBuffer svm(&Backend(), 8192);
    svm.Unmap();
    SetSlowly(svm, 2048, 6, owner.GetNative());
    ExternalPointerAdapter inside(&Backend(), svm.Data<char>() + 4096, 4096,
                                  {owner, MemoryType::SVM, false, {}});
    EXPECT_EQ(inside.GetType(), MemoryType::SVM);
    EXPECT_EQ(ReadWords(inside), Words(1024, 6));
    ASSERT_TRUE(inside.Map());
    EXPECT_EQ(inside.Data<std::uint32_t>()[1023], 6U);
    inside.Unmap();
}

TEST_P(PointerAdapters, AnEmptyOneOverSvmCanBeMapped) {
    if (!Has(MemoryType::SVM)) GTEST_SKIP() << "the device has no SVM";
    SVMBuffer svm(&Backend(), 64);
    ExternalPointerAdapter empty(&Backend(), svm.Data(), 0, {{}, MemoryType::SVM, false, {}});
    EXPECT_EQ(empty.GetType(), MemoryType::SVM);
    EXPECT_TRUE(empty.Map());
    empty.Unmap();
}

TEST_P(PointerAdapters, WrapPoolMemoryAcrossItsChunksButNeverOwnIt) {
    if (IsOpenCl()) GTEST_SKIP() << "its Device memory has no address";
    SetBudget(64 * kMiB);
    const auto pooled = Memory().AllocateBuffer(8 * kMiB);
    ExternalPointerAdapter adapter(&Backend(), pooled->Data(), 8 * kMiB,
                                   {{}, MemoryType::Device, false, {}});
    Fill(adapter, 8 * kMiB, std::uint32_t{3});
    EXPECT_EQ(ReadWords(*pooled).back(), 3U);
    EXPECT_THAT(MessageOf<InvalidArgument>([&] {
                    const ExternalPointerAdapter owning(&Backend(), pooled->Data(), 8,
                                                        {{}, {}, true, {}});
                }),
                HasSubstr("may free"));
}

}  // namespace
}  // namespace drv_gpu_lib::test
