// Each door is called as an application would call it. This file is compiled alone, so that the
// compiler inlines the library here as freely as it does version 0.1 in its own file.

#include "benchmarks/contenders.hpp"

#include "benchmarks/native_streams.hpp"
#include "benchmarks/peers.hpp"
#include "benchmarks/version_0_1.hpp"

#ifdef DRVGPU_CUDA_PEERS
#include "DrvGPU/interop/cuda_memory_resource.hpp"
#endif

namespace drv_gpu_lib::benchmarks {
namespace {

using tools::ManagerAllocator;
using tools::StreamHandle;

/// With no stream, the pointer is taken, as it is for a kernel.
enum class On : std::uint8_t { GivenStream, NoStream };

template <On Which>
class SharedBufferDoor final : public ManagerAllocator<SharedBufferAllocator> {
public:
    using ManagerAllocator::ManagerAllocator;

    Block Allocate(std::size_t bytes, const Stream& stream) override {
        if constexpr (Which == On::GivenStream) return GetManager().AllocateBuffer(bytes, stream);
        Block buffer = GetManager().AllocateBuffer(bytes);
        static_cast<void>(buffer->GetDevicePointer());
        return buffer;
    }
    void Free(Block& buffer, std::size_t /*bytes*/, const Stream& /*stream*/) override {
        buffer.reset();
    }
};

template <On Which>
class TypedBufferDoor final : public ManagerAllocator<TypedBufferAllocator> {
public:
    using ManagerAllocator::ManagerAllocator;

    Block Allocate(std::size_t bytes, const Stream& stream) override {
        const std::size_t count = (bytes + sizeof(float) - 1) / sizeof(float);
        if constexpr (Which == On::NoStream) {
            Block buffer(GetManager(), count);
            static_cast<void>(buffer->GetDevicePointer());
            return buffer;
        }
        return {GetManager(), count, AllocationOptions{MemoryType::Device, stream}};
    }
    void Free(Block& buffer, std::size_t /*bytes*/, const Stream& /*stream*/) override {
        buffer = Block();
    }
};

class MemoryPoolDoor final : public ManagerAllocator<tools::Allocator> {
public:
    using ManagerAllocator::ManagerAllocator;

    void* Allocate(std::size_t bytes, const Stream& stream) override {
        return pool_.Allocate(bytes, stream);
    }
    void Free(void* pointer, std::size_t /*bytes*/, const Stream& stream) override {
        pool_.Free(pointer, stream);
    }

private:
    MemoryPool pool_{GetManager()};
};

class BareHandleDoor final : public ManagerAllocator<tools::HandleAllocator> {
public:
    using ManagerAllocator::ManagerAllocator;

    void* Allocate(std::size_t bytes, const StreamHandle& stream) override {
        return GetManager().Allocate(bytes, StreamRef::FromNative(stream.Get()));
    }
    void Free(void* pointer, std::size_t /*bytes*/, const StreamHandle& stream) override {
        GetManager().Free(pointer, StreamRef::FromNative(stream.Get()));
    }
};

#ifdef DRVGPU_CUDA_PEERS
/// Called on its own type, as RMM's resources are.
class CudaResourceDoor final : public ManagerAllocator<tools::HandleAllocator> {
public:
    using ManagerAllocator::ManagerAllocator;

