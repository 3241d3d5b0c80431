// What arrives on a socket is not to be trusted.

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <random>
#include <system_error>
#include <thread>

#include "src/memory/shared_message.hpp"
#include "src/system/sockets.hpp"
#include "tests/support/device_test.hpp"
#include "tests/support/sockets.hpp"

namespace drv_gpu_lib::test {
namespace {

class SharedMessages : public ::testing::Test {
protected:
    void TearDown() override { EXPECT_EQ(CountDescriptors(), descriptors_); }

    [[nodiscard]] std::shared_ptr<IMemoryBuffer> Receive(const SocketPair& pair) const {
        return ReceiveBuffer(pair.receiver.Get(), gpu_.GetMemoryManager());
    }
    /// Sends the first `bytes` of a message, and closes the socket.
    [[nodiscard]] std::shared_ptr<IMemoryBuffer> Deliver(const SharedHandle& message,
                                                         std::size_t bytes,
                                                         int type = SOCK_STREAM) const {
        SocketPair pair(type);
        detail::SendMessage(pair.sender.Get(), message.bytes.data(), bytes, message.descriptor);
        pair.sender = detail::Descriptor();
        return Receive(pair);
    }

    const DrvGPU gpu_{CreateBackend(BackendType::CPU)};
    const std::shared_ptr<IMemoryBuffer> buffer_ = gpu_.GetMemoryManager().AllocateBuffer(
        5000, {MemoryType::Device, {}, MemoryFlags::Shareable});
    const SharedHandle handle_ = ExportBuffer(*buffer_);
    const std::ptrdiff_t descriptors_ = CountDescriptors();
};

TEST_F(SharedMessages, AClosedOrWrongSocketIsAnErrorAndNoSignal) {
    SocketPair pair;
    pair.receiver = detail::Descriptor();
    EXPECT_THAT(MessageOf<std::system_error>([&] { SendBuffer(pair.sender.Get(), *buffer_); }),
                HasSubstr("Broken pipe"));
    std::swap(pair.sender, pair.receiver);
    EXPECT_THAT(MessageOf<std::system_error>([&] { return Receive(pair); }), HasSubstr("closed"));

    const SocketPair quiet(SOCK_STREAM | SOCK_NONBLOCK);
    EXPECT_THAT(MessageOf<std::system_error>([&] { return Receive(quiet); }),
                HasSubstr("temporarily"));
    for (const int wrong : {-1, handle_.descriptor}) {
        EXPECT_THAT(MessageOf<InvalidArgument>([&] { SendBuffer(wrong, *buffer_); }),
                    HasSubstr("Unix socket"));
        EXPECT_THROW(static_cast<void>(ReceiveBuffer(wrong, gpu_.GetMemoryManager())),
                     InvalidArgument);
    }
}

TEST_F(SharedMessages, SignalsDoNotPutOffTheSocketsTimeout) {
    const SocketPair pair;
    const timeval timeout{0, 100'000};
    ASSERT_EQ(setsockopt(pair.receiver.Get(), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout),
              0);
    const auto earlier = std::signal(SIGUSR1, [](int /*number*/) {});
    std::atomic<bool> returned{false};
    std::thread pester([&, receiver = pthread_self()] {
        for (int sent = 0; sent < 2000 && !returned; ++sent) {
            pthread_kill(receiver, SIGUSR1);
            std::this_thread::sleep_for(std::chrono::milliseconds(5));
        }
        EXPECT_TRUE(returned);
    });
    EXPECT_THROW(static_cast<void>(Receive(pair)), std::system_error);
    returned = true;
    pester.join();
    static_cast<void>(std::signal(SIGUSR1, earlier));
}

TEST_F(SharedMessages, PagesBeyondTheLimitsOfTheProcessAreOutOfMemory) {
    for (const auto resource : {RLIMIT_FSIZE, RLIMIT_NOFILE}) {
        rlimit usual{};
        ASSERT_EQ(getrlimit(resource, &usual), 0);
        const rlimit none{0, usual.rlim_max};
        ASSERT_EQ(setrlimit(resource, &none), 0);
        const std::string message =
            MessageOf<OutOfMemory>([] { return detail::CreateMemoryFile(kMiB); });
        ASSERT_EQ(setrlimit(resource, &usual), 0);
        EXPECT_THAT(message, HasSubstr("shared pages"));
    }
}

TEST_F(SharedMessages, OneThatIsCutAnywhereIsRefused) {
    for (std::size_t bytes = 1; bytes < handle_.bytes.size(); ++bytes) {
        for (const int type : {SOCK_STREAM, SOCK_SEQPACKET}) {
            EXPECT_THAT(MessageOf<InvalidArgument>([&] { return Deliver(handle_, bytes, type); }),
                        HasSubstr("cut after " + std::to_string(bytes)));
        }
    }
}

TEST_F(SharedMessages, OneInPartsIsJoinedAndASenderThatStallsIsGivenUp) {
    const SocketPair pair;
    detail::SendMessage(pair.sender.Get(), handle_.bytes.data(), 10, handle_.descriptor);
    std::thread rest([&] {
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
        detail::SendMessage(pair.sender.Get(), &handle_.bytes[10], handle_.bytes.size() - 10, -1);
    });
    EXPECT_EQ(Receive(pair)->GetSize(), 5000U);
    rest.join();
    detail::SendMessage(pair.sender.Get(), handle_.bytes.data(), 100, handle_.descriptor);
    EXPECT_THAT(MessageOf<InvalidArgument>([&] { return Receive(pair); }),
                HasSubstr("cut after 100"));
}

TEST_F(SharedMessages, ASecondDescriptorIsRefusedAndClosed) {
    const SocketPair pair;
    detail::SendMessage(pair.sender.Get(), handle_.bytes.data(), 10, handle_.descriptor);
    detail::SendMessage(pair.sender.Get(), &handle_.bytes[10], handle_.bytes.size() - 10,
                        handle_.descriptor);
    EXPECT_THAT(MessageOf<InvalidArgument>([&] { return Receive(pair); }),
                HasSubstr("more than one"));
}

TEST_F(SharedMessages, AnotherVersionIsNamedWhateverItsLength) {
    SharedHandle later = handle_;
    later.bytes[8] = 2;
    for (const std::size_t bytes : {std::size_t{12}, later.bytes.size()}) {
        EXPECT_THAT(MessageOf<Unsupported>([&] { return Deliver(later, bytes); }),
                    HasSubstr("version 2"));
    }
}

TEST_F(SharedMessages, AFileThatCouldShrinkUnderTheReaderIsRefused) {
    const detail::Descriptor unsealed(memfd_create("unsealed", MFD_CLOEXEC));
    ASSERT_EQ(ftruncate(unsealed.Get(), 8192), 0);
    EXPECT_THROW(static_cast<void>(Deliver({handle_.bytes, unsealed.Get()}, handle_.bytes.size())),
                 InvalidArgument);
    EXPECT_NE(ftruncate(handle_.descriptor, 0), 0);
}

TEST_F(SharedMessages, EveryFlippedBitIsRefused) {
    for (std::size_t bit = 0; bit < 8 * handle_.bytes.size(); ++bit) {
        SharedHandle garbled = handle_;
        garbled.bytes.at(bit / 8) ^= static_cast<unsigned char>(1U << (bit % 8));
        EXPECT_FALSE(detail::Succeeds([&] {
            return ImportBuffer(garbled, gpu_.GetMemoryManager());
        })) << bit;
    }
}

/// With the checksum put right, the changes reach the checks behind it.
TEST_F(SharedMessages, FuzzedOnesGiveOurErrorsOrABufferWithinThePages) {
    std::mt19937_64 random(1);
    const auto put_checksum_right = [](SharedHandle& message) {
        const std::uint64_t sum = detail::SumMessage(message);
        std::memcpy(&message.bytes[message.bytes.size() - sizeof sum], &sum, sizeof sum);
    };
    std::size_t accepted = 0;
    std::size_t refused = 0;
    for (int round = 0; round < 20'000; ++round) {
        SharedHandle fuzzed = handle_;
        for (std::size_t changes = 1 + (random() % 3); changes != 0; --changes) {
            const std::size_t at = random() % (random() % 4 == 0 ? fuzzed.bytes.size() : 32);
            fuzzed.bytes.at(at) =
                static_cast<unsigned char>(random() % 2 == 0 ? random() : (random() % 5) - 1);
        }
        if (random() % 8 != 0) put_checksum_right(fuzzed);
        if (random() % 16 == 0) fuzzed.descriptor = -1;
        try {
            const auto view =
                Deliver(fuzzed, random() % 16 == 0 ? 1 + (random() % fuzzed.bytes.size())
                                                   : fuzzed.bytes.size());
            ASSERT_LE(view->GetSize(), 8192U);
            Fill(*view, view->GetSize(), std::uint8_t{1});
            ++accepted;
        } catch (const InvalidArgument&) {
            ++refused;
        } catch (const Unsupported&) {
            ++refused;
        }
    }
    EXPECT_GT(accepted, 500U);
    EXPECT_GT(refused, 10'000U);
}

}  // namespace
}  // namespace drv_gpu_lib::test
