// Plugin: the memory fraction. It limits PyTorch, and not the libraries that share its pool.

#include <algorithm>
#include <cmath>

#include "python/common/library_blocks.hpp"
#include "python/torch/plugin.hpp"

namespace drv_gpu_lib::pytorch {

double Plugin::GetFraction(int device) {
    const Guard guard(*this);
    const auto chosen = fractions_.find(device);
    return chosen == fractions_.end() ? 1 : chosen->second;
}

void Plugin::SetFraction(int device, double fraction) {
    if (std::isnan(fraction) || fraction < 0 || fraction > 1)
        throw InvalidArgument("a fraction is from 0 to 1");
    const Guard guard(*this);
    fractions_[device] = fraction;
    has_fractions_ = std::any_of(fractions_.begin(), fractions_.end(),
                                 [](const auto& entry) { return entry.second < 1; });
}

void Plugin::PlaceWithinFraction(LiveBlock& block, const AllocationOptions& options) {
    MemoryManager& memory = *block.memory;
    detail::ManagerState& state = detail::GetState(memory);
    const double fraction = GetFraction(block.device);
    if (fraction == 1) {
        Place(block, options);
        return;
    }
    if (const auto hole = block.heap ? block.heap->TryAllocate(block.info.size) : std::nullopt) {
        block.info.address = hole->begin;
        block.info.size = hole->size;
        return;
    }

    const auto limit = static_cast<std::size_t>(
        fraction * static_cast<double>(memory.GetBackend().GetDeviceInfo().total_memory));
    const std::size_t slab = block.heap ? block.heap->GetForeignGrowth(block.info.size) : 0;
    const std::size_t needed = std::max(block.info.size, slab);
    Ledger::Held held;
    const auto fits = [&] {
        const Guard guard(*this);
        static_cast<void>(GetDevice(block.device));
        held = FindLedger(block.device)->GetHeld();
        return detail::SaturatingAdd(held.bytes, needed) <= limit;
    };
    if (!fits() && !(Relieve(memory) && fits()))
        throw OutOfMemory("that is above PyTorch's memory fraction");
    if (!block.heap && !block.home && options.flags == MemoryFlags::Default) {
        block.info.address = reinterpret_cast<std::uintptr_t>(
            python::TryAllocateUnits(memory, block.info.size, options.stream));
        if (block.info.address != 0) return;
    }

    // The pool's idle memory counts as PyTorch's, and goes back before the pool passes the limit.
    const std::size_t idle = state.GetIdleBytes();
    const std::size_t all = state.GetReservedBytes(MemoryType::Device) + held.foreign;
    const std::size_t others = all - std::min(all, held.bytes + idle);
    if (slab != 0 && held.bytes + idle + slab > limit)
        memory.Trim(MemoryType::Device, limit - held.bytes - slab);
    try {
        state.WithinBudget(limit - held.foreign + others, [&] { Place(block, options); });
    } catch (const OutOfMemory&) {
        if (others == 0) throw;
        Place(block, options);  // The holes between another library's blocks are not PyTorch's.
    }
}

}  // namespace drv_gpu_lib::pytorch
