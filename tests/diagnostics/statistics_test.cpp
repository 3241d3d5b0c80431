#include <random>
#include <thread>

#include "src/diagnostics/table.hpp"
#include "tests/support/device_test.hpp"
#include "tests/support/temporary_folder.hpp"
#include "tools/workloads/allocation_workloads.hpp"

namespace drv_gpu_lib::test {
namespace {

class Statistics : public DeviceTest {};
DRVGPU_RUN_ON_ALL(Statistics);

TEST(StatisticsTable, AlignsTagsOfAnyAlphabet) {
    detail::Table table({"tag", "bytes"});
    table.Add({"веса", "1"});
    table.Add({"input", "20"});
    EXPECT_EQ(table.Format(), "tag    bytes\nвеса       1\ninput     20\n");
}

TEST_P(Statistics, AreKeptByTypeAndByTag) {
    std::vector<std::shared_ptr<IMemoryBuffer>> held;
    {
        const ScopedTag outer("model");
        held.push_back(Memory().AllocateBuffer(1000));
        Memory().Free(Memory().Allocate(500));
        const ScopedTag inner("io \"in\"\n");
        held.push_back(Memory().AllocateBuffer(30, MemoryType::Shared));
        std::thread([&] { held.push_back(Memory().AllocateBuffer(2, MemoryType::Shared)); }).join();
    }
    Memory().Free(Memory().Allocate(7));
    const MemoryStatistics snapshot = Memory().GetSnapshot();
    const PoolStatistics& device = snapshot.types[MemoryType::Device];
    EXPECT_EQ(
        std::tuple(device.live_bytes, device.peak_bytes, device.total_bytes, device.total_count),
        std::tuple(1000U, 1500U, 1507U, 3U));
    EXPECT_EQ(snapshot.types[MemoryType::Shared].live_count, 2U);
    EXPECT_EQ(snapshot.total.reserved_bytes,
              device.reserved_bytes + snapshot.types[MemoryType::Shared].reserved_bytes);
    ASSERT_EQ(snapshot.tags.size(), 2U);
    EXPECT_EQ(
        std::tuple(snapshot.tags[0].tag, snapshot.tags[0].live_bytes, snapshot.tags[0].peak_bytes),
        std::tuple("model", 1000U, 1500U));
    EXPECT_THAT(ToJson(snapshot),
                HasSubstr(R"({"tag":"io \"in\"?","live_bytes":30,"live_count":1,)"));
    EXPECT_THAT(Memory().GetStatistics(),
                ::testing::ContainsRegex("model +1 +1000 B +1.46 KiB +2"));
    held.clear();
    Memory().ResetStatistics();
    EXPECT_TRUE(Memory().GetSnapshot().tags.empty());
}

TEST_P(Statistics, FoldOldTagsIntoOneLineAndKeepThoseInUse) {
    constexpr std::size_t kTags = 8000;
    const auto allocate = [&](const std::string& name) {
        const ScopedTag tag(name);
        return Memory().AllocateBuffer(8, MemoryType::Host);
    };
    const auto kept = allocate("live");
    for (std::size_t i = 0; i < kTags; ++i) {
        allocate("request " + std::to_string(i));
        if (i % 100 == 0) allocate("recurring");
    }
    std::map<std::string, std::size_t> counts;
    std::size_t bytes = 0;
    for (const TagStatistics& tag : Memory().GetSnapshot().tags) {
        counts[tag.tag] = tag.total_count;
        bytes += tag.total_bytes;
    }
    EXPECT_LE(counts.size(), 2100U);
    EXPECT_EQ(counts["live"], 1U);
    EXPECT_EQ(counts["recurring"], kTags / 100);
    EXPECT_GT(counts["(finished tags)"], kTags / 2);
    EXPECT_EQ(bytes, Memory().GetTotalAllocatedBytes());
    Memory().ResetStatistics();
    EXPECT_EQ(Memory().GetSnapshot().tags.size(), 1U);
}

TEST_P(Statistics, ShowFragmentationAndCopies) {
    const std::size_t direct = GetTransferStatistics(Backend())[Route::Direct];
    std::vector<std::shared_ptr<IMemoryBuffer>> held(4);
    for (auto& buffer : held) buffer = Memory().AllocateBuffer(kMiB / 2);
    held[0].reset();
    held[2].reset();
    std::uint32_t word = 0;
    Copy(&word, *held[1], sizeof word);
    const MemoryStatistics snapshot = Memory().GetSnapshot();
    EXPECT_EQ(snapshot.total.largest_free_block, kMiB / 2);
    EXPECT_DOUBLE_EQ(snapshot.total.GetFragmentation(), 0.5);
    EXPECT_THAT(ToJson(snapshot), HasSubstr("\"direct\":" + std::to_string(direct + 4) + ","));
}

TEST_P(Statistics, NameRawAllocationsThatOutliveTheManagerButNotBuffers) {
    const auto buffer = Memory().AllocateBuffer(999);
    static_cast<void>(Memory().Allocate(100));
    {
        const ScopedTag tag("cache");
        static_cast<void>(Memory().Allocate(2000));
    }
    Configure({});
    EXPECT_THAT(Errors().TakeOne(),
                ::testing::MatchesRegex(
                    "leak: 2 allocations .*: 2000 bytes of Device memory at 0x[0-9a-f]+ "
                    "tagged 'cache'; 100 bytes of Device memory at 0x[0-9a-f]+"));
}

TEST_P(Statistics, ARecordedProgramReplaysToTheSamePeak) {
    const TemporaryFolder folder;
    const std::string path = folder.GetPath("run.csv");
    const std::vector<std::string> tags = {"",          "=1+1",    "'quoted",
                                           "a,b;\"c\"", " padded", "\xC3\xA9"};
    {
        const ScopedVariable on("DRVGPU_TRACE", path.c_str());
        Configure({});
    }
    const Stream stream(Backend());
    std::mt19937 random(3);
    std::vector<std::shared_ptr<IMemoryBuffer>> held(10);
    for (std::size_t i = 0; i < 200; ++i) {
        const ScopedTag tag(tags[i % tags.size()]);
        held[random() % held.size()] =
            Memory().AllocateBuffer(1 + (random() % 99'999), Types()[i % Types().size()]);
        Memory().Free(Memory().Allocate(1 + (random() % 99'999), stream));
    }

    // Where writing is slow, the last rows are left to a background thread.
    const auto count_lines = [&] {
        const std::string text = folder.Read("run.csv");
        return static_cast<std::size_t>(std::count(text.begin(), text.end(), '\n'));
    };
    for (int i = 0; i < 1000 && count_lines() <= 800 - Memory().GetAllocationCount(); ++i) {
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    const tools::Trace trace = tools::ReadTrace(path);
    EXPECT_EQ(trace.peak_live_bytes, Memory().GetPeakMemoryUsage());
    EXPECT_EQ(trace.events.size(), 800 - Memory().GetAllocationCount());
    EXPECT_EQ(trace.times_ns.size(), trace.events.size());
    EXPECT_EQ(trace.streams, 2U);
    EXPECT_EQ(trace.tags, tags);
    EXPECT_THAT(
        folder.Read("run.csv"),
        ::testing::AllOf(::testing::StartsWith("op,id,bytes,stream,time_ns,type,tag,pool,route,"
                                               "from,to,duration_ns,link_bytes_per_s\n"),
                         ::testing::Not(HasSubstr(",="))));
    tools::PoolAllocator pool(Backend());
    tools::Replayer(trace, Backend()).Run(pool);
    EXPECT_EQ(pool.GetManager().GetPeakMemoryUsage(), Memory().GetPeakMemoryUsage());

    MemoryOptions unwritable;
    unwritable.trace_path = folder.GetPath("no/such.csv");
    EXPECT_THAT(
        MessageOf<InvalidArgument>([&] { const MemoryManager memory(&Backend(), unwritable); }),
        HasSubstr("no/such.csv"));
}

TEST(Tags, MayEndInAnyOrder) {
    auto phase = std::make_unique<ScopedTag>("one");
    phase = std::make_unique<ScopedTag>("two");
    ASSERT_NE(ScopedTag::GetCurrent(), nullptr);
    EXPECT_EQ(*ScopedTag::GetCurrent(), "two");
    phase.reset();
    EXPECT_EQ(ScopedTag::GetCurrent(), nullptr);
}

}  // namespace
}  // namespace drv_gpu_lib::test
