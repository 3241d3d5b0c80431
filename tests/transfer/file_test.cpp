#include <fcntl.h>
#include <unistd.h>

#include <sys/wait.h>
#include <csignal>
#include <filesystem>

#include "src/system/file.hpp"
#include "tests/support/device_test.hpp"
#include "tests/support/temporary_folder.hpp"
#include "tests/support/vector_buffer.hpp"

namespace drv_gpu_lib::test {
namespace {

class Files : public DeviceTest {};
DRVGPU_RUN_ON_ALL(Files);

TEST_P(Files, GoToEveryKindOfBufferAndBack) {
    const ScopedTransferOptions forced(kForcedStaging);
    const TemporaryFolder folder;
    const Bytes data = MakeBytes((3 * kMiB) + 7);
    const std::string original = folder.Write("in.bin", std::string(data.begin(), data.end()));
    std::vector<std::shared_ptr<IMemoryBuffer>> buffers = {
        std::make_shared<VectorBuffer>(data.size())};
    for (const MemoryType type : Types())
        buffers.push_back(Memory().AllocateBuffer(data.size(), type));
    for (const auto& buffer : buffers) {
        EXPECT_EQ(ReadFile(*buffer, original, {0, 1001}), 1001U);
        EXPECT_EQ(ReadFile({*buffer, 1001}, original, {1001}), data.size() - 1001);
        EXPECT_TRUE(SameBytes(ReadBytes(*buffer), data));
        WriteFile(folder.GetPath("out.bin"), {*buffer, 5}, data.size() - 5);
        const std::string written = folder.Read("out.bin");
        EXPECT_TRUE(
            SameBytes(Bytes(written.begin(), written.end()), Bytes(data.begin() + 5, data.end())));
    }
    EXPECT_LE(GetTransferStatistics(Backend()).staging_bytes, kForcedStaging.staging_limit);
}

TEST_P(Files, ThatAreShortOrUnreadableAreNamedAndChangeNothing) {
    const TemporaryFolder folder;
    const std::string path = folder.Write("short.bin", "0123456789");
    const auto buffer = Memory().AllocateBuffer(8, {MemoryType::Device, {}, MemoryFlags::Zeroed});
    const auto refusal = [&](const std::string& file, FileRange range) {
        return MessageOf<InvalidArgument>([&] { ReadFile(*buffer, file, range); });
    };
    EXPECT_THAT(refusal(path, {4, 7}), HasSubstr("short.bin' has 10 bytes"));
    EXPECT_THAT(refusal(path, {11}), HasSubstr("short.bin"));
    EXPECT_THAT(refusal(path, {SIZE_MAX - 1, 4}), HasSubstr("short.bin"));
    EXPECT_THAT(refusal(path, {}), HasSubstr("short.bin': 10 bytes at offset 0 do not fit"));
    EXPECT_THAT(refusal(folder.GetPath("absent"), {}), HasSubstr("absent': No such file"));
    EXPECT_THAT(refusal(folder.GetPath(""), {}), HasSubstr("not a regular file"));
    EXPECT_THAT(refusal("/proc/cpuinfo", {}), HasSubstr("does not tell their sizes"));
    EXPECT_EQ(ReadBytes(*buffer), Bytes(8));

    VectorBuffer broken(8);
    broken.Break();
    EXPECT_THROW(WriteFile(path, broken, 8), DeviceError);
    EXPECT_THROW(WriteFile(path, *buffer, 9), InvalidArgument);
    EXPECT_THAT(
        MessageOf<InvalidArgument>([&] { WriteFile(folder.GetPath("no/such"), *buffer, 8); }),
        HasSubstr("no/such"));
    EXPECT_EQ(folder.Read("short.bin"), "0123456789");
    EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.GetPath("")), {}), 1);
}

TEST_P(Files, ThatAreNamedByADescriptorOrWithAZeroAreNotReplaced) {
    const TemporaryFolder folder;
    const std::string path = folder.Write("scratch", "old");
    const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
    const std::string number = std::to_string(descriptor);
    const auto buffer = Memory().AllocateBuffer(8);
    const auto refusal = [&](const std::string& name) {
        return MessageOf<InvalidArgument>([&] { WriteFile(name, *buffer, 8); });
    };
    EXPECT_THAT(refusal(path + '\0' + ".bin"), HasSubstr("zero byte"));
    EXPECT_THAT(refusal("/dev/fd/" + number), HasSubstr("descriptor"));
    EXPECT_EQ(folder.Read("scratch"), "old");
    std::filesystem::remove(path);
    EXPECT_THAT(refusal("/proc/self/fd/" + number), HasSubstr("descriptor"));
    EXPECT_TRUE(std::filesystem::is_empty(folder.GetPath("")));
    EXPECT_EQ(ReadFile(*buffer, "/proc/self/fd/" + number), 3U);
    close(descriptor);
}

