// One process writes frames to device memory, and another reads them there.

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "example.hpp"

namespace {

using namespace drv_gpu_lib;

constexpr std::size_t kFrameBytes = 8 * kMiB;
constexpr std::uint8_t kFrames = 10;

/// The two pass one byte back and forth, to say whose turn it is.
void Pass(int socket) {
    example::Check(send(socket, "!", 1, MSG_NOSIGNAL) == 1, "the other process is there");
}

void AwaitTurn(int socket) {
    char byte = 0;
    example::Check(read(socket, &byte, 1) == 1, "the other process is there");
}

void Produce(int socket, MemoryManager& memory) {
    const auto frame =
        memory.AllocateBuffer(kFrameBytes, {MemoryType::Device, {}, MemoryFlags::Shareable});
    const SharedEvent written(memory.GetBackend());
    SendBuffer(socket, *frame);
    SendEvent(socket, written);
    for (std::uint8_t number = 1; number <= kFrames; ++number) {
        FillAsync(*frame, kFrameBytes, number);
        written.Record();
        Pass(socket);
        AwaitTurn(socket);
    }
}

void Consume(int socket, MemoryManager& memory) {
    const std::shared_ptr<IMemoryBuffer> frame = ReceiveBuffer(socket, memory);
    const SharedEvent written = ReceiveEvent(socket, memory.GetBackend());
    std::vector<std::uint8_t> seen(frame->GetSize());
    for (std::uint8_t number = 1; number <= kFrames; ++number) {
        AwaitTurn(socket);
        written.EnqueueWait();  // The default stream waits for the producer's work.
        Copy(seen.data(), *frame, seen.size());
        example::Check(seen == std::vector<std::uint8_t>(kFrameBytes, number), "the frame arrived");
        Pass(socket);
    }
}

}  // namespace

int main() {
    // A driver does not survive a fork, so each process opens the device afterwards.
    std::array<int, 2> ends{};
    const pid_t child = socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0 ? fork() : -1;
    if (child < 0) return 1;
    const int socket = ends.at(child == 0 ? 0 : 1);
    close(ends.at(child == 0 ? 1 : 0));
    const int own = example::Run([&] {
        DrvGPU gpu;
        gpu.Initialize();
        (child == 0 ? Consume : Produce)(socket, gpu.GetMemoryManager());
    });
    close(socket);
    int other = 0;
    if (child != 0) waitpid(child, &other, 0);
    return own == 0 && other != 0 ? 1 : own;
}
