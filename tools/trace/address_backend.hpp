#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "DrvGPU/core/abilities.hpp"
#include "DrvGPU/core/i_backend.hpp"
#include "tools/trace/trace.hpp"

namespace drv_gpu_lib::tools {

struct AddressRange {
    std::uintptr_t begin = 0;
    std::size_t bytes = 0;
};

/// A device with addresses and no memory, on which a pool of any size costs only its bookkeeping.
/// It grows in pages of 2 MiB as CUDA does, its streams are always idle, and it refuses copies.
/// For one thread.
class AddressBackend final : public IBackend, public IVirtualMemory {
public:
    explicit AddressBackend(std::size_t total_memory);

    /// What is held from the driver now, by address. Pages that lie side by side are one range.
    [[nodiscard]] std::vector<AddressRange> ListHeld(Side side) const;
    [[nodiscard]] std::size_t GetHeldBytes(Side side) const noexcept {
        return (*held_)[side].bytes;
    }

    [[nodiscard]] BackendType GetType() const noexcept override { return BackendType::CPU; }
    [[nodiscard]] const DeviceInfo& GetDeviceInfo() const noexcept override { return info_; }
    [[nodiscard]] std::optional<std::size_t> GetFreeMemory() const override { return std::nullopt; }
    [[nodiscard]] void* GetNativeContext() const noexcept override { return held_.get(); }
    [[nodiscard]] void* GetNativeDevice() const noexcept override { return nullptr; }
    [[nodiscard]] bool IsDivisible(MemoryType /*type*/) const noexcept override { return true; }

    [[nodiscard]] std::size_t GetPageSize() const noexcept override { return 2 * kMiB; }
    [[nodiscard]] Allocation ReserveAddresses(std::size_t bytes) override;
    [[nodiscard]] Allocation CommitPages(void* address, std::size_t bytes) override;

protected:
    [[nodiscard]] Allocation AllocateFromDriver(const AllocationRequest& request) override;
    [[nodiscard]] std::shared_ptr<IQueue> OpenDefaultQueue() override;
    [[nodiscard]] std::shared_ptr<IQueue> CreateQueue(bool timed) override;
    [[nodiscard]] std::shared_ptr<IQueue> BorrowQueue(void* native) override;
    [[nodiscard]] bool HasContextWait() const noexcept override { return true; }

private:
    struct Held {
        std::map<std::uintptr_t, std::size_t> ranges;
        std::size_t bytes = 0;
    };

    [[nodiscard]] Allocation Hold(Side side, std::uintptr_t begin, std::size_t bytes);

    DeviceInfo info_;
    std::shared_ptr<BySide<Held>> held_ = std::make_shared<BySide<Held>>();
    /// Above the addresses of the process, so that none is taken for real memory.
    std::uintptr_t next_address_ = std::uintptr_t{1} << 52U;
    std::uintptr_t last_queue_ = 0;
};

}  // namespace drv_gpu_lib::tools