    void* Allocate(std::size_t bytes, const StreamHandle& stream) override {
        return resource_.allocate(static_cast<cudaStream_t>(stream.Get()), bytes);
    }
    void Free(void* pointer, std::size_t bytes, const StreamHandle& stream) override {
        resource_.deallocate(static_cast<cudaStream_t>(stream.Get()), pointer, bytes);
    }

private:
    CudaMemoryResource resource_{GetManager()};
};
#endif

template <typename Door>
auto DoorMaker(IBackend& backend) {
    return [&backend] { return std::make_unique<Door>(backend); };
}

std::vector<Contender<tools::Allocator>> ListPeers(IBackend& backend) {
    std::vector<Contender<tools::Allocator>> peers;
    if (backend.GetType() != BackendType::CUDA) return peers;
#ifdef DRVGPU_CUDA_PEERS
    peers.push_back({"cudaMalloc", Role::Unpooled, MakeCudaMalloc, backend});
    peers.push_back({"cudaMallocAsync", Role::DriverPool, MakeCudaMallocAsync, backend});
    peers.push_back({"CUB", Role::Peer, MakeCub, backend});
#endif
#ifdef DRVGPU_RMM_PEER
    peers.push_back({"RMM-pool", Role::OrderedPeer, MakeRmmPool, backend});
    peers.push_back({"RMM-arena", Role::Peer, MakeRmmArena, backend});
#endif
#ifdef DRVGPU_TORCH_PEER
    peers.push_back({"PyTorch", Role::Peer, [] { return MakeTorch(false); }, backend});
    peers.push_back({"PyTorch-expandable", Role::Peer, [] { return MakeTorch(true); }, backend});
#endif
    return peers;
}

std::vector<Contender<tools::HandleAllocator>> ListOnHandles(IBackend& backend) {
    std::vector<Contender<tools::HandleAllocator>> all;
    const std::function<StreamHandle()> open_native = FindNativeStreamMaker(backend);
    if (!open_native) return all;
    const tools::StreamSource<StreamHandle> streams(backend, open_native);
    const bool on_cuda = backend.GetType() == BackendType::CUDA;
    // The CPU backend takes any handle, so what is written for CUDA can be tried with no GPU.
    [[maybe_unused]] const bool on_cuda_or_cpu = on_cuda || backend.GetType() == BackendType::CPU;
#ifdef DRVGPU_VERSION_0_1_PEER
    if (on_cuda_or_cpu) {
        const std::shared_ptr<EarlierVersion> earlier = OpenVersion01(on_cuda);
        all.push_back({"DrvGPU-0.1",
                       Role::EarlierVersion,
                       [=] { return earlier->MakeAllocator(); },
                       {backend, [=] { return earlier->Borrow(open_native()); }}});
    }
#endif
    all.push_back(
        {"DrvGPU-bare-handle", Role::BareHandleDoor, DoorMaker<BareHandleDoor>(backend), streams});
#ifdef DRVGPU_CUDA_PEERS
    if (on_cuda_or_cpu) {
        all.push_back(
            {"DrvGPU-cuda-mr", Role::OtherDoor, DoorMaker<CudaResourceDoor>(backend), streams});
    }
#endif
    return all;
}

/// A program that names no stream has no Stream either, so its workloads get the default one.
tools::StreamSource<Stream> NoStreams(IBackend& backend) {
    return {backend, [&backend] { return Stream::Borrow(backend, backend.GetNativeQueue()); }};
}

template <typename Interface, template <On> typename Door>
std::vector<Contender<Interface>> ListOnBothStreams(const std::string& name, IBackend& backend) {
    return {{name, Role::OtherDoor, DoorMaker<Door<On::GivenStream>>(backend), backend},
            {name + "-no-stream", Role::OtherDoor, DoorMaker<Door<On::NoStream>>(backend),
             NoStreams(backend)}};
}

}  // namespace

Contenders ListContenders(IBackend& backend) {
    Contenders all{
        ListPeers(backend), ListOnHandles(backend),
        ListOnBothStreams<SharedBufferAllocator, SharedBufferDoor>("DrvGPU-AllocateBuffer",
                                                                   backend),
        ListOnBothStreams<TypedBufferAllocator, TypedBufferDoor>("DrvGPU-Buffer", backend)};
    all.on_streams.push_back(
        {"DrvGPU", Role::RawDoor, DoorMaker<tools::PoolAllocator>(backend), backend});
    all.on_streams.push_back(
        {"DrvGPU-MemoryPool", Role::OtherDoor, DoorMaker<MemoryPoolDoor>(backend), backend});
    all.on_streams.push_back({"DrvGPU-no-stream", Role::OtherDoor,
                              DoorMaker<tools::NoStreamAllocator>(backend), NoStreams(backend)});
    return all;
}

}  // namespace drv_gpu_lib::benchmarks
