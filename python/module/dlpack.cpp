#include "DrvGPU/interop/dlpack.hpp"

#include <type_traits>

#include "DrvGPU/interop/device_guard.hpp"
#include "python/module/module.hpp"

namespace drv_gpu_lib::python {
namespace {

template <typename Managed>
inline constexpr bool kIsVersioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
template <typename Managed>
inline constexpr const char* kFreshName = kIsVersioned<Managed> ? "dltensor_versioned" : "dltensor";
template <typename Managed>
inline constexpr const char* kUsedName =
    kIsVersioned<Managed> ? "used_dltensor_versioned" : "used_dltensor";

using Kind = std::pair<std::uint8_t, std::uint8_t>;  // DLPack's code, and the bits

template <typename Managed>
Managed* FindUnused(PyObject* capsule) noexcept {
    return PyCapsule_IsValid(capsule, kFreshName<Managed>) == 0
               ? nullptr
               : static_cast<Managed*>(PyCapsule_GetPointer(capsule, kFreshName<Managed>));
}

template <typename Managed>
nb::object ToCapsule(Managed* tensor) {
    PyObject* const capsule = PyCapsule_New(tensor, kFreshName<Managed>, [](PyObject* dying) {
        const nb::error_scope keep_error;
        if (auto* const unused = FindUnused<Managed>(dying)) unused->deleter(unused);
    });
    if (capsule != nullptr) return nb::steal(capsule);
    tensor->deleter(tensor);
    throw nb::python_error();
}

/// `consumer` is the handle of its stream, 0 for the default one, or empty to wait on the host.
nb::object ExportCapsule(const Bytes& bytes, Kind kind, std::vector<std::int64_t> shape,
                         std::optional<std::uintptr_t> consumer, bool versioned, bool copied) {
    if (!versioned && IsReadOnly(*bytes.buffer))
        throw nb::buffer_error("the array is read-only, which needs max_version of 1.0 or later");
    DLManagedTensor* plain = nullptr;
    DLManagedTensorVersioned* with_version = nullptr;
    {
        const GilRelease release;
        DLPackExport options{std::nullopt, /*plain_device_types=*/true};
        std::optional<Stream> stream;
        // Nothing keeps the consumer's stream alive, so it can only be named during this call.
        if (consumer.value_or(0) != 0) {
            IBackend& backend = detail::GetStorage(*bytes.buffer)->GetBackend();
            StreamOptions for_this_call;
            for_this_call.handle_outlives = true;
            stream = Stream::Borrow(backend, ToPointer(consumer.value_or(0)), for_this_call);
        }
        if (consumer) options.consumer = Name(stream ? &*stream : nullptr);
        if (bytes.buffer->GetType() != MemoryType::Host) bytes.Lend();
        TensorLayout layout{{kind.first, kind.second, 1}, std::move(shape)};
        if (versioned) {
            with_version = ToDLPackVersioned(bytes.buffer, std::move(layout), options);
            if (copied) with_version->flags |= DLPACK_FLAG_BITMASK_IS_COPIED;
        } else {
            plain = ToDLPack(bytes.buffer, std::move(layout), options);
        }
    }
    return versioned ? ToCapsule(with_version) : ToCapsule(plain);
}

bool IsRowMajor(const DLTensor& tensor) noexcept {
    if (tensor.strides == nullptr || tensor.shape == nullptr) return true;
    bool packed = true;
    std::uint64_t step = 1;
    for (int axis = tensor.ndim; axis-- > 0;) {
        const auto extent = static_cast<std::uint64_t>(tensor.shape[axis]);
        packed =
            packed && (extent == 1 || static_cast<std::uint64_t>(tensor.strides[axis]) == step);
        step *= extent;
    }
    return packed || step == 0;
}

struct ImportedBytes : Bytes {
    explicit ImportedBytes(std::shared_ptr<IMemoryBuffer> imported) : Bytes{std::move(imported)} {}
    ImportedBytes(ImportedBytes&&) noexcept = default;
    ~ImportedBytes() { DropWithoutGil(buffer); }
};

template <typename Managed>
nb::tuple TakeOver(const Manager& manager, nb::handle capsule, Managed* managed) {
    if constexpr (kIsVersioned<Managed>) {
        if (managed->version.major != DLPACK_MAJOR_VERSION)
            throw nb::buffer_error("the tensor is of another major version of DLPack");
    }
    const DLTensor& tensor = managed->dl_tensor;
    if (!IsRowMajor(tensor) || tensor.dtype.lanes != 1 ||
        (tensor.device.device_type == kDLOpenCL && tensor.byte_offset != 0)) {
        throw nb::buffer_error("the tensor is not contiguous in row-major order: copy it");
    }
    const ImportedTensor imported = FromDLPack(manager.memory->GetBackend(), managed);
    PyCapsule_SetName(capsule.ptr(), kUsedName<Managed>);
    return nb::make_tuple(ImportedBytes(imported.buffer),
                          Kind(imported.layout.dtype.code, imported.layout.dtype.bits),
                          imported.layout.shape);
}

/// PyTorch exports only the tensors of the current device.
nb::tuple ImportCapsule(const Manager& manager, const nb::callable& export_tensor) {
    const DeviceGuard current(manager.memory->GetBackend());
    const nb::object capsule = export_tensor();
    if (auto* const tensor = FindUnused<DLManagedTensorVersioned>(capsule.ptr()))
        return TakeOver(manager, capsule, tensor);
    if (auto* const tensor = FindUnused<DLManagedTensor>(capsule.ptr()))
        return TakeOver(manager, capsule, tensor);
    throw InvalidArgument("that is not an unused DLPack capsule");
}

std::pair<int, int> FindDlDevice(const Bytes& bytes) {
    const DLDevice device = detail::GetDLDevice(detail::GetStorage(*bytes.buffer)->GetBackend(),
                                                bytes.buffer->GetType(), /*plain=*/true);
    return {device.device_type, device.device_id};
}

}  // namespace

void BindDlPack(nb::module_& module) {
    const nb::class_<ImportedBytes, Bytes> imported(module, "ImportedBytes");
    module.def("dlpack_device", &FindDlDevice);
    module.def("to_dlpack", &ExportCapsule, nb::arg("bytes"), nb::arg("kind"), nb::arg("shape"),
               nb::arg("consumer").none(), nb::arg("versioned"), nb::arg("copied"));
    module.def("from_dlpack", &ImportCapsule);
}

}  // namespace drv_gpu_lib::python
