#pragma once

#include <atomic>
#include <mutex>

#include "DrvGPU/core/allocation.hpp"

namespace drv_gpu_lib::detail {

/// Which side has a buffer. The caller has waited for the work that stands in the way. Thread-safe.
///
/// An *access* is a scope in which kernels have the memory, and a *mapping* one in which the host
/// has it. Scopes may overlap in any way. When the last of a kind ends, the memory goes to those of
/// the other kind, or else back to the side that had it before any.
class HandOver {
public:
    /// `mapping` is null where the memory is coherent.
    HandOver(IMapping* mapping, bool mapped) noexcept : mapping_(mapping), mapped_(mapped) {}

    [[nodiscard]] bool IsMapped() const noexcept { return mapped_; }
    void Set(bool mapped) {
        const std::lock_guard lock(mutex_);
        SetLocked(mapped);
    }

    /// Gives kernels what the host has, until TakeBack. False if they had it already.
    bool Lend() {
        const std::lock_guard lock(mutex_);
        if (!mapped_) return false;
        SetLocked(false);
        owed_to_host_ = true;
        return true;
    }
    [[nodiscard]] bool IsLent() const noexcept { return owed_to_host_; }
    void TakeBack() {
        const std::lock_guard lock(mutex_);
        if (owed_to_host_) SetLocked(true);
    }

    void BeginAccess() { BeginScope(accesses_, /*mapped=*/false); }
    /// Unless the kernels are `finished`, the memory stays with them until the next scope.
    void EndAccess(bool finished) {
        const std::lock_guard lock(mutex_);
        owed_to_host_ = --accesses_ == 0 && IsWantedByHost();
        if (finished && owed_to_host_) SetLocked(true);
    }

    void BeginMapping() { BeginScope(mappings_, /*mapped=*/true); }
    void EndMapping() {
        const std::lock_guard lock(mutex_);
        if (--mappings_ == 0 && IsWantedByDevice()) SetLocked(false);
    }

    [[nodiscard]] bool IsWantedByHost() const noexcept {
        return mappings_ != 0 || mapped_before_scopes_;
    }
    /// Whether EndMapping would give the memory to kernels.
    [[nodiscard]] bool IsAboutToUnmap() const noexcept {
        return mappings_ == 1 && IsWantedByDevice();
    }

private:
    [[nodiscard]] bool IsWantedByDevice() const noexcept {
        return accesses_ != 0 || !mapped_before_scopes_;
    }

    void BeginScope(std::atomic<unsigned>& count, bool mapped) {
        const std::lock_guard lock(mutex_);
        if (accesses_ == 0 && mappings_ == 0) mapped_before_scopes_ = mapped_ || owed_to_host_;
        SetLocked(mapped);
        ++count;
    }

    void SetLocked(bool mapped) {
        if (mapping_ != nullptr) mapped ? mapping_->Map() : mapping_->Unmap();
        mapped_ = mapped;
        owed_to_host_ = false;
    }

    IMapping* const mapping_;
    std::mutex mutex_;  // for changing any of the rest
    std::atomic<bool> mapped_;
    std::atomic<bool> mapped_before_scopes_{false};
    std::atomic<unsigned> accesses_{0};
    std::atomic<unsigned> mappings_{0};
    /// It is lent, or the end of an access failed to give it back.
    std::atomic<bool> owed_to_host_{false};
};

}  // namespace drv_gpu_lib::detail
