#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <memory>
#include <string>

#include "DrvGPU/drv_gpu.h"
#include "DrvGPU/drv_gpu.hpp"

// NOLINTBEGIN(readability-identifier-naming): the names of the C API.
struct drvgpu_device {
    std::unique_ptr<drv_gpu_lib::DrvGPU> owned;  // null for a shared one
    drv_gpu_lib::DrvGPU& gpu;
};
struct drvgpu_buffer {
    std::shared_ptr<drv_gpu_lib::IMemoryBuffer> buffer;
};
struct drvgpu_stream {
    drv_gpu_lib::Stream stream;
};
// NOLINTEND(readability-identifier-naming)

namespace drv_gpu_lib::c_api {
namespace {

// Of a fixed size, so that it can hold the message of the host's own exhaustion.
thread_local std::array<char, 2048> message{};

drvgpu_status Fail(drvgpu_status status, const char* reason) noexcept {
    static_cast<void>(std::snprintf(message.data(), message.size(), "%s", reason));
    return status;
}

template <typename Action>
drvgpu_status Guard(Action action) noexcept {
    try {
        action();
        return DRVGPU_OK;
    } catch (const InvalidArgument& error) {
        return Fail(DRVGPU_INVALID_ARGUMENT, error.what());
    } catch (const std::bad_alloc& error) {
        return Fail(DRVGPU_OUT_OF_MEMORY, error.what());
    } catch (const Unsupported& error) {
        return Fail(DRVGPU_UNSUPPORTED, error.what());
    } catch (const DeviceError& error) {
        return Fail(DRVGPU_DEVICE_ERROR, error.what());
    } catch (const std::exception& error) {
        return Fail(DRVGPU_OTHER_ERROR, error.what());
    } catch (...) {
        return Fail(DRVGPU_OTHER_ERROR, "unknown exception");
    }
}

template <typename T>
T& Require(T* pointer, const char* name) {
    if (pointer == nullptr) throw InvalidArgument(std::string(name) + " is null");
    return *pointer;
}

/// Stores what `make` gives. The place for it is checked first, so that nothing is made and lost.
template <typename T, typename Make>
drvgpu_status Give(T* result, Make make) noexcept {
    return Guard([&] {
        T& place = Require(result, "the place for the result");
        place = make();
    });
}

MemoryManager& GetManager(drvgpu_device* device) {
    return Require(device, "the device").gpu.GetMemoryManager();
}
IBackend& GetBackend(drvgpu_device* device) {
    return GetManager(device).GetBackend();
}
IMemoryBuffer& GetBuffer(drvgpu_buffer* buffer) {
    return *Require(buffer, "the buffer").buffer;
}
StreamRef GetStream(drvgpu_stream* stream) noexcept {
    return stream == nullptr ? StreamRef() : StreamRef(stream->stream);
}
BackendType ParseBackend(const char* name) {
    return ParseBackendType(&Require(name, "the backend's name"));
}
MemoryType ToMemoryType(int type) {
    if (type < DRVGPU_MEMORY_DEVICE || type > DRVGPU_MEMORY_UNIFIED)
        throw InvalidArgument("there is no memory type " + std::to_string(type));
    return static_cast<MemoryType>(type);
}

}  // namespace
}  // namespace drv_gpu_lib::c_api

using namespace drv_gpu_lib;
using namespace drv_gpu_lib::c_api;

const char* drvgpu_version() {
    return GetVersion();
}

const char* drvgpu_last_error() {
    return message.data();
}

drvgpu_status drvgpu_open(const char* backend, int index, drvgpu_device** device) {
    return Give(device, [&] {
        auto owned = std::make_unique<DrvGPU>(CreateBackend(ParseBackend(backend), index));
        DrvGPU& gpu = *owned;
        return new drvgpu_device{std::move(owned), gpu};
    });
}

drvgpu_status drvgpu_open_shared(const char* backend, int index, drvgpu_device** device) {
    return Give(device, [&] {
        return new drvgpu_device{nullptr, GetSharedDevice(ParseBackend(backend), index)};
    });
}

void drvgpu_close(drvgpu_device* device) {
    delete device;
}

const char* drvgpu_device_name(const drvgpu_device* device) {
    return device == nullptr ? "" : device->gpu.GetDeviceInfo().name.c_str();
}

drvgpu_status drvgpu_synchronize(drvgpu_device* device) {
    return Guard([&] { GetManager(device).Synchronize(); });
}

drvgpu_status drvgpu_trim(drvgpu_device* device) {
    return Guard([&] { GetManager(device).Trim(); });
}

