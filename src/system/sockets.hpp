#pragma once

#include <cstddef>

#include "src/system/shared_memory.hpp"

// Short messages with a descriptor, over a Unix socket of the caller's. Both calls throw
// InvalidArgument for any other kind of file, and std::system_error if the socket fails.
namespace drv_gpu_lib::detail {

/// `descriptor` may be -1.
void SendMessage(int socket, const void* data, std::size_t bytes, int descriptor);

struct Received {
    /// Fewer than were asked for if the message was cut short.
    std::size_t bytes = 0;
    Descriptor descriptor;
};

/// Waits for the first byte as the socket is set to, and for the rest two seconds at most.
[[nodiscard]] Received ReceiveMessage(int socket, void* data, std::size_t bytes);

}  // namespace drv_gpu_lib::detail
