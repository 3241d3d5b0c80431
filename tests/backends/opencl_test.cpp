#ifdef DRVGPU_HAS_OPENCL

#include <cstring>

#include "backends/providers.hpp"
#include "src/system/shared_library.hpp"
#include "tests/support/device_test.hpp"
#include "tests/support/faults.hpp"
#include "tests/support/strict_opencl.hpp"

#include <CL/cl_ext.h>

namespace drv_gpu_lib::test {
namespace {

using detail::ClRef;

/// Plays the other library, with the loader's own functions.
class OpenClNeighbours : public DeviceTest {
protected:
    [[nodiscard]] static const detail::ClApi& Cl() { return detail::LoadClApi(); }
    [[nodiscard]] cl_context Context() const {
        return static_cast<cl_context>(Backend().GetNativeContext());
    }
    [[nodiscard]] cl_device_id Device() const {
        return static_cast<cl_device_id>(Backend().GetNativeDevice());
    }

    [[nodiscard]] ClRef<cl_context> NewContext() const {
        cl_device_id device = Device();
        return {Cl().CreateContext(nullptr, 1, &device, nullptr, nullptr, nullptr),
                {Cl().ReleaseContext}};
    }
    [[nodiscard]] ClRef<cl_command_queue> NewQueue(
        cl_context context, cl_command_queue_properties properties = 0) const {
        return {Cl().CreateCommandQueue(context, Device(), properties, nullptr),
                {Cl().ReleaseCommandQueue}};
    }
    [[nodiscard]] static ClRef<cl_mem> NewBuffer(cl_context context, std::size_t size,
                                                 cl_mem_flags flags = 0) {
        return {Cl().CreateBuffer(context, CL_MEM_READ_WRITE | flags, size, nullptr, nullptr),
                {Cl().ReleaseMemObject}};
    }
    [[nodiscard]] static ClRef<cl_mem> NewPart(cl_mem parent, std::size_t offset,
                                               std::size_t size) {
        const cl_buffer_region region{offset, size};
        return {Cl().CreateSubBuffer(parent, 0, CL_BUFFER_CREATE_TYPE_REGION, &region, nullptr),
                {Cl().ReleaseMemObject}};
    }
    /// 512 bytes of a buffer that only the part keeps alive.
    [[nodiscard]] std::shared_ptr<GPUBuffer> WrapNewPart(std::size_t offset) const {
        return GPUBuffer::FromCLMem(&Backend(),
                                    NewPart(NewBuffer(Context(), 16'384).get(), offset, 512).get());
    }
    /// Of four bytes a pixel. Null where the device has no images.
    [[nodiscard]] ClRef<cl_mem> NewImage(std::size_t width, std::size_t height,
                                         cl_mem_flags flags = 0) const {
        decltype(&clCreateImage) create = nullptr;
        detail::SharedLibrary(detail::GetRuntimeNames(BackendType::OPENCL))
            .Bind(create, "clCreateImage");
        const cl_image_format format{CL_RGBA, CL_UNSIGNED_INT8};
        cl_image_desc shape{};
        shape.image_type = CL_MEM_OBJECT_IMAGE2D;
        shape.image_width = width;
        shape.image_height = height;
        return {create(Context(), CL_MEM_READ_WRITE | flags, &format, &shape, nullptr, nullptr),
                {Cl().ReleaseMemObject}};
    }
    [[nodiscard]] static cl_uint CountReferences(cl_mem buffer) {
        return detail::QueryCl<cl_uint>(Cl().GetMemObjectInfo, buffer, CL_MEM_REFERENCE_COUNT,
                                        "count");
    }
    static void ExpectRoundTrip(IMemoryBuffer& buffer) {
        const Bytes data = MakeBytes(buffer.GetSize(), 5);
        EXPECT_TRUE(buffer.CopyFromHost(data.data(), data.size()));
        EXPECT_TRUE(SameBytes(ReadBytes(buffer), data));
    }
    /// `context` is not that of Backend().
    void ExpectToOutliveAFacade(cl_context context, cl_command_queue queue) const {
        {
            const DrvGPU gpu = DrvGPU::CreateFromExternalOpenCL(0, context, Device(), queue);
            EXPECT_EQ(gpu.GetBackend().GetNativeQueue(), queue);
            const auto buffer = gpu.GetMemoryManager().AllocateBuffer(4 * kMiB);
            for (std::uint32_t value = 0; value < 10; ++value) FillAsync(*buffer, 4 * kMiB, value);
            EXPECT_EQ(ReadWords(*buffer), Words(kMiB, 9));
        }
        const int value = 1;
        EXPECT_EQ(Cl().EnqueueWriteBuffer(queue, NewBuffer(context, 4).get(), CL_TRUE, 0, 4, &value,
                                          0, nullptr, nullptr),
                  CL_SUCCESS);
        EXPECT_THROW(
            static_cast<void>(DrvGPU::CreateFromExternalOpenCL(0, Context(), Device(), queue)),
            InvalidArgument);
    }
};
DRVGPU_RUN_ON(OpenClNeighbours, "OpenCL");

TEST_P(OpenClNeighbours, TheDriverScattersWhereTheKernelDoesNotBuildOrIsBarred) {
    const Bytes data = MakeBytes(100);
    const auto scatter = [&](IBackend& backend, IMemoryBuffer& target) {
        GPUBuffer source(&backend, data.size());
        Copy(source, data.data(), data.size());
        std::vector<CopyItem> items;
        items.reserve(data.size());
        for (std::size_t i = 0; i < data.size(); ++i)
            items.push_back({{target, 99 - i}, {source, i}, 1});
        const std::size_t before = GetTransferStatistics(backend).kernel_bytes;
        CopyBatch(items);
        EXPECT_TRUE(SameBytes(ReadBytes(target), Bytes(data.rbegin(), data.rend())));
        return GetTransferStatistics(backend).kernel_bytes - before;
    };
    const ClRef<cl_mem> barred(
        Cl().CreateBuffer(Context(), CL_MEM_READ_ONLY, 100, nullptr, nullptr),
        {Cl().ReleaseMemObject});
    EXPECT_EQ(scatter(Backend(), *GPUBuffer::FromCLMem(&Backend(), barred.get())), 0U);
    EXPECT_EQ(scatter(Backend(), *Memory().AllocateBuffer(100)), 100U);

    const std::shared_ptr<IBackend> fresh = OpenTarget(GetParam());
    GPUBuffer target(fresh.get(), 100);
    FaultPlan::Get().Arm(0, CL_COMPILER_NOT_AVAILABLE, "clBuildProgram");
    EXPECT_EQ(scatter(*fresh, target), 0U);
    EXPECT_EQ(FaultPlan::Get().Disarm(), "clBuildProgram");
}

TEST_P(OpenClNeighbours, AQueueGetsItsPriorityWhereTheDeviceTakesHints) {
    static cl_bitfield asked = 0;
    detail::ClApi api = Cl();
    api.GetDeviceInfo = [](cl_device_id device, cl_device_info what, std::size_t size, void* value,
                           std::size_t* written) {
        constexpr std::string_view kName = "cl_khr_priority_hints";
        if (what != CL_DEVICE_EXTENSIONS)
            return Cl().GetDeviceInfo(device, what, size, value, written);
        if (written != nullptr) *written = kName.size() + 1;
        if (value != nullptr) std::memcpy(value, kName.data(), std::min(size, kName.size() + 1));
        return CL_SUCCESS;
    };
    api.CreateCommandQueueWithProperties = [](cl_context context, cl_device_id device,
                                              const cl_bitfield* properties, cl_int* result) {
        asked = properties[2] == CL_QUEUE_PRIORITY_KHR ? properties[3] : 0;
        return Cl().CreateCommandQueue(context, device, properties[1], result);
    };
    const std::shared_ptr<IBackend> backend = detail::OpenClBackend(api, 0, nullptr);
    if (detail::GetClText(api, Device(), CL_DEVICE_VERSION) < "OpenCL 2.0") {
        EXPECT_EQ(GetStreamPriorities(*backend).highest, 0);
        return;
    }
    const Stream high(*backend, {false, 1});
    EXPECT_EQ(asked, CL_QUEUE_PRIORITY_HIGH_KHR);
    const Stream low(*backend, {false, -1});
    EXPECT_EQ(asked, CL_QUEUE_PRIORITY_LOW_KHR);
}

TEST_P(OpenClNeighbours, TheCheckerCatchesAKernelOnMappedMemory) {
    const auto buffer = Memory().AllocateBuffer(64, MemoryType::Shared);
    strict_cl::NoteKernelArgument(buffer->GetCLMem());
    EXPECT_EQ(strict_cl::TakeViolations().empty(), Backend().GetDeviceInfo().sharing.fine_grain);
}

TEST_P(OpenClNeighbours, WrappingLeavesTheReferenceCountWhereItShouldBe) {
    const ClRef<cl_mem> foreign = NewBuffer(Context(), 1024);
    {
        const ExternalCLBufferAdapter borrowed(&Backend(), foreign.get(), 1000);
        EXPECT_TRUE(borrowed.IsValid());
        EXPECT_EQ(borrowed.GetCLMem(), foreign.get());
        EXPECT_EQ(borrowed.GetSize(), 1000U);
        EXPECT_EQ(GPUBuffer::FromCLMem(&Backend(), foreign.get())->GetSize(), 1024U);
        EXPECT_EQ(CountReferences(foreign.get()), 2U);
    }
    EXPECT_EQ(CountReferences(foreign.get()), 1U);
    Cl().RetainMemObject(foreign.get());
    static_cast<void>(ExternalCLBufferAdapter(&Backend(), foreign.get(), 1024, true));
    EXPECT_EQ(CountReferences(foreign.get()), 1U);
    EXPECT_EQ(Memory().GetTotalAllocatedBytes(), 0U);
}

TEST_P(OpenClNeighbours, ABadWrapIsRefusedAndTheCallerKeepsItsReference) {
    const auto refusal = [](IBackend* backend, cl_mem handle, std::size_t size,
                            StreamRef queue = {}) {
        return MessageOf<InvalidArgument>(
            [&] { const ExternalCLBufferAdapter adapter(backend, handle, size, true, queue); });
    };
    const ClRef<cl_mem> foreign = NewBuffer(Context(), 1024);
    EXPECT_THAT(refusal(&Backend(), foreign.get(), 1025), HasSubstr("exceeds the 1024"));
    EXPECT_THAT(refusal(&Backend(), nullptr, 8), HasSubstr("null"));
    EXPECT_THAT(refusal(nullptr, foreign.get(), 8), HasSubstr("null"));
    EXPECT_THAT(refusal(FindSharedBackend("CPU"), foreign.get(), 8),
                HasSubstr("needs an OpenCL backend"));
    EXPECT_THAT(refusal(&Backend(), foreign.get(), 8, NewQueue(NewContext().get()).get()),
                HasSubstr("another context"));
    EXPECT_EQ(CountReferences(foreign.get()), 1U);
}

TEST_P(OpenClNeighbours, AnImageIsNotWrappedAndTheCallerKeepsItsReference) {
    const ClRef<cl_mem> image = NewImage(4, 4);
    if (!image) GTEST_SKIP() << "the device has no images";
    EXPECT_THAT(MessageOf<InvalidArgument>([&] {
                    const ExternalCLBufferAdapter adapter(&Backend(), image.get(), 8, true);
                }),
                HasSubstr("image"));
    EXPECT_EQ(CountReferences(image.get()), 1U);
}

TEST_P(OpenClNeighbours, BuffersThatBarTheHostOrLiveElsewhereStillCopy) {
    const ClRef<cl_context> elsewhere = NewContext();
    const auto ours = Memory().AllocateBuffer(5000);
    for (cl_context context : {Context(), elsewhere.get()}) {
        for (const int flags :
             {0, CL_MEM_HOST_NO_ACCESS, CL_MEM_HOST_READ_ONLY, CL_MEM_HOST_WRITE_ONLY}) {
            const auto foreign = GPUBuffer::FromCLMem(
                &Backend(), NewBuffer(context, 5000, static_cast<cl_mem_flags>(flags)).get());
            ExpectRoundTrip(*foreign);
            EXPECT_TRUE(foreign->CopyToDevice(*ours, 5000));
            EXPECT_TRUE(SameBytes(ReadBytes(*ours), MakeBytes(5000, 5)));
            Fill(*ours, 5000, std::uint8_t{3});
            EXPECT_TRUE(ours->CopyToDevice(*foreign, 5000));
            Bytes column(2);
            Copy(PitchedCopy{column.data(), {}, *foreign, {100}, {1, 2}});
            EXPECT_EQ(column, Bytes(2, 3));
        }
    }
}

TEST_P(OpenClNeighbours, SubBuffersThatOverlapCopyAsMemmoveDoes) {
    const auto whole = Memory().AllocateBuffer(16'384);
    ExpectRoundTrip(*whole);
    const auto part =
        GPUBuffer::FromCLMem(&Backend(), NewPart(whole->GetCLMem(), 4096, 12'288).get());
    Bytes model = MakeBytes(16'384, 5);
    EXPECT_TRUE(whole->CopyToDevice(*part, 12'288));
    std::memmove(&model[4096], model.data(), 12'288);
    EXPECT_TRUE(SameBytes(ReadBytes(*whole), model));
}

TEST_P(OpenClNeighbours, MemoryThatNamedNoQueueIsSafeOnOneThatWeNeverSaw) {
    const ClRef<cl_command_queue> queue = NewQueue(Context());
    for (const bool raw : {false, true}) {
        auto buffer = raw ? nullptr : Memory().AllocateBuffer(kMiB);
        void* const handle = raw ? Memory().Allocate(kMiB) : buffer->GetDevicePointer();
        SetSlowly(tools::KernelArgument::Memory(handle), 256, 1, queue.get());
        Cl().Flush(queue.get());
        raw ? Memory().Free(handle) : buffer.reset();
        const auto next = Memory().AllocateBuffer(kMiB);
        Fill(*next, kMiB, 2U);
        Cl().Finish(queue.get());
        EXPECT_EQ(ReadWords(*next), Words(kMiB / 4, 2));
    }
}

TEST_P(OpenClNeighbours, AHandleThatWasRetainedIsNobodyElses) {
    void* const handle = Memory().Allocate(kMiB);
    ASSERT_EQ(Cl().RetainMemObject(static_cast<cl_mem>(handle)), CL_SUCCESS);
    const ClRef<cl_mem> kept(static_cast<cl_mem>(handle), {Cl().ReleaseMemObject});
    Memory().Free(handle);
    Memory().Synchronize();
    EXPECT_NE(Memory().AllocateBuffer(kMiB)->GetCLMem(), handle);
}

TEST_P(OpenClNeighbours, AnAdapterWorksInOrderOnItsOwnersQueue) {
    const ClRef<cl_command_queue> queue = NewQueue(Context());
    const ClRef<cl_mem> foreign = NewBuffer(Context(), 64);
    ExternalCLBufferAdapter adapter(&Backend(), foreign.get(), 64, false, queue.get());
    SetSlowly(adapter, 16, 4, queue.get());
    EXPECT_EQ(ReadWords(adapter), Words(16, 4));
}

TEST_P(OpenClNeighbours, AHandleIsRecycledOnlyAfterTheWorkOfEveryQueue) {
    const ClRef<cl_command_queue> queue = NewQueue(Context());
    for (const MemoryType type : {MemoryType::Device, MemoryType::Shared}) {
        auto buffer = Memory().AllocateBuffer(1024, type);
        buffer->Unmap();
        SetSlowly(tools::KernelArgument::Memory(buffer->GetCLMem()), 256, 1, queue.get());
        buffer.reset();
        buffer = Memory().AllocateBuffer(1024, type);
        Fill(*buffer, 1024, std::uint32_t{2});
        Cl().Finish(queue.get());
        EXPECT_EQ(ReadWords(*buffer), Words(256, 2));

        buffer.reset();
        Memory().Trim();
        cl_mem for_queue = Memory().AllocateBuffer(1024, type)->GetCLMemFor(queue.get());
        Backend().Synchronize();
        EXPECT_EQ(Memory().AllocateBuffer(1024, type)->GetCLMemFor(queue.get()), for_queue);
    }
}

TEST_P(OpenClNeighbours, ARecycledBlockIsSafeOnAnUnknownQueue) {
    const ClRef<cl_command_queue> unknown = NewQueue(Context());
    SetSlowly(*Memory().AllocateBuffer(64), 16, 1);
    const auto plain = Memory().AllocateBuffer(64);
    SetSlowly(tools::KernelArgument::Memory(plain->GetCLMem()), 16, 2, unknown.get(), 0);
    Stream::Borrow(Backend(), unknown.get()).Synchronize();
    EXPECT_EQ(ReadWords(*plain), Words(16, 2));
}

TEST_P(OpenClNeighbours, ARecycledBlockIsSafeOnAnOutOfOrderQueue) {
    const ClRef<cl_command_queue> loose =
        NewQueue(Context(), CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE);
    if (!loose) GTEST_SKIP() << "the device has no out-of-order queues";
    const Stream stream = Stream::Borrow(Backend(), loose.get());
    SetSlowly(*Memory().AllocateBuffer(64, stream), 16, 1, loose.get());
    const auto recycled = Memory().AllocateBuffer(64, stream);
    SetSlowly(*recycled, 16, 2, loose.get(), 0);
    EXPECT_EQ(ReadWords(*recycled), Words(16, 2));
}

TEST_P(OpenClNeighbours, AnAdoptedContextAndQueueOutliveTheFacade) {
    const ClRef<cl_context> context = NewContext();
    ExpectToOutliveAFacade(context.get(), NewQueue(context.get()).get());
    EXPECT_THROW(static_cast<void>(DrvGPU::CreateFromExternalOpenCL(0, nullptr, nullptr, nullptr)),
                 InvalidArgument);
}

TEST_P(OpenClNeighbours, AnAdoptedOutOfOrderQueueWorksInOrderAndOutlivesTheFacade) {
    const ClRef<cl_context> context = NewContext();
    const ClRef<cl_command_queue> loose =
        NewQueue(context.get(), CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE);
    if (!loose) GTEST_SKIP() << "the device has no out-of-order queues";
    ExpectToOutliveAFacade(context.get(), loose.get());
}

TEST_P(OpenClNeighbours, SynchronizeCoversTheQueuesOfAnotherFacadeInTheContext) {
    const ClRef<cl_command_queue> queue = NewQueue(Context());
    const DrvGPU other = DrvGPU::CreateFromExternalOpenCL(0, Context(), Device(), queue.get());
    GPUBuffer words(&Backend(), 64);
    SetSlowly(words, 16, 5, other.GetBackend().GetNativeQueue());
    Backend().Synchronize();
    EXPECT_EQ(ReadWords(words), Words(16, 5));
}

TEST_P(OpenClNeighbours, OurOwnHandleIsNeverTakenForHostMemory) {
    for (const bool checking : {false, true}) {
        MemoryOptions options;
        options.checking = checking;
        Configure(options);
        const auto device = Memory().AllocateBuffer(64);
        const auto shared = Memory().AllocateBuffer(64, MemoryType::Shared);
        EXPECT_THAT(MessageOf<InvalidArgument>([&] {
                        const ExternalPointerAdapter refused(&Backend(), device->Data(), 64);
                    }),
                    HasSubstr("is Device memory"));
        EXPECT_THROW(Backend().MemcpyDeviceToHost(device->Data(), device->Data(), 8),
                     InvalidArgument);
        EXPECT_THAT(MessageOf<InvalidArgument>(
                        [&] { Backend().MemcpyHostToDevice(shared->Data(), "text", 4); }),
                    HasSubstr("is Shared memory"));
    }
}

TEST_P(OpenClNeighbours, ASharedBufferAndAnAdapterOfItsHandleCopyAsMemmoveDoes) {
    const auto shared = Memory().AllocateBuffer(kMiB, MemoryType::Shared);
    if (!Backend().GetDeviceInfo().sharing.fine_grain) shared->Unmap();
    const auto adapter = GPUBuffer::FromCLMem(&Backend(), shared->GetCLMem());
    Bytes model = MakeBytes(kMiB);
    Copy(*shared, model.data(), kMiB);
    Copy({*adapter, 100}, *shared, kMiB - 100);
    std::memmove(&model[100], model.data(), kMiB - 100);
    CopyAsync({*shared, 7}, *adapter, kMiB - 7).Wait();
    std::memmove(&model[7], model.data(), kMiB - 7);
    EXPECT_TRUE(SameBytes(ReadBytes(*shared), model));
}

// A stream in the place of `take_ownership` would otherwise be taken for true.
static_assert(
    std::is_constructible_v<ExternalCLBufferAdapter, IBackend*, cl_mem, std::size_t, bool>);
static_assert(!std::is_constructible_v<ExternalCLBufferAdapter, IBackend*, cl_mem, std::size_t,
                                       cl_command_queue>);
static_assert(
    std::is_constructible_v<ExternalCUDABufferAdapter, IBackend*, void*, std::size_t, bool>);
static_assert(!std::is_constructible_v<ExternalCUDABufferAdapter, IBackend*, void*, std::size_t,
                                       CUstream_st*>);

TEST_P(OpenClNeighbours, BuffersOfEveryTypeCopyToAndFromImages) {
    const ClRef<cl_mem> image = NewImage(16, 8);
    if (!image) GTEST_SKIP() << "the device has no images";
    for (const MemoryType type : Types()) {
        const auto pixels = Memory().AllocateBuffer(512, type);
        Bytes model = MakeBytes(512, static_cast<unsigned>(type));
        Copy(*pixels, model.data(), model.size());
        if (type == MemoryType::Unified) pixels->Unmap();
        EXPECT_EQ(CopyToImage(image.get(), *pixels), 512U);
        // Two pixels from the last row, to an odd place in the buffer.
        EXPECT_EQ(CopyFromImage(*pixels, image.get(), {{{3, 7, 0}, {2, 0, 0}}, 1}), 8U);
        std::memcpy(&model[1], &model[(7 * 64) + 12], 8);
        EXPECT_THROW(CopyFromImage(*pixels, image.get(), {{{3, 7, 0}, {2, 2, 0}}}),
                     InvalidArgument);
        EXPECT_THROW(CopyFromImage(*pixels, image.get(), {{}, 1}), InvalidArgument);
        EXPECT_THROW(CopyFromImage(*pixels, NewBuffer(Context(), 512).get()), InvalidArgument);
        EXPECT_TRUE(SameBytes(ReadBytes(*pixels), model)) << ToString(type);
    }
}

TEST_P(OpenClNeighbours, SubBuffersTakePartInCopiesOfBoxes) {
    const auto first = WrapNewPart(4096);
    const auto second = WrapNewPart(8192);
    const Bytes data = MakeBytes(512);
    Copy(*first, data.data(), data.size());
    for (const std::size_t column : {0U, 32U})
        Copy(PitchedCopy{{*second, column}, {64}, {*first, column}, {64}, {32, 8}});
    EXPECT_TRUE(SameBytes(ReadBytes(*second), data));
}

TEST_P(OpenClNeighbours, SubBuffersCopyToAndFromImages) {
    const ClRef<cl_mem> image = NewImage(16, 8);
    if (!image) GTEST_SKIP() << "the device has no images";
    const auto first = WrapNewPart(4096);
    const auto second = WrapNewPart(8192);
    const Bytes data = MakeBytes(512);
    Copy(*first, data.data(), data.size());
    Fill(*second, 512, std::uint8_t{0});
    CopyToImage(image.get(), *first);
    CopyFromImage(*second, image.get());
    EXPECT_TRUE(SameBytes(ReadBytes(*second), data));
}

TEST_P(OpenClNeighbours, AReadOnlyBufferOnlyCopiesToAnImage) {
    const ClRef<cl_mem> image = NewImage(16, 8);
    if (!image) GTEST_SKIP() << "the device has no images";
    const auto pixels = Memory().AllocateBuffer(512);
    detail::GetStorage(*pixels)->MarkReadOnly();
    EXPECT_EQ(CopyToImage(image.get(), *pixels), 512U);
    EXPECT_THAT(MessageOf<InvalidArgument>([&] { CopyFromImage(*pixels, image.get()); }),
                HasSubstr("read-only"));
}

TEST_P(OpenClNeighbours, AnImageThatBarsTheHostStillCopies) {
    const ClRef<cl_mem> image = NewImage(16, 8, CL_MEM_HOST_NO_ACCESS);
    if (!image) GTEST_SKIP() << "the device has no images";
    const auto pixels = Memory().AllocateBuffer(512, MemoryType::Host);
    const Bytes data = MakeBytes(512);
    Copy(*pixels, data.data(), data.size());
    CopyToImage(image.get(), *pixels);
    Fill(*pixels, 512, std::uint8_t{0});
    CopyFromImage(*pixels, image.get());
    EXPECT_TRUE(SameBytes(ReadBytes(*pixels), data));
}

TEST_P(OpenClNeighbours, AFailureAtFirstUseIsOutOfMemoryAtAllocation) {
    FaultPlan::Get().Arm(0, CL_MEM_OBJECT_ALLOCATION_FAILURE, "clEnqueueFillBuffer", SIZE_MAX);
    const std::size_t buffers = strict_cl::CountBuffers();
    EXPECT_THAT(MessageOf<OutOfMemory>([&] { return Memory().AllocateBuffer(kMiB); }),
                HasSubstr("CL_MEM_OBJECT_ALLOCATION_FAILURE"));
    EXPECT_EQ(strict_cl::CountBuffers(), buffers);
    EXPECT_EQ(Memory().GetReservedMemory(), 0U);
    FaultPlan::Get().Disarm();
    ExpectRoundTrip(*Memory().AllocateBuffer(kMiB));
}

}  // namespace
}  // namespace drv_gpu_lib::test

#else

#include <gtest/gtest.h>

TEST(OpenClBackend, NeedsItsHeaders) {
    GTEST_SKIP() << "this build has no OpenCL headers";
}

#endif
