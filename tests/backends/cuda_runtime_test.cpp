// The library beside an application that uses the CUDA runtime. On HIP's NVIDIA platform, HIP's
// calls are these same ones.

#ifdef DRVGPU_HAS_CUDA

#include <cuda_runtime_api.h>

#include <chrono>
#include <future>
#include <thread>

#include "DrvGPU/interop/device_guard.hpp"
#include "backends/cuda/api.hpp"
#include "src/system/shared_library.hpp"
#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

using RuntimeStream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;

RuntimeStream NewRuntimeStream(unsigned flags = cudaStreamNonBlocking) {
    cudaStream_t stream = nullptr;
    EXPECT_EQ(cudaStreamCreateWithFlags(&stream, flags), cudaSuccess);
    return {stream, cudaStreamDestroy};
}

class CudaNeighbours : public DeviceTest {
protected:
    void SetUp() override {
        DeviceTest::SetUp();
        if (IsSkipped() || HasFatalFailure()) return;
        if (Backend().GetDeviceInfo().vendor != "NVIDIA")
            GTEST_SKIP() << "it needs the CUDA runtime";
    }
};
INSTANTIATE_TEST_SUITE_P(, CudaNeighbours, ::testing::Values("CUDA", "HIP"),
                         [](const auto& target) { return target.param; });

TEST_P(CudaNeighbours, TheRuntimeSeesAStreamsPriorityInItsOwnSign) {
    int least = 0;
    int greatest = 0;
    ASSERT_EQ(cudaDeviceGetStreamPriorityRange(&least, &greatest), cudaSuccess);
    const Stream urgent(Backend(), {false, GetStreamPriorities(Backend()).highest});
    int priority = least;
    EXPECT_EQ(cudaStreamGetPriority(urgent.GetNative<cudaStream_t>(), &priority), cudaSuccess);
    EXPECT_EQ(priority, greatest);
    EXPECT_LT(greatest, least);
}

TEST_P(CudaNeighbours, TheDriverTellsTheKindAndExtentOfForeignPointers) {
    void* device = nullptr;
    void* pinned = nullptr;
    void* managed = nullptr;
    ASSERT_EQ(cudaMalloc(&device, 4096), cudaSuccess);
    ASSERT_EQ(cudaMallocHost(&pinned, 4096), cudaSuccess);
    ASSERT_EQ(cudaMallocManaged(&managed, 4096), cudaSuccess);
    const Bytes data = MakeBytes(4000);
    for (const auto& [pointer, type] : {std::pair{device, MemoryType::Device},
                                        {pinned, MemoryType::Shared},
                                        {managed, MemoryType::Unified}}) {
        SCOPED_TRACE(ToString(type));
        void* const inside = static_cast<char*>(pointer) + 96;
        const auto wrap = [&](void* at, std::size_t size, ExternalOptions options = {}) {
            return std::make_unique<ExternalPointerAdapter>(&Backend(), at, size,
                                                            std::move(options));
        };
        const auto adapter = wrap(inside, 4000);
        EXPECT_EQ(adapter->GetType(), type);
        EXPECT_TRUE(adapter->CopyFromHost(data.data(), data.size()));
        Bytes back(4000);
        EXPECT_EQ(cudaMemcpy(back.data(), inside, 4000, cudaMemcpyDefault), cudaSuccess);
        EXPECT_TRUE(SameBytes(back, data));
        EXPECT_THAT(MessageOf<InvalidArgument>([&] { wrap(inside, 4001); }),
                    HasSubstr("exceeds the 4000"));
        EXPECT_THAT(
            MessageOf<InvalidArgument>([&] { wrap(inside, 8, {{}, MemoryType::Host, false, {}}); }),
            HasSubstr("not Host"));
        EXPECT_THAT(MessageOf<InvalidArgument>([&] { wrap(inside, 8, {{}, {}, true, {}}); }),
                    HasSubstr("not the start"));

        wrap(pointer, 4096, {{}, {}, true, {}});
        Backend().Synchronize();
        cudaPointerAttributes attributes{};
        EXPECT_EQ(cudaPointerGetAttributes(&attributes, pointer), cudaSuccess);
        EXPECT_EQ(attributes.type, cudaMemoryTypeUnregistered);
    }
}

