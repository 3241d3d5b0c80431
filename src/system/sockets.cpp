#include "src/system/sockets.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <string>
#include <system_error>

#include "DrvGPU/core/errors.hpp"

namespace drv_gpu_lib::detail {
namespace {

/// A message of one piece, with room for descriptors and for what the socket's options add.
struct Envelope {
    Envelope(void* data, std::size_t bytes) noexcept : piece{data, bytes} {
        header.msg_iov = &piece;
        header.msg_iovlen = 1;
        header.msg_control = control.data();
        header.msg_controllen = control.size();
    }
    Envelope(const Envelope&) = delete;
    Envelope& operator=(const Envelope&) = delete;
    ~Envelope() = default;

    iovec piece;
    alignas(cmsghdr) std::array<char, 512> control{};
    msghdr header{};
};

/// -1 if it is no socket.
int GetSocketOption(int socket, int option) noexcept {
    int value = -1;
    socklen_t size = sizeof value;
    getsockopt(socket, SOL_SOCKET, option, &value, &size);
    return value;
}

/// Other sockets would drop the descriptor and report nothing.
void RequireUnixSocket(int socket) {
    if (GetSocketOption(socket, SO_DOMAIN) == AF_UNIX) return;
    throw InvalidArgument("descriptor " + std::to_string(socket) + " is not an open Unix socket");
}

template <typename Call>
auto RepeatIfInterrupted(Call call) {
    for (;;) {
        if (const auto result = call(); result >= 0 || errno != EINTR) return result;
    }
}

/// Each repeat of a blocking call starts the socket's timeout afresh, so this keeps it as well.
template <typename Call>
ssize_t BlockWithin(int socket, int timeout_option, Call call) {
    timeval limit{};
    socklen_t size = sizeof limit;
    getsockopt(socket, SOL_SOCKET, timeout_option, &limit, &size);
    const auto timeout =
        std::chrono::seconds(limit.tv_sec) + std::chrono::microseconds(limit.tv_usec);
    const auto start = std::chrono::steady_clock::now();
    return RepeatIfInterrupted([&] {
        const bool late =
            timeout.count() != 0 && std::chrono::steady_clock::now() - start > timeout;
        return call(late ? MSG_DONTWAIT : 0);
    });
}

/// Keeps the first descriptor in `kept`, and closes the others. Returns how many came.
std::size_t TakeDescriptors(msghdr& header, Descriptor& kept) noexcept {
    constexpr int kSendersProcess = 4;  // SCM_PIDFD, which SO_PASSPIDFD adds to each message
    std::size_t count = 0;
    for (cmsghdr* part = CMSG_FIRSTHDR(&header); part != nullptr;
         part = CMSG_NXTHDR(&header, part)) {
        const bool sent = part->cmsg_type == SCM_RIGHTS;
        if (part->cmsg_level != SOL_SOCKET || (!sent && part->cmsg_type != kSendersProcess))
            continue;
        for (std::size_t at = 0; CMSG_LEN(at) < part->cmsg_len; at += sizeof(int)) {
            int number = -1;
            std::memcpy(&number, CMSG_DATA(part) + at, sizeof number);
            Descriptor descriptor(number);
            if (sent && kept.Get() < 0) kept = std::move(descriptor);
            count += sent ? 1 : 0;
        }
    }
    return count;
}

bool AwaitInput(int socket, std::chrono::steady_clock::time_point deadline) {
    return RepeatIfInterrupted([&] {
               const auto left = std::chrono::ceil<std::chrono::milliseconds>(
                   deadline - std::chrono::steady_clock::now());
               pollfd wanted{socket, POLLIN, 0};
               return left.count() <= 0 ? 0 : poll(&wanted, 1, static_cast<int>(left.count()));
           }) > 0;
}

}  // namespace

void SendMessage(int socket, const void* data, std::size_t bytes, int descriptor) {
    RequireUnixSocket(socket);
    Envelope envelope(const_cast<void*>(data), bytes);
    envelope.header.msg_controllen = descriptor < 0 ? 0 : CMSG_SPACE(sizeof descriptor);
    if (cmsghdr* const part = CMSG_FIRSTHDR(&envelope.header)) {
        part->cmsg_level = SOL_SOCKET;
        part->cmsg_type = SCM_RIGHTS;
        part->cmsg_len = CMSG_LEN(sizeof descriptor);
        std::memcpy(CMSG_DATA(part), &descriptor, sizeof descriptor);
    }
    // A Unix socket takes a message this short whole, or not at all.
    if (BlockWithin(socket, SO_SNDTIMEO, [&](int flags) {
            return sendmsg(socket, &envelope.header, flags | MSG_NOSIGNAL);
        }) < 0) {
        throw std::system_error(errno, std::generic_category(), "sending on the socket");
    }
}

Received ReceiveMessage(int socket, void* data, std::size_t bytes) {
    RequireUnixSocket(socket);
    const bool may_come_in_parts = GetSocketOption(socket, SO_TYPE) == SOCK_STREAM;
    Received received;
    std::size_t descriptors = 0;
    std::chrono::steady_clock::time_point deadline;
    do {
        const bool first = received.bytes == 0;
        Envelope envelope(static_cast<char*>(data) + received.bytes, bytes - received.bytes);
        const ssize_t count = BlockWithin(socket, SO_RCVTIMEO, [&](int flags) {
            return recvmsg(socket, &envelope.header,
                           MSG_CMSG_CLOEXEC | (first ? flags : MSG_DONTWAIT));
        });
        if (count < 0 && first) {
            throw std::system_error(errno, std::generic_category(), "receiving from the socket");
        }
        if (count < 0) break;
        descriptors += TakeDescriptors(envelope.header, received.descriptor);
        if (count == 0 && first) {
            throw std::system_error(ECONNRESET, std::generic_category(), "the socket was closed");
        }
        if (count == 0) break;
        if (descriptors > 1) throw InvalidArgument("the message has more than one descriptor");
        if ((envelope.header.msg_flags & MSG_CTRUNC) != 0) {
            throw std::system_error(EMFILE, std::generic_category(), "receiving a descriptor");
        }
        if (first) deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
        received.bytes += static_cast<std::size_t>(count);
    } while (received.bytes < bytes && may_come_in_parts && AwaitInput(socket, deadline));
    return received;
}

}  // namespace drv_gpu_lib::detail
