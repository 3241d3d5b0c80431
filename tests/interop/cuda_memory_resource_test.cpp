#include "tests/support/framework_test.hpp"
#include "tests/support/test_graphs.hpp"

#if defined(DRVGPU_HAS_CUDA) && __has_include(<cuda/memory_resource>)

#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#include "DrvGPU/interop/cuda_memory_resource.hpp"

namespace drv_gpu_lib::test {
namespace {

/// Calls the resource as a library would, through CCCL's type-erased reference.
class CudaResource : public FrameworkTest {
protected:
#if CCCL_VERSION >= 3001000
    using Reference = cuda::mr::resource_ref<cuda::mr::device_accessible>;
    [[nodiscard]] void* Allocate(std::size_t bytes, cudaStream_t stream,
                                 std::size_t alignment = 256) {
        CudaMemoryResource resource(Memory());
        return Reference(resource).allocate(stream, bytes, alignment);
    }
    void Free(void* block, std::size_t bytes, cudaStream_t stream, std::size_t alignment = 256) {
        CudaMemoryResource resource(Memory());
        Reference(resource).deallocate(stream, block, bytes, alignment);
    }
#else
    using Reference = cuda::mr::async_resource_ref<cuda::mr::device_accessible>;
    [[nodiscard]] void* Allocate(std::size_t bytes, cudaStream_t stream,
                                 std::size_t alignment = 256) {
        CudaMemoryResource resource(Memory());
        return Reference(resource).allocate_async(bytes, alignment, stream);
    }
    void Free(void* block, std::size_t bytes, cudaStream_t stream, std::size_t alignment = 256) {
        CudaMemoryResource resource(Memory());
        Reference(resource).deallocate_async(block, bytes, alignment, stream);
    }
#endif
};
DRVGPU_RUN_ON(CudaResource, "FakeCUDA");

TEST_P(CudaResource, GivesAlignedBlocksOfThePool) {
    cudaStream_t stream = NewStream();
    void* const first = Allocate(100, stream);
    void* const aligned = Allocate(100, stream, 64 * kKiB);
    EXPECT_EQ(fake::ToNumber(aligned) % (64 * kKiB), 0U);
    EXPECT_TRUE(Memory().Owns(aligned));
    Free(first, 100, stream);
    Free(aligned, 100, stream, 64 * kKiB);
    EXPECT_EQ(Memory().GetAllocationCount(), 0U);
}

TEST_P(CudaResource, ReusesABlockOnAnotherStreamAfterItsLastKernel) {
    SetBudget(kBlock);
    cudaStream_t first = NewStream();
    cudaStream_t second = NewStream();
    void* const old = Allocate(kBlock, first);
    Write(old, 1, first);
    Free(old, kBlock, first);
    void* const block = Allocate(kBlock, second);
    ExpectSafeToUse(block, second);
    Free(block, kBlock, second);
}

TEST_P(CudaResource, FreesInOrderOnTheStreamThatTheFreeNames) {
    SetBudget(kBlock);
    cudaStream_t first = NewStream();
    cudaStream_t second = NewStream();
    void* const old = Allocate(kBlock, first);
    Finish(first);
    Write(old, 1, second);
    Free(old, kBlock, second);
    void* const block = Allocate(kBlock, first);
    ExpectSafeToUse(block, first);
    Free(block, kBlock, first);
}

TEST_P(CudaResource, GivesASynchronousBlockThatAnyStreamMayUseAtOnce) {
    SetBudget(kBlock);
    CudaMemoryResource resource(Memory());
    void* const old = resource.allocate_sync(kBlock);
    Write(old, 1, nullptr);
    resource.deallocate_sync(old, kBlock);
    void* const block = resource.allocate_sync(kBlock);
    ExpectSafeToUse(block, NewStream());
    resource.deallocate_sync(block, kBlock);
}

TEST_P(CudaResource, HasItsFreedBlocksTrimmedAfterTheirKernels) {
    cudaStream_t stream = NewStream();
    void* const block = Allocate(kBlock, stream);
    Write(block, 1, stream);
    Free(block, kBlock, stream);
    EXPECT_GE(Memory().Trim(), kBlock);
    EXPECT_EQ(Memory().GetReservedMemory(), 0U);
}

TEST_P(CudaResource, AllocatesInACaptureFromAPool) {
    if (Backend().Find<IGraphOrder>() == nullptr) GTEST_SKIP() << "the backend has no graphs";
    MemoryPool pool(Memory());
    CudaMemoryResource resource(pool);
    cudaStream_t stream = NewStream();
    EXPECT_TRUE(CaptureGraph(Backend(), stream, [&] {
        void* const first = resource.allocate(stream, kBlock);
        FillAsync(DevicePointer{Backend(), first}, kBlock, 0, stream);
        resource.deallocate(stream, first, kBlock);
        EXPECT_EQ(resource.allocate(stream, kBlock), first);
        EXPECT_TRUE(pool.Owns(first));
        resource.deallocate(stream, first, kBlock);
    }));
}

TEST_P(CudaResource, ThrowsBadAllocAtExhaustionAndGoesOn) {
    SetBudget(kBlock);
    cudaStream_t stream = NewStream();
    void* const held = Allocate(kBlock, stream);
    EXPECT_THROW(static_cast<void>(Allocate(kBlock, stream)), std::bad_alloc);
    EXPECT_THROW(static_cast<void>(CudaMemoryResource(Memory()).allocate_sync(kBlock)),
                 std::bad_alloc);
    Free(held, kBlock, stream);
    void* const block = Allocate(kBlock, stream);
    ExpectSafeToUse(block, stream);
    Free(block, kBlock, stream);
}

}  // namespace
}  // namespace drv_gpu_lib::test

#else

TEST(CudaResource, NeedsItsHeaders) {
    GTEST_SKIP() << "this build has no <cuda/memory_resource>";
}

#endif
