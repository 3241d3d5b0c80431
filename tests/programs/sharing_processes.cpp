// Two processes that may not trace each other share buffers and an event. The sender is killed, and
// the receiver goes on reading.

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "examples/example.hpp"
#include "tests/support/test_kernels.hpp"

namespace {

using namespace drv_gpu_lib;
using example::Check;

constexpr std::size_t kWords = 4 * kMiB;
constexpr std::size_t kBytes = kWords * sizeof(std::uint32_t);
constexpr std::uint32_t kRounds = 200;

/// As a container does, this denies every call that reaches into another process.
void DropTracingRights() {
    const auto deny_if = [](std::uint32_t call, std::uint8_t skip) {
        return sock_filter{BPF_JMP | BPF_JEQ | BPF_K, skip, 0, call};
    };
    std::array<sock_filter, 7> rules = {{
        {BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
        deny_if(SYS_ptrace, 4),
        deny_if(SYS_pidfd_getfd, 3),
        deny_if(SYS_process_vm_readv, 2),
        deny_if(SYS_process_vm_writev, 1),
        {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW},
        {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | EPERM},
    }};
    const sock_fprog program{rules.size(), rules.data()};
    Check(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
              prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0,
          "the filter was installed");
}

void Tell(int socket) {
    Check(send(socket, "!", 1, MSG_NOSIGNAL) == 1, "the other process is there");
}

void Hear(int socket) {
    char byte = 0;
    Check(read(socket, &byte, 1) == 1, "the other process has answered");
}

bool Holds(IMemoryBuffer& buffer, std::uint32_t value, std::size_t count = kWords) {
    std::vector<std::uint32_t> words(count);
    Copy(words.data(), {buffer, kBytes - (4 * count)}, 4 * count);
    return std::all_of(words.begin(), words.end(),
                       [&](std::uint32_t word) { return word == value; });
}

/// Checks that the second half of `round`'s calls leave descriptors and addresses as they were.
template <typename Round>
void RepeatWithoutLeaks(DrvGPU& gpu, Round round) {
    const auto measure = [&] {
        gpu.Synchronize();
        std::size_t pages = 0;
        std::ifstream("/proc/self/statm") >> pages;
        return std::pair(std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}),
                         pages * 4096);
    };
    for (std::uint32_t i = 0; i < kRounds / 2; ++i) round(i);
    const auto [descriptors, addresses] = measure();
    for (std::uint32_t i = kRounds / 2; i < kRounds; ++i) round(i);
    Check(measure().first <= descriptors, "no descriptor has leaked");
    // A leak would be 1,600 MiB. Allocators and sanitizers take addresses of their own.
    Check(measure().second < addresses + (200 * kMiB), "no addresses have leaked");
}

/// Throws Unsupported where the device cannot share.
std::shared_ptr<IMemoryBuffer> AllocateShareable(DrvGPU& gpu) {
    gpu.Initialize();
    return gpu.GetMemoryManager().AllocateBuffer(kBytes,
                                                 {MemoryType::Device, {}, MemoryFlags::Shareable});
}

bool HasEvents(DrvGPU& gpu) {
    return gpu.GetBackend().Find<ISharedEvents>() != nullptr;
}

void Send(int socket) {
    DrvGPU gpu;
    const auto kept = AllocateShareable(gpu);
    RepeatWithoutLeaks(gpu, [&](std::uint32_t round) {
        const auto buffer = AllocateShareable(gpu);
        FillAsync({*buffer, kBytes - 64}, 64, round);
        SendBuffer(socket, *buffer);
        Hear(socket);
        Check(Holds(*buffer, round + 1, 16), "the sender sees the receiver's write");
    });

    SendBuffer(socket, *kept);
    std::optional<SharedEvent> written;
    if (HasEvents(gpu)) SendEvent(socket, written.emplace(gpu.GetBackend()));
    Hear(socket);
    for (std::uint32_t value = 0; value <= 100; ++value) FillAsync(*kept, kBytes, value);
    written ? written->Record() : kept->Wait();
    Tell(socket);

    // This record is still pending when the process is killed.
    Hear(socket);
    if (written && gpu.GetBackend().GetDeviceInfo().is_gpu) {
        const auto kernels = test::CompileTestKernels(gpu.GetBackend());
        kernels->Run("set_slowly", {1, nullptr, 1},
                     {*kept, std::size_t{0}, 0U, 2'000'000'000U, 0U});
        written->Record();
        Tell(socket);
        pause();
    }
    Tell(socket);
    pause();
}

void Receive(int socket, pid_t sender) {
    DrvGPU gpu;
    static_cast<void>(AllocateShareable(gpu));
    MemoryManager& memory = gpu.GetMemoryManager();
    RepeatWithoutLeaks(gpu, [&](std::uint32_t round) {
        {
            const auto buffer = ReceiveBuffer(socket, memory);
            Check(buffer->GetSize() == kBytes && Holds(*buffer, round, 16),
                  "the receiver sees the sender's write");
            Fill({*buffer, kBytes - 64}, 64, round + 1);
        }
        Tell(socket);
    });

    const auto kept = ReceiveBuffer(socket, memory);
    Check(Holds(*kept, 0) && memory.GetAllocationCount() == 0, "it is zero, and not counted");
    std::optional<SharedEvent> written;
    if (HasEvents(gpu)) written = ReceiveEvent(socket, gpu.GetBackend());
    Tell(socket);
    Hear(socket);
    if (written) written->EnqueueWait();
    Check(Holds(*kept, 100), "the event has ordered the read");

    Tell(socket);
    Hear(socket);
    siginfo_t ended{};
    Check(kill(sender, SIGKILL) == 0 &&
              waitid(P_PID, static_cast<id_t>(sender), &ended, WEXITED | WNOWAIT) == 0,
          "the sender is dead");
    if (written && gpu.GetBackend().GetDeviceInfo().is_gpu) {
        bool refused = false;
        try {
            written->Wait();
        } catch (const DeviceError&) {
            refused = true;
        }
        Check(refused, "a wait for a dead recorder fails");
    }
    // This would get the sender's pages, if they had gone back.
    Fill(*AllocateShareable(gpu), kBytes, std::uint32_t{7});
    Check(Holds(*kept, 100), "the pages have outlived the sender");
}

}  // namespace

int main() {
    std::array<int, 2> ends{};
    if (example::Run(DropTracingRights) != 0 ||
        socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0)
        return 1;
    const pid_t sender = fork();
    if (sender < 0) return 1;
    close(ends.at(sender == 0 ? 1 : 0));
    if (sender == 0) _exit(example::Run([&] { Send(ends[0]); }));
    const int status = example::Run([&] { Receive(ends[1], sender); });
    kill(sender, SIGKILL);
    waitpid(sender, nullptr, 0);
    return status;
}
