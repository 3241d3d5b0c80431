// CUDA, cuda::mr and Thrust, apart from the rest because CUDA's and HIP's headers do not mix. The
// allocators only pass pointers on, so they run on every backend.

#include "check.hpp"

#ifdef WITH_CUDA

#include <type_traits>

#include "DrvGPU/interop/cuda.hpp"
#include "DrvGPU/interop/cuda_memory_resource.hpp"
#include "DrvGPU/interop/thrust.hpp"

namespace api {
namespace {

void UseHandles(IBackend& backend) {
    const Stream stream(backend);
    static_assert(std::is_same_v<decltype(GetCudaContext(backend)), CUcontext>);
    if (backend.GetType() != BackendType::CUDA) {
        CHECK_THROWS(InvalidArgument, GetCudaContext(backend));
        CHECK_THROWS(InvalidArgument, GetCudaStream(backend));
        CHECK_THROWS(InvalidArgument, GetCudaStream(stream));
        return;
    }
    CHECK(GetCudaContext(backend) == backend.GetNativeContext());
    CHECK(GetCudaStream(backend) == CU_STREAM_LEGACY &&
          GetCudaStream(stream) == stream.GetNative());
}

void UseResource(MemoryManager& memory) {
    const Stream stream(memory.GetBackend());
    const cuda::stream_ref ref(stream.GetNative<cudaStream_t>());
    CudaMemoryResource resource(memory);
    MemoryManager other(&memory.GetBackend());
    CHECK(resource == CudaMemoryResource(memory) && resource != CudaMemoryResource(other));
    get_property(resource, cuda::mr::device_accessible{});
    void* const blocks[] = {resource.allocate(ref, 10),
                            resource.allocate(ref, 10, 512),
                            resource.allocate_async(10, 512, ref),
                            resource.allocate_sync(10),
                            resource.allocate_sync(10, 512),
                            resource.allocate(10),
                            resource.allocate(10, 512)};
    CHECK(memory.GetCurrentMemoryUsage() == 70);
    resource.deallocate(ref, blocks[0], 10);
    resource.deallocate(ref, blocks[1], 10, 512);
    resource.deallocate_async(blocks[2], 10, 512, ref);
    resource.deallocate_sync(blocks[3], 10);
    resource.deallocate_sync(blocks[4], 10, 512);
    resource.deallocate(blocks[5], 10);
    resource.deallocate(blocks[6], 10, 512);
    CHECK(memory.GetCurrentMemoryUsage() == 0);
    memory.Synchronize();
}

void UseThrust(MemoryManager& memory) {
    const Stream stream(memory.GetBackend());
    for (const ThrustScratch& scratch : {ThrustScratch(memory), ThrustScratch(memory, stream)}) {
        ThrustScratch::value_type* const block = scratch.allocate(10);
        CHECK(memory.Owns(block));
        scratch.deallocate(block, 10);
    }
    using Allocator = ThrustAllocator<int>;
    static_assert(Allocator::propagate_on_container_move_assignment::value);
    static_assert(Allocator::propagate_on_container_swap::value &&
                  !Allocator::is_always_equal::value);
    const Allocator::rebind<char>::other chars = memory;
    Allocator ints(chars);
    CHECK(ints.GetManager() == &memory && ints == Allocator(memory) &&
          !(ints != Allocator(memory)));
    if (memory.GetBackend().GetType() == BackendType::OPENCL) return;  // It has no stream 0.
    const Allocator::pointer block = ints.allocate(10);
    CHECK(memory.Owns(block.get()) && memory.GetCurrentMemoryUsage() == 10 * sizeof(int));
    ints.deallocate(block, 10);
    CHECK(memory.GetCurrentMemoryUsage() == 0);
}

}  // namespace

void UseCuda(IBackend& backend) {
    UseHandles(backend);
    MemoryManager memory(&backend);
    UseResource(memory);
    UseThrust(memory);
}

}  // namespace api

#else

void api::UseCuda(IBackend& /*backend*/) {}

#endif
