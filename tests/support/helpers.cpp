#include <algorithm>
#include <cstdlib>

#include "src/system/system.hpp"
#include "tests/support/device_test.hpp"
#include "tools/workloads/copy_workloads.hpp"

namespace drv_gpu_lib::test {

Bytes MakeBytes(std::size_t size, std::uint64_t seed) {
    Bytes bytes(size);
    tools::WritePattern(reinterpret_cast<std::byte*>(bytes.data()), size, seed * 0x10001);
    return bytes;
}

Bytes ReadBytes(IMemoryBuffer& buffer) {
    Bytes bytes(buffer.GetSize());
    EXPECT_TRUE(buffer.CopyToHost(bytes.data(), bytes.size()));
    return bytes;
}

Words ReadWords(IMemoryBuffer& buffer) {
    Words words(buffer.GetSize() / sizeof(std::uint32_t));
    EXPECT_TRUE(buffer.CopyToHost(words.data(), words.size() * sizeof(std::uint32_t)));
    return words;
}

::testing::AssertionResult SameBytes(const Bytes& actual, const Bytes& expected) {
    if (actual == expected) return ::testing::AssertionSuccess();
    const auto differs =
        std::mismatch(actual.begin(), actual.end(), expected.begin(), expected.end());
    return ::testing::AssertionFailure()
           << actual.size() << " and " << expected.size() << " bytes differ from offset "
           << differs.first - actual.begin();
}

ErrorLog::ErrorLog()
    : previous_(SetErrorHandler([this](std::string_view message) {
          const std::lock_guard lock(mutex_);
          messages_.emplace_back(message);
      })) {}

ErrorLog::~ErrorLog() {
    SetErrorHandler(previous_);
    for (const std::string& message : messages_) ADD_FAILURE() << "unexpected error: " << message;
}

std::vector<std::string> ErrorLog::TakeAll() {
    const std::lock_guard lock(mutex_);
    return std::exchange(messages_, {});
}

std::string ErrorLog::TakeOne() {
    const std::vector<std::string> messages = TakeAll();
    EXPECT_THAT(messages, ::testing::SizeIs(1));
    return messages.empty() ? std::string() : messages.front();
}

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment during a test.
ScopedVariable::ScopedVariable(const char* name, const char* value)
    : name_(name), previous_(detail::GetEnvironment(name)) {
    setenv(name, value, 1);
}

ScopedVariable::~ScopedVariable() {
    setenv(name_, previous_ ? previous_->c_str() : "", 1);
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace drv_gpu_lib::test