TEST_P(CudaNeighbours, VendorAdaptersAndRawFreeTakeTheVendorsPointers) {
    void* pointer = nullptr;
    ASSERT_EQ(cudaMalloc(&pointer, 64), cudaSuccess);
    const RuntimeStream stream = NewRuntimeStream();
    SetSlowly(tools::KernelArgument::Memory(pointer), 16, 3, stream.get());
    if (GetParam() == "CUDA") {
        ExternalCUDABufferAdapter adapter(&Backend(), pointer, 64, false, stream.get());
        EXPECT_EQ(ReadWords(adapter), Words(16, 3));
        EXPECT_THROW(ExternalHIPBufferAdapter(&Backend(), pointer, 64), InvalidArgument);
    } else {
        ExternalHIPBufferAdapter adapter(&Backend(), pointer, 64, false, stream.get());
        EXPECT_EQ(ReadWords(adapter), Words(16, 3));
    }
    Backend().Free(pointer);
    Backend().Free(pointer);
    EXPECT_THAT(Errors().TakeOne(), HasSubstr("not the start of a live allocation"));
}

TEST_P(CudaNeighbours, AnAdoptedStreamIsTheDefaultAndOutlivesTheFacade) {
    const RuntimeStream stream = NewRuntimeStream();
    {
        const DrvGPU gpu = GetParam() == "CUDA" ? DrvGPU::CreateFromExternalCUDA(0, stream.get())
                                                : DrvGPU::CreateFromExternalROCm(0, stream.get());
        const auto buffer = gpu.GetMemoryManager().AllocateBuffer(64);
        SetSlowly(*buffer, 16, 3, stream.get());
        EXPECT_EQ(ReadWords(*buffer), Words(16, 3));
    }
    EXPECT_EQ(cudaStreamSynchronize(stream.get()), cudaSuccess);
    EXPECT_THROW(static_cast<void>(
                     AdoptBackend(Backend().GetType(), 0, {nullptr, nullptr, cudaStreamPerThread})),
                 InvalidArgument);
}

TEST_P(CudaNeighbours, TwoThreadsOnThePerThreadHandleShareNoBusyBlock) {
    const Stream borrowed = Stream::Borrow(Backend(), cudaStreamPerThread);
    for (const StreamRef stream : {StreamRef(cudaStreamPerThread), StreamRef(borrowed)}) {
        std::promise<void> freed;
        std::promise<void> checked;
        std::thread first([&] {
            void* const block = Memory().Allocate(1024, stream);
            SetSlowly(tools::KernelArgument::Memory(block), 256, 1, cudaStreamPerThread);
            Memory().Free(block, stream);
            freed.set_value();
            checked.get_future().wait();
        });
        freed.get_future().wait();
        const auto buffer = Memory().AllocateBuffer(1024, stream);
        Fill(*buffer, 1024, std::uint32_t{2});
        Backend().Synchronize();
        EXPECT_EQ(ReadWords(*buffer), Words(256, 2));
        checked.set_value();
        first.join();
    }
}

TEST_P(CudaNeighbours, ABatchOnTheLegacyStreamComesBetweenTheKernelsOfABlockingOne) {
    const RuntimeStream blocking = NewRuntimeStream(cudaStreamDefault);
    const auto words = Memory().AllocateBuffer(128, {MemoryType::Device, {}, MemoryFlags::Zeroed});
    std::vector<CopyItem> items;
    for (std::size_t at = 0; at < 64; at += 4)
        items.push_back({{*words, 64 + at}, {*words, at}, 4});
    SetSlowly(*words, 16, 7, blocking.get());
    CopyBatchAsync(items);
    Add(*words, 32, 1, blocking.get());
    Backend().Synchronize();
    EXPECT_EQ(ReadWords(*words), Words(32, 8));
}

TEST_P(CudaNeighbours, RealExhaustionLeavesNoErrorBehindAndTrimMakesRoom) {
    const std::size_t most = Backend().GetFreeMemory().value_or(0) / 4 * 3;
    void* const block = Memory().Allocate(most);
    EXPECT_THAT(MessageOf<OutOfMemory>([&] { return Memory().Allocate(most / 3 + (most / 40)); }),
                HasSubstr("free on the device"));
    EXPECT_THROW(static_cast<void>(Backend().Allocate(most)), OutOfMemory);
    EXPECT_EQ(cudaGetLastError(), cudaSuccess);
    Memory().Free(block);
    EXPECT_GE(Memory().GetAvailableMemory(), most);
    Memory().Trim();
    void* theirs = nullptr;
    EXPECT_EQ(cudaMalloc(&theirs, most), cudaSuccess);
    EXPECT_EQ(cudaFree(theirs), cudaSuccess);

    Stall(nullptr, 10);
    Backend().Free(Backend().Allocate(most));
    EXPECT_NO_THROW(Memory().Free(Memory().Allocate(most)));
}

