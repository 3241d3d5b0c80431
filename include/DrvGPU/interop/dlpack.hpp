#pragma once

// The official header, 0.6 or later; or include a copy of it first, such as ATen/dlpack.h. The
// versioned tensor needs 1.0.
#ifndef DLPACK_DLPACK_H_
#include <dlpack/dlpack.h>
#endif

#include <complex>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "DrvGPU/memory/external_pointer_adapter.hpp"
#include "DrvGPU/memory/gpu_buffer.hpp"
#include "DrvGPU/memory/read_only.hpp"

namespace drv_gpu_lib {

/// Where the elements of a tensor lie in a buffer.
struct TensorLayout {
    DLDataType dtype{};
    std::vector<std::int64_t> shape{};
    /// In elements; they may be negative. Empty means row-major with no gaps.
    std::vector<std::int64_t> strides{};
    /// Of the first element.
    std::size_t byte_offset = 0;
};

template <typename T>
[[nodiscard]] constexpr DLDataType GetDLDataType() noexcept {
    using Plain = std::remove_cv_t<T>;
    constexpr bool kComplex =
        std::is_same_v<Plain, std::complex<float>> || std::is_same_v<Plain, std::complex<double>>;
    static_assert(kComplex || std::is_arithmetic_v<T>, "fill in a DLDataType for this type");
    std::uint8_t code = std::is_signed_v<T> ? kDLInt : kDLUInt;
    if (std::is_floating_point_v<T>) code = kDLFloat;
    if (kComplex) code = kDLComplex;
    if (std::is_same_v<Plain, bool>) code = 6;  // kDLBool, from DLPack 0.8
    return {code, 8 * sizeof(T), 1};
}

struct DLPackExport {
    /// The consumer's stream. It is made to wait for all work on the buffer's streams, and the
    /// memory is not reused before it is done. Without one, the host waits.
    std::optional<StreamRef> consumer{};
    /// Offer pinned memory as the CPU's and managed memory as the GPU's. PyTorch takes only those.
    bool plain_device_types = false;
};

struct ImportedTensor {
    /// Its end, once its streams are done, calls the tensor's deleter.
    std::shared_ptr<IMemoryBuffer> buffer;
    TensorLayout layout;
    bool read_only = false;
};

namespace detail {

/// The bytes that a tensor has before its first element, and from that element on.
struct TensorReach {
    std::size_t before = 0;
    std::size_t after = 0;
};

/// Also fills in the strides.
[[nodiscard]] inline TensorReach MeasureTensor(TensorLayout& layout) {
    const std::size_t bits = std::size_t{layout.dtype.bits} * layout.dtype.lanes;
    const bool compact = layout.strides.empty();
    if (bits == 0 || bits % 8 != 0 || (!compact && layout.strides.size() != layout.shape.size())) {
        throw InvalidArgument(
            "a tensor needs elements of whole bytes, and a stride for each dimension");
    }
    layout.strides.resize(layout.shape.size());
    TensorReach reach{0, bits / 8};
    std::size_t elements = 1;
    for (std::size_t axis = layout.shape.size(); axis-- > 0;) {
        if (layout.shape[axis] < 0) throw InvalidArgument("a tensor has a negative extent");
        const auto extent = static_cast<std::size_t>(layout.shape[axis]);
        if (compact)
            layout.strides[axis] = static_cast<std::int64_t>(std::min(elements, kLargestRequest));
        elements = SaturatingMultiply(elements, extent);
        const auto stride = static_cast<std::size_t>(layout.strides[axis]);
        const bool backwards = layout.strides[axis] < 0;
        std::size_t& side = backwards ? reach.before : reach.after;
        const std::size_t step = SaturatingMultiply(backwards ? 0 - stride : stride, bits / 8);
        if (extent != 0) side = SaturatingAdd(side, SaturatingMultiply(step, extent - 1));
    }
    if (elements == 0) return {};
    if (SaturatingAdd(reach.before, reach.after) > kLargestRequest) {
        throw InvalidArgument("a tensor's shape and strides reach past any address space");
    }
    return reach;
}

[[nodiscard]] inline DLDevice GetDLDevice(const IBackend& backend, MemoryType type, bool plain) {
    const DeviceInfo& device = backend.GetDeviceInfo();
    if (backend.GetType() == BackendType::OPENCL && type == MemoryType::Device)
        return {kDLOpenCL, device.index};
    if (backend.GetType() == BackendType::Custom && type == MemoryType::Device)
        return {kDLExtDev, device.index};
    const bool gpu =
        backend.GetType() == BackendType::CUDA || backend.GetType() == BackendType::ROCm;
    if (!gpu || type == MemoryType::Host) return {kDLCPU, 0};
    const bool cuda = device.vendor == "NVIDIA";
    const bool pinned =
        type == MemoryType::Shared || (type == MemoryType::SVM && !device.sharing.fine_grain);
    if (pinned && plain) return {kDLCPU, 0};
    if (pinned) return {cuda ? kDLCUDAHost : kDLROCMHost, 0};
    // DLPack has no type for AMD's managed memory, and GPU libraries there take only kDLROCM.
    if (!cuda) return {kDLROCM, device.index};
    if (type == MemoryType::Device || plain) return {kDLCUDA, device.index};
    return {kDLCUDAManaged, 0};
}

template <typename Managed>
[[nodiscard]] Managed* ExportTensor(std::shared_ptr<IMemoryBuffer> buffer, TensorLayout layout,
                                    const DLPackExport& options) {
    struct Holder {
        Managed managed{};
        std::shared_ptr<IMemoryBuffer> buffer;
        TensorLayout layout;
    };
    Storage* const storage = buffer ? detail::GetStorage(*buffer) : nullptr;
    if (storage == nullptr) throw InvalidArgument("only the library's own buffers can be exported");
    const TensorReach reach = MeasureTensor(layout);
    CheckRange(layout.byte_offset, reach.after, buffer->GetSize());
    if (reach.before > layout.byte_offset)
        throw InvalidArgument("the tensor starts before its buffer");
    const DLDevice device =
        GetDLDevice(storage->GetBackend(), buffer->GetType(), options.plain_device_types);
    storage->RequireNotSuspended();
    if (options.consumer) storage->UseAfterAll(options.consumer->Resolve(storage->GetBackend()));
    if (device.device_type == kDLCPU && buffer->GetType() != MemoryType::Device) {
        storage->Map();
    } else if (!options.consumer || device.device_type == kDLCPU) {
        storage->Wait();
    }

    if (!options.consumer || storage->GetDevice().NamesNoStream(*options.consumer))
        static_cast<void>(storage->TakePointer());

    auto holder = std::make_unique<Holder>(Holder{{}, std::move(buffer), std::move(layout)});
    DLTensor& tensor = holder->managed.dl_tensor;
    if (device.device_type == kDLOpenCL) {
        tensor.data = holder->buffer->GetCLMem();
        tensor.byte_offset = holder->layout.byte_offset;
    } else if (reach.after != 0) {
        // Importers disagree about byte_offset, so an address takes it in.
        tensor.data =
            static_cast<std::byte*>(storage->GetBlock().pointer) + holder->layout.byte_offset;
    }
    tensor.device = device;
    tensor.ndim = static_cast<int>(holder->layout.shape.size());
    tensor.dtype = holder->layout.dtype;
    tensor.shape = holder->layout.shape.data();
    tensor.strides = holder->layout.strides.data();
    holder->managed.manager_ctx = holder.get();
    holder->managed.deleter = [](Managed* self) { delete static_cast<Holder*>(self->manager_ctx); };
    return &holder.release()->managed;
}

/// Throws unless `backend` can use memory of that device.
inline void CheckDLDevice(const IBackend& backend, DLDevice device) {
    const DLDevice own = GetDLDevice(backend, MemoryType::Device, false);
    const bool on_host = device.device_type == kDLCPU || device.device_type == kDLCUDAHost ||
                         device.device_type == kDLROCMHost;
    const bool managed = device.device_type == kDLCUDAManaged && own.device_type == kDLCUDA;
    // OpenCL devices are numbered by the producer, so there the handle decides.
    const bool same = device.device_type == own.device_type &&
                      (device.device_id == own.device_id || own.device_type == kDLOpenCL);
    if (on_host || managed || same) return;
    throw InvalidArgument("the tensor is on device " + std::to_string(device.device_id) +
                          " of DLPack type " + std::to_string(device.device_type) + ", not on " +
                          backend.Describe());
}

/// An empty tensor has no pointer to ask the driver about.
[[nodiscard]] inline MemoryType GetTypeOfEmpty(const IBackend& backend, DLDevice device) {
    if (device.device_type == kDLCPU) return MemoryType::Host;
    if (device.device_type == kDLCUDAManaged) return MemoryType::Unified;
    if (device.device_type != kDLCUDAHost && device.device_type != kDLROCMHost)
        return MemoryType::Device;
    const DLDevice pinned = GetDLDevice(backend, MemoryType::Shared, /*plain=*/false);
    return pinned.device_type == device.device_type ? MemoryType::Shared : MemoryType::Host;
}

/// The type to state for a tensor's bytes. A host tensor may be pinned in part, and the driver
/// would take the end of that part for the end of the memory.
[[nodiscard]] inline std::optional<MemoryType> GetStatedType(IBackend& backend, DLDevice device,
                                                             const void* begin, std::size_t bytes) {
    auto* const driver = device.device_type == kDLCPU ? backend.Find<IPointerImport>() : nullptr;
    CheckRange(0, bytes, kLargestRequest);
    if (driver == nullptr || driver->ClassifyHostRange(begin, bytes) != Space::Pageable)
        return std::nullopt;
    return MemoryType::Host;
}

/// Wraps in its constructor, so that no allocation can fail once the deleter is ours to call.
class ImportedHandle final : public GPUBuffer {
public:
    ImportedHandle(IBackend& backend, void* handle, std::size_t size, StreamRef stream,
                   std::function<void(void*)> deleter)
        : GPUBuffer(
              WrapHandle(&backend, handle, size, /*consume=*/false, stream, std::move(deleter))) {}
};

template <typename Managed>
[[nodiscard]] ImportedTensor ImportTensor(IBackend& backend, Managed* managed, StreamRef stream) {
    const DLTensor& tensor = managed->dl_tensor;
    if (tensor.ndim < 0 || (tensor.ndim != 0 && tensor.shape == nullptr))
        throw InvalidArgument("the tensor has no shape");
    CheckDLDevice(backend, tensor.device);
    ImportedTensor imported;
    TensorLayout& layout = imported.layout;
    layout.dtype = tensor.dtype;
    layout.shape.assign(tensor.shape, tensor.shape + tensor.ndim);
    if (tensor.strides != nullptr)
        layout.strides.assign(tensor.strides, tensor.strides + tensor.ndim);
    const TensorReach reach = MeasureTensor(layout);
    const auto release = [managed](void* /*data*/) {
        if (managed->deleter != nullptr) managed->deleter(managed);
    };
    if (reach.after == 0) {
        imported.buffer = std::make_shared<GPUBuffer>(WrapPointer(
            &backend, nullptr, 0, {GetTypeOfEmpty(backend, tensor.device), false, {}, stream}));
        release(nullptr);
    } else if (tensor.data == nullptr) {
        throw InvalidArgument("the tensor has elements, and no data");
    } else if (tensor.device.device_type == kDLOpenCL) {
        if (reach.before > tensor.byte_offset)
            throw InvalidArgument("the tensor starts before its buffer");
        layout.byte_offset = tensor.byte_offset;
        imported.buffer = std::make_shared<ImportedHandle>(
            backend, tensor.data, SaturatingAdd(layout.byte_offset, reach.after), stream, release);
    } else {
        layout.byte_offset = reach.before;
        void* const begin =
            static_cast<std::byte*>(tensor.data) + tensor.byte_offset - reach.before;
        const std::size_t bytes = reach.before + reach.after;
        const std::optional<MemoryType> type = GetStatedType(backend, tensor.device, begin, bytes);
        imported.buffer = std::make_shared<ExternalPointerAdapter>(
            &backend, begin, bytes, ExternalOptions{stream, type, false, release});
    }
    return imported;
}

}  // namespace detail

/// Lends a buffer as a tensor, with no copy. The result keeps the buffer alive until its deleter is
/// called, once, from any thread. Throws InvalidArgument if the layout does not fit the buffer,
/// or if the buffer is read-only.
[[nodiscard]] inline DLManagedTensor* ToDLPack(std::shared_ptr<IMemoryBuffer> buffer,
                                               TensorLayout layout,
                                               const DLPackExport& options = {}) {
    if (buffer && IsReadOnly(*buffer))
        throw InvalidArgument("the buffer is read-only, which only a versioned tensor can say");
    return detail::ExportTensor<DLManagedTensor>(std::move(buffer), std::move(layout), options);
}

/// Takes over a tensor, with no copy. `stream` is the one that its producer was told of. If this
/// throws, the caller still owns the tensor.
[[nodiscard]] inline ImportedTensor FromDLPack(IBackend& backend, DLManagedTensor* tensor,
                                               StreamRef stream = {}) {
    if (tensor == nullptr) throw InvalidArgument("the tensor is null");
    return detail::ImportTensor(backend, tensor, stream);
}

#if defined(DLPACK_MAJOR_VERSION) && DLPACK_MAJOR_VERSION >= 1
[[nodiscard]] inline DLManagedTensorVersioned* ToDLPackVersioned(
    std::shared_ptr<IMemoryBuffer> buffer, TensorLayout layout, const DLPackExport& options = {}) {
    const bool read_only = buffer && IsReadOnly(*buffer);
    auto* const tensor = detail::ExportTensor<DLManagedTensorVersioned>(std::move(buffer),
                                                                        std::move(layout), options);
    tensor->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    if (read_only) tensor->flags |= DLPACK_FLAG_BITMASK_READ_ONLY;
    return tensor;
}

/// As above, but a tensor of another major version has its deleter called before this throws, as
/// DLPack requires.
[[nodiscard]] inline ImportedTensor FromDLPack(IBackend& backend, DLManagedTensorVersioned* tensor,
                                               StreamRef stream = {}) {
    if (tensor == nullptr) throw InvalidArgument("the tensor is null");
    if (const std::uint32_t version = tensor->version.major; version != DLPACK_MAJOR_VERSION) {
        if (tensor->deleter != nullptr) tensor->deleter(tensor);
        throw InvalidArgument("the tensor is of DLPack's major version " + std::to_string(version) +
                              ", not " + std::to_string(DLPACK_MAJOR_VERSION) +
                              "; it has been deleted");
    }
    const bool read_only = (tensor->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
    ImportedTensor imported = detail::ImportTensor(backend, tensor, stream);
    imported.read_only = read_only;
    if (read_only) detail::GetStorage(*imported.buffer)->MarkReadOnly();
    return imported;
}
#endif

}  // namespace drv_gpu_lib