TEST_P(Files, GoToAndFromAPlainDevicePointer) {
    const TemporaryFolder folder;
    const std::string path = folder.Write("in.bin", "weights!");
    const auto buffer = Memory().AllocateBuffer(8);
    if (IsOpenCl()) {
        EXPECT_THROW(ReadFile(buffer->Data(), path), InvalidArgument);
        return;
    }
    EXPECT_EQ(ReadFile(buffer->Data(), path), 8U);
    WriteFile(folder.GetPath("out.bin"), buffer->Data(), 8);
    EXPECT_EQ(folder.Read("out.bin"), "weights!");
}

TEST(File, AWriterThatIsKilledLeavesTheOldFileAndNothingElse) {
    const TemporaryFolder folder;
    const std::string path = folder.Write("model.bin", "old");
    const pid_t writer = fork();
    if (writer == 0) {
        const detail::File file = detail::File::OpenToReplace(path);
        file.Write("new", 3, 0);
        raise(SIGTERM);
        _exit(1);
    }
    int status = 0;
    ASSERT_EQ(waitpid(writer, &status, 0), writer);
    EXPECT_EQ(WTERMSIG(status), SIGTERM);
    EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.GetPath("")), {}), 1);
    EXPECT_EQ(folder.Read("model.bin"), "old");
}

TEST_P(Files, GoInRangesToManyBuffersOfEveryKindAndDevice) {
    const ScopedTransferOptions forced(kForcedStaging);
    const TemporaryFolder folder;
    const Bytes data = MakeBytes(400'000);
    const std::string path = folder.Write("weights.bin", std::string(data.begin(), data.end()));
    std::vector<std::shared_ptr<IMemoryBuffer>> buffers = {
        std::make_shared<VectorBuffer>(999),
        std::make_shared<GPUBuffer>(FindSharedBackend("CPU"), 70'001)};
    for (const MemoryType type : Types()) buffers.push_back(Memory().AllocateBuffer(150'001, type));
    for (std::size_t size = 0; size < 40; ++size)
        buffers.push_back(Memory().AllocateBuffer(size * 7));
    Bytes tail(5);
    std::vector<FileItem> items = {{tail.data(), {data.size() - tail.size()}}};
    std::size_t total = tail.size();
    for (const auto& buffer : buffers) {
        items.push_back({*buffer, {items.size() * 1009, buffer->GetSize()}});
        total += buffer->GetSize();
    }

    items.push_back({*buffers[2], {data.size(), 1}});
    EXPECT_THAT(MessageOf<InvalidArgument>([&] { ReadFileBatch(items, path); }),
                HasSubstr("weights.bin' has 400000 bytes"));
    items.back() = {static_cast<void*>(nullptr), {0, 1}};
    EXPECT_THROW(ReadFileBatch(items, path), InvalidArgument);
    EXPECT_EQ(tail, Bytes(5));
    items.pop_back();

    SetSlowly(*buffers[2], 1000, 0);
    EXPECT_EQ(ReadFileBatch(items, path), total);
    EXPECT_EQ(tail, Bytes(data.end() - 5, data.end()));
    for (std::size_t i = 0; i < buffers.size(); ++i) {
        const std::uint8_t* const range = &data[(i + 1) * 1009];
        EXPECT_TRUE(SameBytes(ReadBytes(*buffers[i]), Bytes(range, range + buffers[i]->GetSize())))
            << i;
    }
    EXPECT_EQ(ReadFileBatch({}, path), 0U);
}

TEST(FileNames, MayBeAsLongAsTheSystemAllows) {
    const TemporaryFolder folder;
    const std::string name(255, 'n');
    WriteFile(folder.GetPath(name), "text", 4);
    EXPECT_EQ(folder.Read(name), "text");
}

TEST(FileNames, ThatAreLinksLeadToTheirTargetWhetherItExistsOrNot) {
    const TemporaryFolder folder;
    std::filesystem::create_symlink("target", folder.GetPath("link"));
    for (const char* const text : {"one", "two"}) {
        WriteFile(folder.GetPath("link"), text, 3);
        EXPECT_EQ(folder.Read("target"), text);
    }
    std::filesystem::create_symlink("loop", folder.GetPath("loop"));
    EXPECT_THROW(WriteFile(folder.GetPath("loop"), "text", 4), InvalidArgument);
}

}  // namespace
}  // namespace drv_gpu_lib::test