TEST_P(CudaNeighbours, ARecycledUnifiedBlockCarriesNoOldAdvice) {
    const auto get = [](const void* pointer, cudaMemRangeAttribute attribute) {
        int value = 0;
        EXPECT_EQ(cudaMemRangeGetAttribute(&value, sizeof value, attribute, pointer, 64),
                  cudaSuccess);
        return value;
    };
    auto buffer = Memory().AllocateBuffer(64, MemoryType::Unified);
    const auto neighbour = Memory().AllocateBuffer(64, MemoryType::Unified);
    const void* const address = buffer->Data();
    ASSERT_TRUE(Prefetch(*buffer, Location::Device));
    ASSERT_TRUE(Advise(*buffer, Advice::ReadMostly));
    ASSERT_TRUE(Advise(*buffer, Advice::PreferredLocation, Location::Host));
    EXPECT_EQ(get(address, cudaMemRangeAttributeLastPrefetchLocation), 0);
    EXPECT_EQ(get(address, cudaMemRangeAttributeReadMostly), 1);
    EXPECT_EQ(get(address, cudaMemRangeAttributePreferredLocation), cudaCpuDeviceId);
    EXPECT_EQ(get(neighbour->Data(), cudaMemRangeAttributeReadMostly), 0);
    buffer.reset();
    EXPECT_EQ(get(address, cudaMemRangeAttributeReadMostly), 0);
    EXPECT_EQ(get(address, cudaMemRangeAttributePreferredLocation), cudaInvalidDeviceId);
}

TEST_P(CudaNeighbours, ADedicatedBlockCanBeSharedByIpc) {
    void* const block = Memory().Allocate(2 * kMiB, MemoryFlags::Dedicated);
    cudaIpcMemHandle_t handle{};
    EXPECT_EQ(cudaIpcGetMemHandle(&handle, block), cudaSuccess);
    Memory().Free(block);
}

class CudaGraphs : public CudaNeighbours {};
INSTANTIATE_TEST_SUITE_P(, CudaGraphs, ::testing::Values("CUDA", "HIP"),
                         [](const auto& target) { return target.param; });

TEST_P(CudaGraphs, AFreshThreadIsLeftWithNoContext) {
    if (GetParam() == "HIP") GTEST_SKIP() << "HIP has a current device, and no contexts";
    std::thread([&] {
        const Stream stream(Backend());
        const auto buffer = Memory().AllocateBuffer(64, stream);
        Fill(*buffer, 64, std::uint32_t{1});
        EXPECT_EQ(ReadWords(*buffer), Words(16, 1));
        CUcontext current = nullptr;
        EXPECT_EQ(detail::LoadCudaApi().CtxGetCurrent(&current), CUDA_SUCCESS);
        EXPECT_EQ(current, nullptr);
    }).join();
}

TEST_P(CudaGraphs, ABufferDroppedDuringACaptureLivesAsLongAsTheGraph) {
    for (const unsigned flags : {cudaStreamNonBlocking, cudaStreamDefault}) {
        const RuntimeStream native = NewRuntimeStream(flags);
        const Stream borrowed = Stream::Borrow(Backend(), native.get());
        for (const StreamRef stream : {StreamRef(borrowed), StreamRef(native.get())}) {
            auto captured =
                Memory().AllocateBuffer(1024, {MemoryType::Device, {}, MemoryFlags::Zeroed});
            const auto result = Memory().AllocateBuffer(1024, {MemoryType::Shared, stream});
            Add(*captured, 256, 0);
            Backend().Synchronize();

            ASSERT_EQ(cudaStreamBeginCapture(native.get(), cudaStreamCaptureModeGlobal),
                      cudaSuccess);
            Add(tools::KernelArgument::Memory(captured->Data(stream)), 256, 1, native.get());
            CopyAsync(*result, *captured, 1024, stream);
            captured.reset();
            cudaGraph_t graph = nullptr;
            cudaGraphExec_t instance = nullptr;
            ASSERT_EQ(cudaStreamEndCapture(native.get(), &graph), cudaSuccess);
            ASSERT_EQ(cudaGraphInstantiateWithFlags(&instance, graph, 0), cudaSuccess);
            ASSERT_EQ(cudaGraphDestroy(graph), cudaSuccess);

            Memory().Trim();
            const auto later =
                Memory().AllocateBuffer(1024, {MemoryType::Device, {}, MemoryFlags::Zeroed});
            for (int i = 0; i < 3; ++i)
                ASSERT_EQ(cudaGraphLaunch(instance, native.get()), cudaSuccess);
            EXPECT_EQ(ReadWords(*result), Words(256, 3));
            EXPECT_EQ(ReadWords(*later), Words(256, 0));
            EXPECT_EQ(Memory().GetAllocationCount(), 3U);
            ASSERT_EQ(cudaGraphExecDestroy(instance), cudaSuccess);
            for (int i = 0; i < 1000 && Memory().GetAllocationCount() != 2; ++i) {
                std::this_thread::sleep_for(std::chrono::milliseconds(2));
            }
            EXPECT_EQ(Memory().GetAllocationCount(), 2U);
        }
    }
}

