// Threads write, read, grow and allocate in a pool that another suspends and resumes. Each call is
// done whole or refused, so each thread knows what its own memory holds.

#include <atomic>
#include <future>
#include <random>

#include "src/system/system.hpp"
#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class PoolUser {
public:
    PoolUser(MemoryPool& pool, unsigned seed)
        : pool_(pool),
          stream_(pool.GetBackend()),
          random_(seed),
          buffer_(pool.AllocateGrowable(8 * kMiB, stream_)) {}

    void Step() {
        try {
            TryStep();
        } catch (const InvalidArgument& error) {
            EXPECT_THAT(error.what(), HasSubstr("suspended"));
        }
    }
    void Check() { EXPECT_TRUE(SameBytes(ReadBytes(*buffer_), model_)); }

private:
    void TryStep() {
        const std::size_t choice = model_.empty() ? 0 : random_() % 8;
        if (choice == 0) return Resize(1 + (random_() % (3 * kMiB)));
        if (choice == 1) return AllocateZeroed();
        if (choice == 2) return Check();
        const std::size_t at = random_() % model_.size();
        const Bytes data(1 + (random_() % std::min(model_.size() - at, 256 * kKiB)),
                         static_cast<std::uint8_t>(random_()));
        const Destination dst(*buffer_, at);
        if (choice == 3) Copy(dst, data.data(), data.size());
        if (choice == 4) CopyAsync(dst, data.data(), data.size(), stream_);
        if (choice == 5) FillAsync(dst, data.size(), data.front(), stream_);
        if (choice == 6)
            CopyBatch({{dst, data.data(), 1}, {dst + 1, data.data(), data.size() - 1}});
        if (choice == 7) {
            stream_.Synchronize();
            pool_.GetBackend().MemcpyHostToDevice(buffer_->Data<std::byte>() + at, data.data(),
                                                  data.size());
        }
        std::copy(data.begin(), data.end(), &model_[at]);
    }

    /// New bytes are undefined until a write of them goes through.
    void Resize(std::size_t size) {
        buffer_->Resize(size);
        model_.assign(size, 0);
        for (;; std::this_thread::yield()) {
            if (detail::Succeeds([&] { Fill(*buffer_, size, std::uint8_t{0}); })) return;
        }
    }

    void AllocateZeroed() {
        const std::size_t size = 1 + (random_() % kMiB);
        const StreamRef stream = random_() % 2 == 0 ? StreamRef() : StreamRef(stream_);
        const auto fresh =
            pool_.AllocateBuffer(size, {MemoryType::Device, stream, MemoryFlags::Zeroed});
        EXPECT_TRUE(SameBytes(ReadBytes(*fresh), Bytes(size)));
        FillAsync(*fresh, size, std::uint8_t{9}, stream);
    }

    static Bytes ReadBytes(IMemoryBuffer& buffer) {
        Bytes bytes(buffer.GetSize());
        Copy(bytes.data(), buffer, bytes.size());
        return bytes;
    }

    MemoryPool& pool_;
    Stream stream_;
    std::mt19937 random_;
    std::shared_ptr<GrowableBuffer> buffer_;
    Bytes model_;
};

class SuspendModel : public DeviceTest {};
INSTANTIATE_TEST_SUITE_P(, SuspendModel, ::testing::Values("CPU", "CUDA", "FakeCUDA"),
                         [](const auto& target) { return target.param; });

TEST_P(SuspendModel, NoThreadLosesAByte) {
    const auto seeds = std::stoul(detail::GetEnvironment("DRVGPU_TEST_SEEDS").value_or("2"));
    for (unsigned seed = 1; seed <= seeds && !HasFailure(); ++seed) {
        SCOPED_TRACE(seed);
        MemoryPool pool(Memory());
        std::vector<std::unique_ptr<PoolUser>> users(3);
        for (unsigned i = 0; i < users.size(); ++i)
            users[i] = std::make_unique<PoolUser>(pool, (10 * seed) + i);
        std::atomic<bool> over{false};
        std::vector<std::future<void>> threads;
        threads.reserve(users.size());
        for (const auto& user : users) {
            threads.push_back(std::async(std::launch::async, [&over, &user] {
                while (!over) user->Step();
            }));
        }
        std::mt19937 random(seed);
        const auto pause = [&] {
            std::this_thread::sleep_for(std::chrono::microseconds(random() % 4000));
        };
        for (int round = 0; round < 40; ++round) {
            pause();
            EXPECT_NO_THROW(
                pool.Suspend(random() % 2 == 0 ? SuspendMode::Keep : SuspendMode::OnHost));
            pause();
            EXPECT_NO_THROW(pool.Resume());
        }
        over = true;
        for (std::future<void>& thread : threads) EXPECT_NO_THROW(thread.get());
        for (const auto& user : users) user->Check();
    }
}

}  // namespace
}  // namespace drv_gpu_lib::test
