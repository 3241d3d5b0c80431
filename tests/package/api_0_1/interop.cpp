// OpenCL, HIP, DLPack and MPI. The build defines WITH_<NAME> for each library that it has found.

#include <cstring>
#include <type_traits>

#include "check.hpp"

#ifdef WITH_OPENCL
#include "DrvGPU/interop/opencl.hpp"
#endif
#ifdef WITH_HIP
#include "DrvGPU/interop/hip.hpp"
#endif
#ifdef WITH_DLPACK
// PyTorch's copy of the official header is new enough for the versioned tensor.
#if __has_include(<ATen/dlpack.h>)
#include <ATen/dlpack.h>
#endif
#include "DrvGPU/interop/dlpack.hpp"
#endif
#ifdef WITH_MPI
#include "DrvGPU/interop/mpi.hpp"
#endif

namespace api {
namespace {

#ifdef WITH_OPENCL
void UseOpenCl(IBackend& backend) {
    const Stream stream(backend);
    if (backend.GetType() != BackendType::OPENCL) {
        CHECK_THROWS(InvalidArgument, GetCLContext(backend));
        CHECK_THROWS(InvalidArgument, GetCLQueue(stream));
        return;
    }
    CHECK(GetCLDevice(backend) == backend.GetNativeDevice());
    CHECK(GetCLQueue(backend) == backend.GetNativeQueue());
    const char* source =
        "kernel void twice(global const int* in, global int* out) { *out = 2 * *in; }";
    const std::shared_ptr<_cl_program> program(
        clCreateProgramWithSource(GetCLContext(backend), 1, &source, nullptr, nullptr),
        clReleaseProgram);
    CHECK(clBuildProgram(program.get(), 0, nullptr, "", nullptr, nullptr) == CL_SUCCESS);
    const std::shared_ptr<_cl_kernel> kernel(clCreateKernel(program.get(), "twice", nullptr),
                                             clReleaseKernel);
    MemoryManager memory(&backend);
    const Buffer<int> in(memory, std::vector<int>{21});
    const Buffer<int> out(memory, 1);
    SetKernelArgument(kernel.get(), 0, *in);
    SetKernelArgument(kernel.get(), 1, *out, stream);
    const std::size_t one = 1;
    CHECK(clEnqueueNDRangeKernel(GetCLQueue(stream), kernel.get(), 1, nullptr, &one, nullptr, 0,
                                 nullptr, nullptr) == CL_SUCCESS);
    CHECK(out.ToVector().front() == 42);
    if (!backend.GetDeviceInfo().Supports(MemoryType::Unified)) return;
    Arena arena(memory);
    const ArenaPtr<int> object = MakeUnique<int>(arena, 1);
    const ArenaAccess access(arena);
    CHECK(!Throws<DeviceError>([&] { DeclareToKernel(kernel.get(), access); }));
}
#endif

#ifdef WITH_HIP
void UseHip(IBackend& backend) {
    const Stream stream(backend);
    static_assert(std::is_same_v<decltype(GetHipStream(stream)), hipStream_t>);
    if (backend.GetType() != BackendType::HIP) {
        CHECK_THROWS(InvalidArgument, GetHipStream(backend));
        CHECK_THROWS(InvalidArgument, GetHipStream(stream));
        return;
    }
    CHECK(GetHipStream(backend) == backend.GetNativeQueue());
    CHECK(GetHipStream(stream) == stream.GetNative());
}
#endif

#ifdef WITH_DLPACK
void UseDlPack(IBackend& backend) {
    constexpr DLDataType kByte = GetDLDataType<std::uint8_t>();
    static_assert(kByte.code == kDLUInt && kByte.bits == 8 && kByte.lanes == 1);
    MemoryManager memory(&backend);
    const Stream stream(backend);
    const auto buffer = memory.AllocateBuffer(64);
    CHECK(KeepsBytes(*buffer));
    const TensorLayout layout{kByte, {2, 3}, {8, 1}, 4};
    const auto expect_same = [&](const ImportedTensor& tensor) {
        CHECK(!tensor.read_only && tensor.layout.dtype.bits == 8);
        CHECK(tensor.layout.shape == layout.shape && tensor.layout.strides == layout.strides);
        CHECK(Read(*tensor.buffer).at(tensor.layout.byte_offset) == MakeBytes(64)[4]);
    };
    const DLPackExport options{stream, true};
    CHECK(options.consumer.has_value() && options.plain_device_types);
    DLManagedTensor* const tensor = ToDLPack(buffer, layout);
    CHECK(tensor->dl_tensor.ndim == 2);
    expect_same(FromDLPack(backend, tensor));
    expect_same(FromDLPack(backend, ToDLPack(buffer, layout, options), stream));
#if defined(DLPACK_MAJOR_VERSION) && DLPACK_MAJOR_VERSION >= 1
    expect_same(FromDLPack(backend, ToDLPackVersioned(buffer, layout)));
    expect_same(FromDLPack(backend, ToDLPackVersioned(buffer, layout, options), stream));
#endif
    backend.Synchronize();
    CHECK(buffer.use_count() == 1);
}
#endif

#ifdef WITH_MPI
void UseMpi(IBackend& backend) {
    CHECK(MPI_Init(nullptr, nullptr) == MPI_SUCCESS);
    CHECK(OpenDeviceForRank().GetBackend().GetType() == backend.GetType());
    const DrvGPU gpu = OpenDeviceForRank(MPI_COMM_SELF, backend.GetType(), MemoryOptions());
    const bool has_gpu_pointers =
        backend.GetType() == BackendType::CUDA || backend.GetType() == BackendType::HIP;
    CHECK(!IsGpuAwareMpi(backend) || has_gpu_pointers);
    MemoryManager& memory = gpu.GetMemoryManager();
    const auto from = memory.AllocateBuffer(64, MemoryType::Shared);
    const auto to = memory.AllocateBuffer(64);
    CHECK(KeepsBytes(*from));
    {
        const MpiLoan sent(memory, *from, MpiUse::Send);
        const MpiLoan received(memory, *to, MpiUse::Receive);
        CHECK(!sent.IsStaged() && received.IsStaged());
        CHECK(MPI_Sendrecv(sent.Data(), 64, MPI_BYTE, 0, 0, received.Data(), 64, MPI_BYTE, 0, 0,
                           MPI_COMM_SELF, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    }
    Bytes expected = MakeBytes(64);
    {
        const MpiLoan part(memory, *to, MpiUse::SendAndReceive, {8, 4});
        std::memset(part.Data(), 0, 1);
        expected[8] = 0;
    }
    CHECK(Read(*to) == expected);
    CHECK(MPI_Finalize() == MPI_SUCCESS);
}
#endif

}  // namespace

void UseInterop([[maybe_unused]] IBackend& backend) {
#ifdef WITH_OPENCL
    UseOpenCl(backend);
#endif
#ifdef WITH_HIP
    UseHip(backend);
#endif
#ifdef WITH_DLPACK
    UseDlPack(backend);
#endif
#ifdef WITH_MPI
    UseMpi(backend);
#endif
}

}  // namespace api
