// Eight threads on four streams allocate, copy, launch and free each other's buffers under a tight
// budget. No byte may be lost, and what the process holds must level off.

#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <future>
#include <random>
#include <thread>

#include "src/system/system.hpp"
#include "tests/support/device_test.hpp"
#include "tests/support/fake_drivers.hpp"

// Null unless a sanitizer has replaced malloc.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::weak]] std::size_t __sanitizer_get_current_allocated_bytes();

namespace drv_gpu_lib::test {
namespace {

class Soak : public DeviceTest {
protected:
    static constexpr std::size_t kThreads = 8;
    static constexpr std::size_t kSlots = 16;
    static constexpr std::size_t kLargest = 3 * kMiB;

    struct Footprint {
        std::size_t resident = 0;
        std::size_t heap = 0;
        std::size_t files = 0;
        std::size_t mappings = 0;
        /// Only a double of a driver counts them.
        std::size_t driver_handles = 0;
    };

    void SetUp() override {
        DeviceTest::SetUp();
        if (IsSkipped() || HasFatalFailure()) return;
        // Two thirds of what could be live at the very worst, so the pool is often pressed.
        SetBudget((kSlots + kThreads) * kLargest * 2 / 3);
        while (streams_.size() < 4) streams_.emplace_back(Backend());
    }
    void TearDown() override {
        slots_ = {};
        streams_.clear();
        DeviceTest::TearDown();
    }

    [[nodiscard]] static bool IsSanitized() {
        return __sanitizer_get_current_allocated_bytes != nullptr;
    }

    [[nodiscard]] static Footprint Measure() {
        Footprint now;
        std::ifstream("/proc/self/statm") >> now.resident >> now.resident;
        now.resident *= 4 * kKiB;
        const auto heap = mallinfo2();
        now.heap =
            IsSanitized() ? __sanitizer_get_current_allocated_bytes() : heap.uordblks + heap.hblkhd;
        now.files = static_cast<std::size_t>(
            std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}));
        std::ifstream maps("/proc/self/maps");
        for (std::string line; std::getline(maps, line);) ++now.mappings;
        if (const fake::Driver* const driver = fake::FindDriver(GetParam()))
            now.driver_handles = driver->gpu.CountHandles();
        return now;
    }

    /// Runs `work(random)` on each thread. Each result waits for its thread.
    template <typename Work>
    [[nodiscard]] std::vector<std::future<void>> Start(const Work& work) {
        std::vector<std::future<void>> threads;
        while (threads.size() < kThreads) {
            threads.push_back(std::async(std::launch::async, [work, seed = seeds_++] {
                std::mt19937 random(seed);
                work(random);
            }));
        }
        return threads;
    }

    /// Makes a buffer of up to `largest` bytes, and checks and frees one that any thread made.
    void Exchange(std::mt19937& random, std::size_t largest) {
        Parcel parcel = Make(random, largest);
        if (random() % 4 == 0) return;  // dropped while its kernel runs
        {
            const std::lock_guard lock(mutex_);
            std::swap(parcel, slots_.at(random() % kSlots));
        }
        if (!parcel.buffer) return;
        EXPECT_TRUE(ReadWords(*parcel.buffer) == parcel.expected);
        verified_ += parcel.buffer->GetSize();
    }

    /// Gives back all that can be given back, once the threads have ended.
    void Drain() {
        EXPECT_GT(verified_, 0U);
        EXPECT_LE(Memory().GetSnapshot().types[MemoryType::Device].peak_reserved_bytes,
                  Memory().GetBudget());
        slots_ = {};
        Memory().Trim();
        EXPECT_EQ(Memory().GetReservedMemory(), 0U);
        Memory().Synchronize();
        ReleaseStaging(Backend());
        malloc_trim(0);
    }

    [[nodiscard]] std::size_t GetVerifiedBytes() const { return verified_; }

private:
    struct Parcel {
        std::shared_ptr<IMemoryBuffer> buffer;
        Words expected;
    };

