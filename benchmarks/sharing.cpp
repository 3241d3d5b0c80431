// A buffer of 1 GiB goes to another process, and to OpenCL.

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>
#include <system_error>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "benchmarks/harness.hpp"
#include "tools/workloads/timing.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

constexpr const char* kReceiverVariable = "DRVGPU_BENCHMARK_RECEIVER";

/// The other side adds 1 to the last word, which shows that it has the pages and not a copy.
void CountVisit(IMemoryBuffer& buffer) {
    std::uint32_t visits = 0;
    Copy(&visits, {buffer, kGiB - 4}, 4);
    ++visits;
    Copy({buffer, kGiB - 4}, &visits, 4);
}

/// The median time of `hand_over(buffer)`, which returns the seconds until the other side had it.
template <typename HandOver>
Result TimeHandOvers(IBackend& backend, HandOver hand_over) {
    constexpr std::uint32_t kTurns = 21;
    MemoryManager memory(&backend);
    const auto buffer =
        memory.AllocateBuffer(kGiB, {MemoryType::Device, {}, MemoryFlags::Shareable});
    std::vector<double> seconds(kTurns);
    for (double& turn : seconds) turn = hand_over(*buffer);
    std::uint32_t visits = 0;
    Copy(&visits, {*buffer, kGiB - 4}, 4);
    if (visits != kTurns) throw DeviceError("the other side did not write to the same pages");
    const double first = seconds.front();
    std::sort(seconds.begin(), seconds.end());
    Result result{seconds[kTurns / 2], {{"first_ns", first * 1e9}}};

    const auto pinned = memory.AllocateBuffer(kGiB, MemoryType::Shared);
    const auto down_and_up = [&] {
        Copy(*pinned, *buffer, kGiB);
        Copy(*buffer, *pinned, kGiB);
    };
    result.AddPeer("through-pinned-memory", {tools::TimeInTurns(kDuration, {down_and_up}).front()});
    return result;
}

/// This program again, with the other end of a socket as its standard input.
class ReceiverProcess {
public:
    ReceiverProcess() {
        std::array<int, 2> ends{};
        if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
            throw std::system_error(errno, std::generic_category());
        socket_ = ends[0];
        std::string program = "/proc/self/exe";
        std::string variable = std::string(kReceiverVariable) + "=1";
        const std::array<char*, 2> arguments = {program.data(), nullptr};
        std::vector<char*> environment = {variable.data()};
        for (char** entry = environ; environment.back() != nullptr; ++entry)
            environment.push_back(*entry);
        posix_spawn_file_actions_t actions{};
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
        // If this fails, so does the first Hear.
        posix_spawn(&child_, program.c_str(), &actions, nullptr, arguments.data(),
                    environment.data());
        posix_spawn_file_actions_destroy(&actions);
        close(ends[1]);
    }
    ReceiverProcess(const ReceiverProcess&) = delete;
    ReceiverProcess& operator=(const ReceiverProcess&) = delete;
    ~ReceiverProcess() {
        close(socket_);
        if (child_ > 0) waitpid(child_, nullptr, 0);
    }

    [[nodiscard]] int GetSocket() const noexcept { return socket_; }
    void Hear() const {
        char byte = 0;
        if (read(socket_, &byte, 1) != 1) throw DeviceError("the receiver has ended");
    }

private:
    int socket_ = -1;
    pid_t child_ = 0;
};

Result TimeSending(IBackend& backend) {
    const ReceiverProcess receiver;
    receiver.Hear();
    return TimeHandOvers(backend, [&](IMemoryBuffer& buffer) {
        const double seconds = tools::TimeOnce([&] {
            SendBuffer(receiver.GetSocket(), buffer);
            receiver.Hear();
        });
        receiver.Hear();
        return seconds;
    });
}

Result TimeSharingWithOpenCl(IBackend& backend) {
    const DrvGPU opencl(CreateBackend(BackendType::OPENCL));
    return TimeHandOvers(backend, [&](IMemoryBuffer& buffer) {
        std::shared_ptr<IMemoryBuffer> view;
        const double seconds =
            tools::TimeOnce([&] { view = ShareBuffer(buffer, opencl.GetMemoryManager()); });
        CountVisit(*view);
        return seconds;
    });
}

}  // namespace

bool ServeAsReceiver() {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): there are no threads yet.
    if (std::getenv(kReceiverVariable) == nullptr) return false;
    const DrvGPU gpu(CreateBackend(BackendType::CUDA));
    const auto tell = [] { return send(STDIN_FILENO, "!", 1, MSG_NOSIGNAL) == 1; };
    for (char next = 0; tell() && recv(STDIN_FILENO, &next, 1, MSG_PEEK) == 1;) {
        const auto buffer = ReceiveBuffer(STDIN_FILENO, gpu.GetMemoryManager());
        if (tell()) CountVisit(*buffer);
    }
    return true;
}

void RegisterSharing(const std::shared_ptr<IBackend>& backend) {
    Register(backend, "share/process/1GiB/DrvGPU", [=] { return TimeSending(*backend); });
    const std::vector<DeviceInfo> others = ProbeBackend(BackendType::OPENCL).devices;
    if (others.empty() || others.front().name != backend->GetDeviceInfo().name) return;
    Register(backend, "share/OpenCL/1GiB/DrvGPU", [=] { return TimeSharingWithOpenCl(*backend); });
}

}  // namespace drv_gpu_lib::benchmarks
