#include <vector>

#include "DrvGPU/detail/system/process.hpp"
#include "src/transfer/copy_team.hpp"
#include "src/transfer/kernel_moves.hpp"
#include "src/transfer/routing.hpp"

namespace drv_gpu_lib {

void WarmUpCopies(IBackend& backend) {
    using detail::Staging;
    detail::RequireRunningProcess();
    detail::StartCopyThreads(kUnlimited);
    // A stream of its own, so that it follows none of the application's work.
    const Stream stream(backend);
    const detail::Channel channel{&backend, StreamRef(stream).Resolve(backend)};
    detail::AndDrain(channel, [&] {
        const Staging::Lease first_half(channel, detail::kLargestRequest);
        const Staging::Lease second_half(channel, detail::kLargestRequest);
    });
    // Drivers also prepare each kind of copy, and each kernel, at its first use.
    const Allocation memory = backend.AllocateMemory({kMiB});
    const detail::Endpoint device{&backend, {Space::Device, memory.block.pointer, 0}, nullptr};
    std::vector<std::byte> bytes(memory.size);
    const detail::Endpoint host{nullptr, {Space::Pageable, bytes.data(), 0}, nullptr};
    std::vector<MovePiece> pieces(detail::kLeastBatch);
    for (std::size_t i = 0; i < pieces.size(); ++i) pieces[i] = {2 * i, 2 * i, 1};
    detail::AndDrain(channel, [&] {
        detail::EnqueueCopy(channel, device, host, bytes.size());
        detail::EnqueueBatch(channel, {{device, host, 0, pieces.size()}}, pieces);
        detail::EnqueueCopy(channel, host, device, bytes.size());
    });
}

}  // namespace drv_gpu_lib
