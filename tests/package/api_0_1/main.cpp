// Usage: api_0_1 FOLDER
// Runs on the backend that DRVGPU_BACKEND names, and writes its files in FOLDER. It exits with 77
// if that backend is absent.

#include <atomic>
#include <iostream>
#include <new>
#include <stdexcept>
#include <string_view>
#include <type_traits>
#include <utility>

#include "DrvGPU/core/backend_type.hpp"
#include "DrvGPU/core/backends.hpp"
#include "DrvGPU/core/device_info.hpp"
#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/event.hpp"
#include "DrvGPU/core/i_backend.hpp"
#include "DrvGPU/core/memory_kinds.hpp"
#include "DrvGPU/core/native_handles.hpp"
#include "DrvGPU/core/sizes.hpp"
#include "DrvGPU/core/stream.hpp"
#include "DrvGPU/drv_gpu.hpp"
#include "DrvGPU/memory/memory_type.hpp"
#include "DrvGPU/version.hpp"
#include "check.hpp"

#if DRVGPU_VERSION_MAJOR == 0 && DRVGPU_VERSION_MINOR < 1
#error "the version macros are missing, or older than 0.1"
#endif

namespace api {
namespace {

std::atomic<int> checks{0};
std::atomic<int> failures{0};
std::atomic<int> errors{0};

void UseNamesAndSizes() {
    CHECK(GetVersion() == std::to_string(DRVGPU_VERSION_MAJOR) + "." +
                              std::to_string(DRVGPU_VERSION_MINOR) + "." +
                              std::to_string(DRVGPU_VERSION_PATCH));
    static_assert(kKiB == 1024 && kMiB == 1U << 20U && kGiB == 1U << 30U);
    static_assert(kUnlimited == SIZE_MAX && kMinAlignment == 256);
    CHECK(FormatBytes(1536 * kMiB) == "1.50 GiB");
    CHECK(ParseSize("2k") == 2048 && ParseSize("25%", 400) == 100);
    CHECK_THROWS(InvalidArgument, ParseSize("lots"));

    static_assert(BackendType::HIP == BackendType::ROCm);
    for (const BackendType type : {BackendType::OPENCL, BackendType::ROCm, BackendType::CUDA,
                                   BackendType::CPU, BackendType::AUTO}) {
        CHECK(ParseBackendType(ToString(type)) == type);
    }
    static_assert(std::string_view(ToString(BackendType::Custom)) == "custom");

    static_assert(std::is_same_v<std::underlying_type_t<MemoryType>, int>);
    static_assert(kMemoryTypes[0] == MemoryType::Device && kMemoryTypes[1] == MemoryType::Host &&
                  kMemoryTypes[2] == MemoryType::Shared && kMemoryTypes[3] == MemoryType::SVM &&
                  kMemoryTypes[4] == MemoryType::Unified);
    static_assert(std::string_view(ToString(MemoryType::Unified)) == "Unified");
    static_assert(
        MemoryFlags::Default == 0 && MemoryFlags::Dedicated == 1 && MemoryFlags::Zeroed == 2 &&
        MemoryFlags::HostFallback == 4 && MemoryFlags::Portable == 8 && MemoryFlags::Mapped == 16 &&
        MemoryFlags::WriteCombined == 32 && MemoryFlags::CoarseGrain == 64 &&
        MemoryFlags::FineGrain == 128 && MemoryFlags::Atomics == 256 && MemoryFlags::System == 512);
    static_assert(std::is_same_v<cl_mem, _cl_mem*> && std::is_same_v<cl_context, _cl_context*> &&
                  std::is_same_v<cl_device_id, _cl_device_id*> &&
                  std::is_same_v<cl_command_queue, _cl_command_queue*>);
}

void UseErrors(IBackend& backend) {
    CHECK_THROWS(std::bad_alloc, throw OutOfMemory("full"));
    CHECK_THROWS(std::runtime_error, throw Unsupported("absent"));
    CHECK_THROWS(std::invalid_argument, throw InvalidArgument("wrong"));
    CHECK_THROWS(std::runtime_error, throw DeviceError("lost"));
    CHECK(std::string(OutOfMemory("full").what()) == "full");
    CHECK(DeviceError("lost", 700).GetCode() == 700 && DeviceError("lost").GetCode() == 0);

    std::string heard;
    const ErrorHandler before = SetErrorHandler([&](std::string_view message) { heard = message; });
    CHECK(!GPUBuffer(&backend, 4).CopyFromHost("too long", 8));
    SetErrorHandler(before);
    CHECK(Contains(heard, "CopyFromHost") && GetLastError() == heard);
    ClearLastError();
    CHECK(GetLastError().empty());
}

void UseFacade(const BackendStatus& status) {
    CHECK(status.reason.empty() && status.type != BackendType::AUTO);
    DrvGPU automatic;
    CHECK(!automatic.IsInitialized());
    CHECK_THROWS(InvalidArgument, automatic.GetMemoryManager());
    automatic.Initialize();
    CHECK(automatic.IsInitialized() && automatic.GetBackend().GetType() == status.type);
    CHECK(automatic.GetDeviceInfo().name == status.devices.front().name);

    MemoryOptions options;
    options.budget[MemoryType::Device] = 64 * kMiB;
    DrvGPU named(status.type, 0, options);
    named.Initialize();
    automatic = std::move(named);
    const DrvGPU moved(std::move(automatic));
    CHECK(moved.GetMemoryManager().GetBudget() == 64 * kMiB);
    CHECK(KeepsBytes(*moved.GetMemoryManager().AllocateBuffer(100)));
    moved.Synchronize();
    CHECK(DrvGPU(CreateBackend(status.type)).IsInitialized());
    CHECK(DrvGPU(CreateBackend(status.type, 0), options).GetMemoryManager().GetBudget() ==
          64 * kMiB);
    CHECK_THROWS(InvalidArgument, DrvGPU(status.type, 1000).Initialize());

    CHECK(CreateAllBackends(status.type).size() == status.devices.size());
    CHECK(OpenAllDevices().size() == status.devices.size());
    std::vector<DrvGPU> all = OpenAllDevices(status.type, options);
    CHECK(PickMostFreeMemory(all).GetMemoryManager().GetAvailableMemory() == 64 * kMiB);
}

void UseAdoption(IBackend& backend) {
    const Stream stream(backend);
    const ExternalHandles handles{backend.GetNativeContext(), backend.GetNativeDevice(),
                                  stream.GetNative()};
    const auto expect_adopted = [&](const DrvGPU& gpu) {
        CHECK(gpu.GetBackend().GetNativeQueue() == handles.queue);
        CHECK(KeepsBytes(*gpu.GetMemoryManager().AllocateBuffer(100)));
    };
    if (backend.GetType() == BackendType::OPENCL) {
        auto* const context = static_cast<cl_context>(handles.context);
        auto* const device = static_cast<cl_device_id>(handles.device);
        auto* const queue = stream.GetNative<cl_command_queue>();
        expect_adopted(DrvGPU::CreateFromExternalOpenCL(0, context, device, queue));
        expect_adopted(DrvGPU::CreateFromExternalOpenCL(0, context, device, queue, {}));
    } else if (backend.GetType() == BackendType::CUDA) {
        expect_adopted(DrvGPU::CreateFromExternalCUDA(0, handles.queue));
        expect_adopted(DrvGPU::CreateFromExternalCUDA(0, handles.queue, {}));
    } else if (backend.GetType() == BackendType::ROCm) {
        expect_adopted(DrvGPU::CreateFromExternalROCm(0, handles.queue));
        expect_adopted(DrvGPU::CreateFromExternalROCm(0, handles.queue, {}));
    } else {
        return;  // The CPU has no handles to adopt.
    }
    expect_adopted(DrvGPU(AdoptBackend(backend.GetType(), 0, handles)));
}

void UseBackend(IBackend& backend) {
    const DeviceInfo& info = backend.GetDeviceInfo();
    CHECK(info.index == 0 && !info.vendor.empty() && Contains(backend.Describe(), info.name));
    CHECK(info.Supports(MemoryType::Device) && info.max_allocation <= info.total_memory);
    CHECK(backend.GetFreeMemory().value_or(1) > 0);
    CHECK(backend.shared_from_this().get() == &backend);
    CHECK(backend.IsDivisible(MemoryType::Device) == (backend.GetType() != BackendType::OPENCL));

    const Bytes data = MakeBytes(100);
    Bytes back(100, 1);
    void* const first = backend.Allocate(100);
    void* const second = backend.Allocate(100, MemoryFlags::Zeroed);
    backend.MemcpyDeviceToHost(back.data(), second, 100);
    CHECK(back == Bytes(100, 0));
    backend.MemcpyHostToDevice(first, data.data(), 100);
    backend.MemcpyDeviceToDevice(second, first, 100);
    backend.MemcpyDeviceToHost(back.data(), second, 100);
    CHECK(back == data);
    backend.Free(first);
    backend.Free(second);
    backend.Synchronize();

    const Allocation memory = backend.AllocateMemory({100, MemoryType::Device, 0, kMinAlignment});
    CHECK(memory.size == 100 && memory.block.pointer != nullptr && memory.owner != nullptr);
    CHECK(memory.IsOpaque() == (backend.GetType() == BackendType::OPENCL));
    CHECK_THROWS(InvalidArgument, backend.CheckRequest({1, MemoryType::Device, 0, 3}));
}

void UseStreams(IBackend& backend) {
    StreamOptions timed;
    timed.timing = true;
    Stream first(backend, timed);
    const Stream stream(std::move(first));
    first = Stream(backend);
    CHECK(&stream.GetBackend() == &backend && first.GetNative() != stream.GetNative());

    GPUBuffer buffer(&backend, 64);
    const Event start = stream.Record();
    FillAsync(buffer, 64, std::uint8_t{3}, stream);
    const Event end = stream.Record();
    first.WaitFor(end);
    first.Synchronize();
    end.Wait();
    CHECK(end.IsReady() && end.Get() != nullptr && end.GetSecondsSince(start) >= 0);
    CHECK(Read(buffer) == Bytes(64, 3));
    CHECK(Event().IsReady() && Event().Get() == nullptr);

    const Stream borrowed = Stream::Borrow(backend, stream.GetNative());
    CHECK(borrowed.GetNative() == stream.GetNative());
    const Stream borrowed_timed = Stream::Borrow(backend, stream.GetNative(), StreamOptions{true});
    CHECK(StreamRef(borrowed_timed).IsTimed() && !StreamRef(borrowed).IsTimed());
    CHECK(StreamRef().IsDefault() && !StreamRef(nullptr).IsDefault());
    CHECK(StreamRef(stream).GetBackend() == &backend);
    const StreamRef bare = StreamRef::FromNative(stream.GetNative());
    CHECK(!bare.IsDefault() && bare.GetBackend() == nullptr);
    CHECK(!StreamRef(stream.GetNative<CUstream_st*>()).IsDefault());
    CHECK(!StreamRef(stream.GetNative<ihipStream_t*>()).IsDefault());
    CHECK(!StreamRef(stream.GetNative<cl_command_queue>()).IsDefault());
    static_assert(!std::is_constructible_v<StreamRef, Stream&&>);
    CHECK(!backend.IdentifyStream(stream.GetNative()).per_thread);
}

}  // namespace

void Check(bool holds, const char* claim, const char* file, int line) {
    ++checks;
    if (holds) return;
    ++failures;
    std::cerr << file << ':' << line << ": it is not true that " << claim << '\n';
}

bool Contains(const std::string& text, const std::string& part) {
    return text.find(part) != std::string::npos;
}

Bytes MakeBytes(std::size_t size) {
    Bytes bytes(size);
    for (std::size_t i = 0; i < size; ++i) bytes[i] = static_cast<std::uint8_t>(1 + (i % 251));
    return bytes;
}

Bytes Read(IMemoryBuffer& buffer) {
    Bytes bytes(buffer.GetSize());
    CHECK(buffer.CopyToHost(bytes.data(), bytes.size()));
    return bytes;
}

bool KeepsBytes(IMemoryBuffer& buffer) {
    const Bytes data = MakeBytes(buffer.GetSize());
    return !data.empty() && buffer.CopyFromHost(data.data(), data.size()) && Read(buffer) == data;
}

int TakeErrors() {
    return errors.exchange(0);
}

}  // namespace api

int main(int count, char** arguments) try {
    using namespace api;
    if (count != 2) throw std::invalid_argument("usage: api_0_1 FOLDER");
    const BackendStatus status = ProbeBackend(BackendType::AUTO);
    if (status.devices.empty()) {
        std::cerr << "skipped: " << status.reason << '\n';
        return 77;
    }
    SetErrorHandler([](std::string_view message) {
        ++errors;
        std::cerr << "the error handler has: " << message << '\n';
    });
    const std::shared_ptr<IBackend> backend = CreateBackend(status.type);
    UseNamesAndSizes();
    UseErrors(*backend);
    UseFacade(status);
    UseAdoption(*backend);
    UseBackend(*backend);
    UseStreams(*backend);
    UseMemory(*backend, arguments[1]);
    UseCopies(*backend, arguments[1]);
    UseOwnClasses(*backend);
    UseInterop(*backend);
    UseCuda(*backend);
    CHECK(TakeErrors() == 0);
    std::cout << failures << " of " << checks << " checks failed on " << backend->Describe()
              << '\n';
    return failures == 0 ? 0 : 1;
} catch (const std::exception& error) {
    std::cerr << "uncaught: " << error.what() << '\n';
    return 1;
}
