#include "src/order/open_backends.hpp"
#include "DrvGPU/core/errors.hpp"
#include "src/core/protected_ranges.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>

namespace drv_gpu_lib::detail {
namespace {

struct OpenBackends {
    /// Never destroyed: static objects may copy at exit.
    static OpenBackends& Get() {
        static auto* const open = new OpenBackends;
        return *open;
    }

    /// Oldest first.
    std::vector<std::shared_ptr<IBackend>> List() {
        std::vector<std::shared_ptr<IBackend>> alive;
        const std::lock_guard lock(mutex);
        alive.reserve(all.size());
        for (const std::weak_ptr<IBackend>& weak : all) {
            if (std::shared_ptr<IBackend> backend = weak.lock())
                alive.push_back(std::move(backend));
        }
        return alive;
    }

    std::mutex mutex;
    std::vector<std::weak_ptr<IBackend>> all;
    /// Whether any has ever had device memory with addresses.
    std::atomic<bool> have_addresses{false};
    std::atomic<bool> have_handles{false};
};

}  // namespace

bool KnowsAddresses(IBackend& backend, const BackendTraits& traits) {
    return traits.recognises_pointers && backend.Find<IPointerImport>() != nullptr;
}

void ListAsOpen(IBackend& backend, const BackendTraits& traits) {
    OpenBackends& open = OpenBackends::Get();
    const std::lock_guard lock(open.mutex);
    const auto has_gone = [](const std::weak_ptr<IBackend>& weak) { return weak.expired(); };
    open.all.erase(std::remove_if(open.all.begin(), open.all.end(), has_gone), open.all.end());
    open.all.push_back(backend.weak_from_this());
    if (KnowsAddresses(backend, traits)) open.have_addresses = true;
    if (traits.device_memory_is_handle) open.have_handles = true;
}

std::shared_ptr<IBackend> FindOldestWithManager() {
    for (const std::shared_ptr<IBackend>& backend : OpenBackends::Get().List()) {
        if (DeviceContext::Of(*backend).GetManagerCount() != 0) return backend;
    }
    return nullptr;
}

std::shared_ptr<IBackend> FindByContext(const void* context) {
    for (const std::shared_ptr<IBackend>& backend : OpenBackends::Get().List()) {
        if (backend->GetNativeContext() == context) return backend;
    }
    return nullptr;
}

IBackend* PointerOwners::Find(const void* pointer) {
    constexpr std::size_t kAnswers = 256;
    if (OpenBackends::Get().have_handles && IsProtectedHandle(pointer)) {
        throw InvalidArgument(
            FormatAddress(pointer) +
            " is Device memory that has no address: pass its buffer, or a DevicePointer");
    }
    if (pointer == nullptr || !OpenBackends::Get().have_addresses) return nullptr;
    if (!listed_) {
        for (std::shared_ptr<IBackend>& backend : OpenBackends::Get().List()) {
            const BackendTraits& traits = DeviceContext::Of(*backend).GetTraits();
            if (!KnowsAddresses(*backend, traits)) continue;
            granule_bits_ = std::min(granule_bits_, FloorLog2(traits.address_granule));
            backends_.push_back(std::move(backend));
        }
        listed_ = true;
        return Ask(pointer);
    }
    answers_.resize(kAnswers);
    const std::uintptr_t granule = reinterpret_cast<std::uintptr_t>(pointer) >> granule_bits_;
    Answer& answer = answers_[granule % kAnswers];
    if (answer.granule != granule) answer = {granule, Ask(pointer)};
    return answer.owner;
}

IBackend* PointerOwners::Ask(const void* pointer) {
    IBackend* same_driver = nullptr;
    for (const std::shared_ptr<IBackend>& backend : backends_) {
        auto* const driver = backend->Find<IPointerImport>();
        Space space = Space::Pageable;
        // A device that has failed is no reason to refuse a copy that may not concern it.
        Succeeds([&] { space = driver->ClassifyHostRange(pointer, 1); });
        if (space != Space::Device) continue;
        // AMD's HIP takes the host memory of AMD's OpenCL for its own device's.
        if (FindProtected(pointer).value_or(MemoryType::Device) != MemoryType::Device)
            return nullptr;
        // A backend refuses to import the memory of another device.
        const auto import = [&] {
            static_cast<void>(driver->ImportPointer(const_cast<void*>(pointer), 0, std::nullopt));
        };
        if (Succeeds(import)) return backend.get();
        same_driver = backend.get();
    }
    return same_driver;
}

}  // namespace drv_gpu_lib::detail