    Parcel Make(std::mt19937& random, std::size_t largest) {
        const Stream& own = streams_[random() % streams_.size()];
        const Stream& other = streams_[random() % streams_.size()];
        const std::size_t count = 1 + ((random() % (largest / 4)) >> (random() % 10));
        const MemoryType type = random() % 8 == 0 ? MemoryType::Shared : MemoryType::Device;
        Parcel parcel{Memory().AllocateBuffer(count * 4, {type, own}), Words(count)};
        auto word = static_cast<std::uint32_t>(random());
        for (std::uint32_t& value : parcel.expected) value = word += 0x9E3779B9U;
        parcel.buffer->Unmap();
        CopyAsync(*parcel.buffer, parcel.expected.data(), count * 4, own);
        static_cast<void>(parcel.buffer->Data(other));
        Add(*parcel.buffer, count, 3, other.GetNative());
        for (std::uint32_t& value : parcel.expected) value += 3;
        return parcel;
    }

    std::vector<Stream> streams_;
    std::mutex mutex_;
    std::array<Parcel, kSlots> slots_;
    std::atomic<std::size_t> verified_{0};
    unsigned seeds_ = 0;
};
DRVGPU_RUN_ON_ALL(Soak);

// Each round is a fixed amount of work and is measured at rest, so the machine's speed plays no
// part.
TEST_P(Soak, LosesNoByteAndLevelsOff) {
    constexpr std::size_t kRounds = 12;
    constexpr int kBuffersPerThread = 32;
    std::vector<Footprint> rounds(kRounds);
    for (Footprint& after : rounds) {
        const auto work = [&](std::mt19937& random) {
            // Small buffers are quick, and show a leak as well as large ones do.
            for (int i = 0; i < kBuffersPerThread; ++i)
                Exchange(random, i < kBuffersPerThread - 4 ? kKiB : kLargest);
        };
        for (std::future<void>& thread : Start(work)) thread.get();
        Drain();
        after = Measure();
    }

    // A leak adds to every round, so it lifts each of the last three above all of the first half,
    // by the 1024 buffers between them. A cache that is filling, or a late release, does not.
    const auto growth = [&](std::size_t Footprint::* field) {
        const auto less = [&](const Footprint& a, const Footprint& b) {
            return a.*field < b.*field;
        };
        const std::size_t early =
            *std::max_element(rounds.begin(), rounds.begin() + (kRounds / 2), less).*field;
        const std::size_t late = *std::min_element(rounds.end() - 3, rounds.end(), less).*field;
        return late - std::min(late, early);
    };
    // malloc counts its per-thread cache of freed blocks as in use, which adds a few KiB.
    EXPECT_LE(growth(&Footprint::heap), 48 * kKiB);
    EXPECT_LE(growth(&Footprint::files), 2U);
    EXPECT_LE(growth(&Footprint::driver_handles), 64U);
    // A sanitizer holds freed memory back, and maps more for its own records.
    if (!IsSanitized()) {
        // Each thread's malloc arena may keep some megabytes that malloc_trim does not reach.
        EXPECT_LE(growth(&Footprint::resident), 64 * kMiB);
        EXPECT_LE(growth(&Footprint::mappings), 32U);
    }
}

TEST_P(Soak, LevelsOffInALongRunWithNoRest) {
    const std::chrono::duration<double> duration(
        std::stod(detail::GetEnvironment("DRVGPU_TEST_SOAK_SECONDS").value_or("0")));
    if (duration.count() < 20) GTEST_SKIP() << "set DRVGPU_TEST_SOAK_SECONDS to 20 or more";
    std::atomic<bool> stop{false};
    std::vector<std::future<void>> threads = Start([&](std::mt19937& random) {
        while (!stop) Exchange(random, kLargest);
    });
    std::this_thread::sleep_for(duration / 2);
    const Footprint middle = Measure();
    std::this_thread::sleep_for(duration / 2);
    const Footprint end = Measure();
    stop = true;
    for (std::future<void>& thread : threads) thread.get();

    const MemoryStatistics statistics = Memory().GetSnapshot();
    std::cout << FormatBytes(GetVerifiedBytes()) << " verified in " << statistics.total.total_count
              << " buffers; resident " << FormatBytes(middle.resident) << " then "
              << FormatBytes(end.resident) << ", files " << middle.files << " then " << end.files
              << ", mappings " << middle.mappings << " then " << end.mappings << ", peak reserved "
              << FormatBytes(statistics.total.peak_reserved_bytes) << '\n';
    EXPECT_LE(end.resident, middle.resident + (64 * kMiB));
    EXPECT_LE(end.files, middle.files + 16);
    EXPECT_LE(end.mappings, middle.mappings + 64);
    Drain();
}

}  // namespace
}  // namespace drv_gpu_lib::test
