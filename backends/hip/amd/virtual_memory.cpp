#include "backends/hip/amd/virtual_memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <list>
#include <utility>

#include "backends/release.hpp"
#include "src/system/system.hpp"
#include "src/system/text.hpp"

namespace drv_gpu_lib::detail {
namespace {

constexpr const char* kVariable = "DRVGPU_HIP_VIRTUAL_MEMORY";
/// hipDeviceAttributeVirtualMemoryManagementSupported, which ROCm 5.2's headers lack.
constexpr auto kHasVirtualMemory =
    static_cast<hipDeviceAttribute_t>(hipDeviceAttributeMemoryPoolsSupported + 1);

bool IsVirtualMemoryWanted() {
    const std::string value = GetEnvironment(kVariable).value_or("0");
    if (const std::optional<bool> on = ParseSwitch(value)) return *on;
    throw InvalidArgument(std::string(kVariable) + " is '" + value + "': choose 0 or 1");
}

/// One page and its mapping. It undoes however much of Map succeeded.
class AmdPage {
public:
    AmdPage(std::shared_ptr<HipDriver> driver, void* address, std::size_t bytes) noexcept
        : driver_(std::move(driver)), address_(address), bytes_(bytes) {}
    AmdPage(const AmdPage&) = delete;
    AmdPage& operator=(const AmdPage&) = delete;

    ~AmdPage() {
        const HipApi& api = driver_->GetApi();
        if (mapped_) ReleaseQuietly([&] { Unmap(); });
        if (handle_ != nullptr)
            ReleaseQuietly([&] { driver_->Release("hipMemRelease", api.MemRelease, handle_); });
    }

    void Map(const HipPageProperties& properties, const std::vector<HipAccess>& users) {
        const HipApi& api = driver_->GetApi();
        driver_->Call("hipMemCreate", bytes_, api.MemCreate, &handle_, bytes_, &properties, 0ULL);
        driver_->Call("hipMemMap", bytes_, api.MemMap, address_, bytes_, std::size_t{0}, handle_,
                      0ULL);
        mapped_ = true;
        driver_->Call("hipMemSetAccess", bytes_, api.MemSetAccess, address_, bytes_, users.data(),
                      users.size());
    }

private:
    void Unmap() const {
        driver_->Call("hipMemUnmap", bytes_, driver_->GetApi().MemUnmap, address_, bytes_);
        // Through ROCm 7.2 the host's mapping of the page is left behind, and keeps it from the
        // device until the whole reservation goes. If this fails, that is still so.
        static_cast<void>(mmap(address_, bytes_, PROT_NONE,
                               MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    }

    std::shared_ptr<HipDriver> driver_;
    void* address_;
    std::size_t bytes_;
    void* handle_ = nullptr;
    bool mapped_ = false;
};

}  // namespace

AddressRanges& GetAmdReservations() {
    static auto* const reservations = new AddressRanges;
    return *reservations;
}

AmdVirtualMemory::AmdVirtualMemory(std::shared_ptr<HipDriver> driver) : driver_(std::move(driver)) {
    if (!IsVirtualMemoryWanted()) return;
    const HipApi& api = driver_->GetApi();
    const int own = driver_->GetInfo().index;
    int supported = 0;
    // ROCm 6.0 lacks it. 6.3 refuses a hipMemset that crosses mappings, the application's too.
    if (!driver_->IsAtLeast(7, 2) ||
        driver_->Try(api.DeviceGetAttribute, &supported, kHasVirtualMemory, own) != hipSuccess ||
        supported == 0) {
        throw Unsupported(std::string(kVariable) +
                          " needs ROCm 7.2 or later, and a device with virtual memory");
    }
    properties_.location.device = own;
    for (int device = 0, count = static_cast<int>(CountHipDevices(api)); device < count; ++device) {
        int reaches = 1;
        if (device != own)
            driver_->Call("hipDeviceCanAccessPeer", 0, api.DeviceCanAccessPeer, &reaches, device,
                          own);
        if (reaches != 0) users_.emplace_back().location.device = device;
    }
    std::size_t least = 0;
    driver_->Call("hipMemGetAllocationGranularity", 0, api.MemGetAllocationGranularity, &least,
                  &properties_, 0);
    page_size_ = std::max(least, 2 * kMiB);
}

Allocation AmdVirtualMemory::ReserveAddresses(std::size_t bytes) {
    // The runtime may ignore an alignment, so the range has a page to spare.
    const std::size_t padded = bytes + page_size_;
    void* base = nullptr;
    driver_->Call("hipMemAddressReserve", bytes, driver_->GetApi().MemAddressReserve, &base, padded,
                  std::size_t{0}, nullptr, 0ULL);
    auto* const aligned = CastBits<void*>(AlignUp(CastBits<std::uintptr_t>(base), page_size_));
    auto owner = Own(base, [driver = driver_, padded](void* dying) {
        GetAmdReservations().Remove(dying);
        driver->Call("hipMemAddressFree", 0, driver->GetApi().MemAddressFree, dying, padded);
    });
    GetAmdReservations().Add(base, padded, MemoryType::Device);
    return {{aligned}, bytes, std::move(owner)};
}

Allocation AmdVirtualMemory::CommitPages(void* address, std::size_t bytes) {
    // The runtime rejects mappings of unequal size in one reservation, so each is one page.
    auto pages = std::make_shared<std::list<AmdPage>>();
    for (std::size_t at = 0; at < bytes; at += page_size_) {
        pages->emplace_back(driver_, static_cast<std::byte*>(address) + at, page_size_)
            .Map(properties_, users_);
    }
    return {{address}, bytes, std::move(pages)};
}

}  // namespace drv_gpu_lib::detail