TEST_P(CudaGraphs, NothingWeDoBreaksACapture) {
    for (const unsigned flags : {cudaStreamNonBlocking, cudaStreamDefault}) {
        const RuntimeStream native = NewRuntimeStream(flags);
        const Stream capturing = Stream::Borrow(Backend(), native.get(), kLasting);
        const Stream other(Backend());
        const auto buffer = Memory().AllocateBuffer(1024, capturing);
        void* const on_stream = Memory().Allocate(4 * kMiB, capturing);
        void* const on_handle = Memory().Allocate(4 * kMiB, native.get());
        Memory().Free(Memory().Allocate(4 * kMiB));
        Bytes host(1024);

        ASSERT_EQ(cudaStreamBeginCapture(native.get(), cudaStreamCaptureModeGlobal), cudaSuccess);
        for (const StreamRef stream : {StreamRef(capturing), StreamRef(native.get())}) {
            Memory().Free(Memory().Allocate(8, stream), stream);
            EXPECT_THROW(CopyAsync(*buffer, host.data(), 1024, stream), InvalidArgument);
        }
        EXPECT_FALSE(buffer->CopyFromHost(host.data(), 1024));
        EXPECT_THAT(Errors().TakeOne(), HasSubstr("capture"));
        EXPECT_THROW(buffer->Wait(), InvalidArgument);
        EXPECT_FALSE(buffer->IsReady());
        EXPECT_THROW(Backend().Synchronize(), InvalidArgument);
        Memory().Free(on_stream);
        Memory().Free(on_handle);
        const Bytes data = MakeBytes(8 * kMiB);
        std::async(std::launch::async, [&] {
            for (const MemoryType type : Types()) {
                const auto elsewhere = Memory().AllocateBuffer(data.size(), {type, other});
                Copy(*elsewhere, data.data(), data.size());
                EXPECT_TRUE(SameBytes(ReadBytes(*elsewhere), data));
            }
        }).get();
        Memory().Trim();
        cudaGraph_t graph = nullptr;
        EXPECT_EQ(cudaStreamEndCapture(native.get(), &graph), cudaSuccess);
        EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
        Backend().Synchronize();
    }
}

#if CUDA_VERSION >= 12050
TEST_P(CudaNeighbours, AGreenContextsStreamUsesThePrimaryContextsMemory) {
    const detail::SharedLibrary cuda({"libcuda.so.1"});
    const auto find = [&](auto* function, const char* symbol) {
        cuda.Bind(function, symbol);
        return function;
    };
#define DRVGPU_CU(name) find(static_cast<decltype(&(name))>(nullptr), DRVGPU_SYMBOL_OF(name))
    const DeviceGuard current(Backend());
    CUdevResource all{};
    CUdevResource share{};
    unsigned groups = 1;
    CUdevResourceDesc description = nullptr;
    CUgreenCtx green = nullptr;
    CUstream handle = nullptr;
    ASSERT_EQ(DRVGPU_CU(cuDeviceGetDevResource)(0, &all, CU_DEV_RESOURCE_TYPE_SM), CUDA_SUCCESS);
    ASSERT_EQ(DRVGPU_CU(cuDevSmResourceSplitByCount)(&share, &groups, &all, nullptr, 0, 8),
              CUDA_SUCCESS);
    ASSERT_EQ(DRVGPU_CU(cuDevResourceGenerateDesc)(&description, &share, 1), CUDA_SUCCESS);
    ASSERT_EQ(DRVGPU_CU(cuGreenCtxCreate)(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM),
              CUDA_SUCCESS);
    ASSERT_EQ(DRVGPU_CU(cuGreenCtxStreamCreate)(&handle, green, CU_STREAM_NON_BLOCKING, 0),
              CUDA_SUCCESS);
    {
        const Stream borrowed = Stream::Borrow(Backend(), handle);
        for (const StreamRef stream : {StreamRef(handle), StreamRef(borrowed)}) {
            const auto buffer = Memory().AllocateBuffer(64, stream);
            SetSlowly(*buffer, 16, 7, handle);
            EXPECT_EQ(ReadWords(*buffer), Words(16, 7));
        }
        // A wait for the whole device covers the green context.
        Stall(handle);
        Backend().Synchronize();
        EXPECT_EQ(cudaStreamQuery(handle), cudaSuccess);
    }
    EXPECT_EQ(cudaStreamDestroy(handle), cudaSuccess);
    EXPECT_EQ(DRVGPU_CU(cuGreenCtxDestroy)(green), CUDA_SUCCESS);
#undef DRVGPU_CU
}
#endif

}  // namespace
}  // namespace drv_gpu_lib::test

#else

#include <gtest/gtest.h>

TEST(CudaRuntimeApi, NeedsItsHeaders) {
    GTEST_SKIP() << "this build has no CUDA toolkit";
}

#endif
