#pragma once

#include <sys/socket.h>

#include <array>
#include <cstddef>
#include <filesystem>
#include <iterator>
#include <stdexcept>

#include "src/system/shared_memory.hpp"

namespace drv_gpu_lib::test {

struct SocketPair {
    explicit SocketPair(int type = SOCK_STREAM) {
        std::array<int, 2> ends{};
        if (socketpair(AF_UNIX, type, 0, ends.data()) != 0)
            throw std::runtime_error("no socket pair");
        sender = detail::Descriptor(ends[0]);
        receiver = detail::Descriptor(ends[1]);
    }

    detail::Descriptor sender;
    detail::Descriptor receiver;
};

[[nodiscard]] inline std::ptrdiff_t CountDescriptors() {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

}  // namespace drv_gpu_lib::test