drvgpu_status drvgpu_set_budget(drvgpu_device* device, int memory_type, size_t bytes) {
    return Guard([&] { GetManager(device).SetBudget(bytes, ToMemoryType(memory_type)); });
}

drvgpu_status drvgpu_get_statistics(drvgpu_device* device, drvgpu_statistics* statistics,
                                    size_t size) {
    return Guard([&] {
        drvgpu_statistics& result = Require(statistics, "the place for the result");
        const PoolStatistics all = GetManager(device).GetSnapshot().total;
        const drvgpu_statistics known{all.live_bytes,         all.live_count,  all.peak_bytes,
                                      all.total_bytes,        all.total_count, all.reserved_bytes,
                                      all.peak_reserved_bytes};
        std::memset(&result, 0, size);
        std::memcpy(&result, &known, std::min(size, sizeof known));
    });
}

drvgpu_status drvgpu_stream_create(drvgpu_device* device, drvgpu_stream** stream) {
    return Give(stream, [&] { return new drvgpu_stream{Stream(GetBackend(device))}; });
}

drvgpu_status drvgpu_stream_borrow(drvgpu_device* device, void* native, drvgpu_stream** stream) {
    return Give(stream,
                [&] { return new drvgpu_stream{Stream::Borrow(GetBackend(device), native)}; });
}

void drvgpu_stream_destroy(drvgpu_stream* stream) {
    delete stream;
}

drvgpu_status drvgpu_stream_native(drvgpu_device* device, drvgpu_stream* stream, void** native) {
    return Give(native, [&] {
        const IBackend& backend = GetBackend(device);
        return stream == nullptr ? backend.GetNativeQueue() : stream->stream.GetNative();
    });
}

drvgpu_status drvgpu_stream_synchronize(drvgpu_device* device, drvgpu_stream* stream) {
    return Guard([&] {
        detail::RequireRunningProcess();
        GetStream(stream).Resolve(GetBackend(device))->Finish();
    });
}

drvgpu_status drvgpu_allocate(drvgpu_device* device, size_t bytes, int memory_type,
                              drvgpu_stream* stream, drvgpu_buffer** buffer) {
    return Give(buffer, [&] {
        const AllocationOptions options{ToMemoryType(memory_type), GetStream(stream)};
        return new drvgpu_buffer{GetManager(device).AllocateBuffer(bytes, options)};
    });
}

void drvgpu_free(drvgpu_buffer* buffer) {
    delete buffer;
}

size_t drvgpu_buffer_size(const drvgpu_buffer* buffer) {
    return buffer == nullptr ? 0 : buffer->buffer->GetSize();
}

drvgpu_status drvgpu_device_pointer(drvgpu_buffer* buffer, drvgpu_stream* stream, void** pointer) {
    return Give(pointer, [&] {
        IMemoryBuffer& memory = GetBuffer(buffer);
        if (memory.GetType() == MemoryType::Host)
            throw InvalidArgument("kernels cannot reach Host memory");
        if (memory.GetType() != MemoryType::Device) detail::GetStorage(memory)->Unmap();
        return memory.Data(GetStream(stream));
    });
}

drvgpu_status drvgpu_host_pointer(drvgpu_buffer* buffer, void** pointer) {
    return Give(pointer, [&] {
        IMemoryBuffer& memory = GetBuffer(buffer);
        detail::GetStorage(memory)->Map();
        return memory.GetMappedPointer();
    });
}

drvgpu_status drvgpu_copy_from_host(drvgpu_buffer* dst, size_t offset, const void* src,
                                    size_t bytes) {
    return Guard([&] { Copy({GetBuffer(dst), offset}, src, bytes); });
}

drvgpu_status drvgpu_copy_to_host(void* dst, drvgpu_buffer* src, size_t offset, size_t bytes) {
    return Guard([&] { Copy(dst, {GetBuffer(src), offset}, bytes); });
}

drvgpu_status drvgpu_copy(drvgpu_buffer* dst, size_t dst_offset, drvgpu_buffer* src,
                          size_t src_offset, size_t bytes) {
    return Guard([&] { Copy({GetBuffer(dst), dst_offset}, {GetBuffer(src), src_offset}, bytes); });
}

drvgpu_status drvgpu_copy_async(drvgpu_buffer* dst, size_t dst_offset, drvgpu_buffer* src,
                                size_t src_offset, size_t bytes, drvgpu_stream* stream) {
    return Guard([&] {
        CopyAsync({GetBuffer(dst), dst_offset}, {GetBuffer(src), src_offset}, bytes,
                  GetStream(stream));
    });
}
