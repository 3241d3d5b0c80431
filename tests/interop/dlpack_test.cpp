#if __has_include(<ATen/dlpack.h>) || __has_include(<dlpack/dlpack.h>)

// PyTorch's copy of the official header is new enough for the versioned tensor.
#if __has_include(<ATen/dlpack.h>)
#include <ATen/dlpack.h>
#endif

#include <numeric>
#include <thread>

#include "DrvGPU/interop/dlpack.hpp"
#include "tests/support/device_test.hpp"
#include "tests/support/temporary_folder.hpp"

namespace drv_gpu_lib::test {
namespace {

constexpr DLDataType kWordType = GetDLDataType<std::uint32_t>();
static_assert(GetDLDataType<const bool>().code == 6);

class DlPack : public DeviceTest {};
DRVGPU_RUN_ON_ALL(DlPack);

TEST_P(DlPack, AStreamOfAnotherDeviceIsRefusedWhateverTheSize) {
    if (!Backend().GetDeviceInfo().is_gpu && !IsOpenCl()) GTEST_SKIP() << "it is the CPU";
    const std::shared_ptr<IBackend> cpu = CreateBackend(BackendType::CPU);
    const Stream other(*cpu);
    std::uint32_t word = 0;
    for (std::int64_t length : {0, 1}) {
        DLManagedTensor tensor{
            {&word, {kDLCPU, 0}, 1, kWordType, &length, nullptr, 0}, nullptr, nullptr};
        EXPECT_THROW(static_cast<void>(FromDLPack(Backend(), &tensor, other)), InvalidArgument);
        if (!Has(MemoryType::SVM)) continue;
        SVMBuffer svm(&Backend(), static_cast<std::size_t>(length));
        EXPECT_THROW(Prefetch(svm, Location::Device, other), InvalidArgument);
    }
}

TEST_P(DlPack, ATensorGoesOutAndComesBackInPlaceAndKeepsItsOwnerAlive) {
    Words words(100);
    std::iota(words.begin(), words.end(), 0U);
    for (const MemoryType type : Types()) {
        SCOPED_TRACE(ToString(type));
        // Rows 10 apart, each read backwards from its fifth word on.
        DLManagedTensor* const tensor =
            ToDLPack(Buffer<std::uint32_t>(Memory(), words, type).Share(),
                     {kWordType, {3, 4}, {10, -1}, 20});
        EXPECT_EQ(Memory().GetAllocationCount(), 1U);
        EXPECT_EQ(tensor->dl_tensor.device.device_type == kDLOpenCL,
                  IsOpenCl() && type == MemoryType::Device);

        ImportedTensor back = FromDLPack(Backend(), tensor);
        EXPECT_THAT(back.layout.strides, ::testing::ElementsAre(10, -1));
        const Words seen = ReadWords(*back.buffer);
        EXPECT_EQ(seen.at(back.layout.byte_offset / 4), 5U);
        EXPECT_EQ(seen.at((back.layout.byte_offset / 4) - 3), 2U);
        EXPECT_EQ(seen.back(), 25U);
        std::thread([&] { back.buffer.reset(); }).join();
        Backend().Synchronize();
        EXPECT_EQ(Memory().GetAllocationCount(), 0U);
    }
}

TEST_P(DlPack, AReadOnlyBufferRefusesEveryWriteAndPassesThatOn) {
    const TemporaryFolder folder;
    const std::string path = folder.Write("eight", "8888");
    for (const MemoryType type : Types()) {
        SCOPED_TRACE(ToString(type));
        const auto owner = Buffer<std::uint32_t>(Memory(), Words{7}, type).Share();
        const auto buffer = FromDLPack(Backend(), ToDLPack(owner, {kWordType, {1}})).buffer;
        detail::GetStorage(*buffer)->MarkReadOnly();
        const std::uint32_t eight = 8;
        ErrorLog errors;
        EXPECT_FALSE(buffer->CopyFromHost(&eight, 4));
        EXPECT_THAT(errors.TakeOne(), HasSubstr("read-only"));
        for (const std::function<void()>& write : std::vector<std::function<void()>>{
                 [&] { CopyAsync(*buffer, *owner, 4, {}); },
                 [&] { CopyBatch({{*buffer, &eight, 4}}); }, [&] { Fill(*buffer, 4, eight); },
                 [&] { ReadFile(*buffer, path); },
                 [&] { Copy(*MakeSlice(*buffer, {0, 4}, {}), &eight, 4); },
                 [&] { static_cast<void>(ToDLPack(buffer, {kWordType, {1}})); }}) {
            EXPECT_THAT(MessageOf<InvalidArgument>(write), HasSubstr("read-only"));
        }
        EXPECT_EQ(ReadWords(*buffer), Words{7});
    }
    int value = 7;
    ExternalOptions options;
    options.read_only = true;
    EXPECT_TRUE(IsReadOnly(ExternalPointerAdapter(&Backend(), &value, sizeof(value), options)));
    Backend().Synchronize();
}

TEST_P(DlPack, ManagedMemoryGoesOutAsTheGpusAndComesBackAsUnified) {
    if (IsOpenCl() || GetParam() == "CPU" || !Has(MemoryType::Unified))
        GTEST_SKIP() << "only CUDA and HIP have managed memory";
    const bool amd = Backend().GetDeviceInfo().vendor == "AMD";
    const auto buffer = Memory().AllocateBuffer(64, MemoryType::Unified);
    for (const bool plain : {false, true}) {
        DLManagedTensor* const tensor = ToDLPack(buffer, {kWordType, {16}}, {std::nullopt, plain});
        const DLDeviceType on_nvidia = plain ? kDLCUDA : kDLCUDAManaged;
        EXPECT_EQ(tensor->dl_tensor.device.device_type, amd ? kDLROCM : on_nvidia);
        const ImportedTensor back = FromDLPack(Backend(), tensor);
        EXPECT_EQ(back.buffer->GetType(), MemoryType::Unified);
        EXPECT_EQ(back.buffer->Data(), buffer->Data());
    }
    Backend().Synchronize();
}

TEST_P(DlPack, TheConsumersStreamWaitsForTheProducerAndIsWaitedFor) {
    const Stream producer(Backend());
    const Stream consumer(Backend());
    const auto buffer = Memory().AllocateBuffer(64);
    static_cast<void>(buffer->Data(producer));
    SetSlowly(*buffer, 16, 1, producer.GetNative());
    DLManagedTensor* const tensor = ToDLPack(buffer, {kWordType, {4, 4}}, {consumer});
    EXPECT_EQ(tensor->dl_tensor.strides[0], 4);
    Add(tools::KernelArgument::Memory(tensor->dl_tensor.data), 16, 1, consumer.GetNative());
    tensor->deleter(tensor);
    EXPECT_EQ(ReadWords(*buffer), Words(16, 2));
}

TEST_P(DlPack, AnImportIsGivenBackAfterItsLastUseWithoutAWait) {
    if (GetParam() == "CPU") GTEST_SKIP() << "its tensors come back as Host memory";
    const auto import = [&] {
        return FromDLPack(Backend(), ToDLPack(Memory().AllocateBuffer(64), {kWordType, {16}}))
            .buffer;
    };
    auto buffer = import();
    {
        const DeviceAccess access(*buffer);
        buffer.reset();
        EXPECT_EQ(Memory().GetAllocationCount(), 1U);
    }
    Backend().Synchronize();
    EXPECT_EQ(Memory().GetAllocationCount(), 0U);
    buffer = import();
    const Stream stream(Backend());
    SetOwnStream(*buffer, stream);
    SetSlowly(*buffer, 16, 1, stream.GetNative(), 5);
    buffer.reset();
    ExpectEarlyPoll(Memory().GetAllocationCount() == 0);
    Backend().Synchronize();
    EXPECT_EQ(Memory().GetAllocationCount(), 0U);
}

TEST_P(DlPack, BadTensorsAreRefusedAndStayTheCallers) {
    const auto buffer = Memory().AllocateBuffer(64);
    for (const TensorLayout& layout : std::vector<TensorLayout>{{kWordType, {17}},
                                                                {kWordType, {16}, {}, 4},
                                                                {kWordType, {2}, {-1}},
                                                                {kWordType, {-1}},
                                                                {kWordType, {2, 2}, {1}},
                                                                {kWordType, {INT64_MAX, INT64_MAX}},
                                                                {kWordType, {2}, {INT64_MIN}},
                                                                {{}, {2}}}) {
        EXPECT_THROW(static_cast<void>(ToDLPack(buffer, layout)), InvalidArgument);
    }
    DLManagedTensor* const tensor = ToDLPack(buffer, {kWordType, {16}});
    const DLDevice device = std::exchange(tensor->dl_tensor.device, {kDLVulkan, 0});
    EXPECT_THAT(MessageOf<InvalidArgument>([&] { return FromDLPack(Backend(), tensor); }),
                HasSubstr("not on"));
    EXPECT_EQ(buffer.use_count(), 2);
    tensor->dl_tensor.device = device;
    tensor->dl_tensor.shape[0] = 0;
    EXPECT_EQ(FromDLPack(Backend(), tensor).buffer->GetSize(), 0U);
    EXPECT_EQ(buffer.use_count(), 1);
}

#if defined(DLPACK_MAJOR_VERSION) && DLPACK_MAJOR_VERSION >= 1
TEST_P(DlPack, AVersionedTensorCarriesItsFlags) {
    DLManagedTensorVersioned* const tensor =
        ToDLPackVersioned(Memory().AllocateBuffer(4), {kWordType});
    tensor->flags = DLPACK_FLAG_BITMASK_READ_ONLY;
    ++tensor->version.minor;
    const ImportedTensor imported = FromDLPack(Backend(), tensor);
    EXPECT_TRUE(imported.read_only && IsReadOnly(*imported.buffer));
    DLManagedTensorVersioned* const again = ToDLPackVersioned(imported.buffer, {kWordType});
    EXPECT_EQ(again->flags, DLPACK_FLAG_BITMASK_READ_ONLY);
    again->deleter(again);
}

TEST_P(DlPack, ATensorOfAnotherMajorVersionIsRefusedAndDeleted) {
    const auto buffer = Memory().AllocateBuffer(4);
    DLManagedTensorVersioned* const tensor = ToDLPackVersioned(buffer, {kWordType});
    tensor->version.major = 77;
    EXPECT_THAT(MessageOf<InvalidArgument>([&] { return FromDLPack(Backend(), tensor); }),
                HasSubstr("major version 77"));
    EXPECT_EQ(buffer.use_count(), 1);

    DLManagedTensorVersioned without_deleter{};
    EXPECT_THROW(static_cast<void>(FromDLPack(Backend(), &without_deleter)), InvalidArgument);
}
#endif

}  // namespace
}  // namespace drv_gpu_lib::test

#else

#include <gtest/gtest.h>

TEST(DLPack, NeedsItsHeaders) {
    GTEST_SKIP() << "this build has no <dlpack/dlpack.h>";
}

#endif
