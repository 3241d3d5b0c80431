// Eight threads on four streams allocate, copy, launch and free each other's buffers under a tight
// budget. DRVGPU_TEST_SOAK_SECONDS sets how long; from 20 on, growth is checked as well.

#include <atomic>
#include <filesystem>
#include <fstream>
#include <future>
#include <random>
#include <thread>

#include "DrvGPU/core/system.hpp"
#include "tests/support/device_test.hpp"

namespace drv_gpu_lib::test {
namespace {

class Soak : public DeviceTest {
protected:
    static constexpr std::size_t kThreads = 8;
    static constexpr std::size_t kSlots = 16;
    static constexpr std::size_t kLargest = 3 * kMiB;

    struct Parcel {
        std::shared_ptr<IMemoryBuffer> buffer;
        Words expected;
    };

    struct Footprint {
        std::size_t resident = 0;
        std::size_t files = 0;
        std::size_t mappings = 0;
    };

    static Footprint Measure() {
        Footprint now;
        std::ifstream("/proc/self/statm") >> now.resident >> now.resident;
        now.resident *= 4 * kKiB;
        now.files = static_cast<std::size_t>(
            std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}));
        std::ifstream maps("/proc/self/maps");
        for (std::string line; std::getline(maps, line);) ++now.mappings;
        return now;
    }

    Parcel Make(std::mt19937& random, const Stream& own, const Stream& other) {
        const std::size_t count = 1 + ((random() % (kLargest / 4)) >> (random() % 10));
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
};
DRVGPU_RUN_ON_ALL(Soak);

TEST_P(Soak, LosesNoByteAndLevelsOff) {
    const std::chrono::duration<double> duration(
        std::stod(detail::GetEnvironment("DRVGPU_TEST_SOAK_SECONDS").value_or("0.5")));
    // Two thirds of what could be live at the very worst, so the pool is often pressed.
    SetBudget((kSlots + kThreads) * kLargest * 2 / 3);
    std::vector<Stream> streams;
    while (streams.size() < 4) streams.emplace_back(Backend());
    std::mutex mutex;
    std::array<Parcel, kSlots> slots;
    std::atomic<bool> stop{false};
    std::atomic<std::size_t> verified{0};
    const auto work = [&](unsigned seed) {
        std::mt19937 random(seed);
        do {
            Parcel parcel = Make(random, streams[random() % 4], streams[random() % 4]);
            if (random() % 4 == 0) continue;  // dropped while its kernel runs
            {
                const std::lock_guard lock(mutex);
                std::swap(parcel, slots.at(random() % kSlots));
            }
            if (!parcel.buffer) continue;
            ASSERT_TRUE(ReadWords(*parcel.buffer) == parcel.expected);
            verified += parcel.buffer->GetSize();
        } while (!stop || verified == 0);
    };
    std::vector<std::future<void>> threads;
    for (unsigned seed = 0; threads.size() < kThreads; ++seed)
        threads.push_back(std::async(std::launch::async, work, seed));
    std::this_thread::sleep_for(duration / 2);
    const Footprint middle = Measure();
    std::this_thread::sleep_for(duration / 2);
    const Footprint end = Measure();
    stop = true;
    for (std::future<void>& thread : threads) thread.get();

    const MemoryStatistics statistics = Memory().GetSnapshot();
    EXPECT_LE(statistics.types[MemoryType::Device].peak_reserved_bytes, Memory().GetBudget());
    if (duration.count() >= 20) {
        std::cout << FormatBytes(verified) << " verified in " << statistics.total.total_count
                  << " buffers; resident " << FormatBytes(middle.resident) << " then "
                  << FormatBytes(end.resident) << ", files " << middle.files << " then "
                  << end.files << ", mappings " << middle.mappings << " then " << end.mappings
                  << ", peak reserved " << FormatBytes(statistics.total.peak_reserved_bytes)
                  << '\n';
        EXPECT_LE(end.resident, middle.resident + (64 * kMiB));
        EXPECT_LE(end.files, middle.files + 16);
        EXPECT_LE(end.mappings, middle.mappings + 64);
    }
    slots.fill({});
    Memory().Trim();
    EXPECT_EQ(Memory().GetReservedMemory(), 0U);
}

}  // namespace
}  // namespace drv_gpu_lib::test
