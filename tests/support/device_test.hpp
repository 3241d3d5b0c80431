#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "DrvGPU/drv_gpu.hpp"
#include "tools/workloads/kernels.hpp"

namespace drv_gpu_lib::test {

using ::testing::HasSubstr;
using Bytes = std::vector<std::uint8_t>;
using Words = std::vector<std::uint32_t>;

/// Bytes that depend on the seed and on their position.
[[nodiscard]] Bytes MakeBytes(std::size_t size, std::uint64_t seed = 1);
[[nodiscard]] Bytes ReadBytes(IMemoryBuffer& buffer);
[[nodiscard]] Words ReadWords(IMemoryBuffer& buffer);
/// Says where two blocks differ, without printing them.
[[nodiscard]] ::testing::AssertionResult SameBytes(const Bytes& actual, const Bytes& expected);

/// The message of the `Error` that `action` throws. Anything else fails the test.
template <typename Error, typename Action>
std::string MessageOf(Action&& action) {
    try {
        std::forward<Action>(action)();
    } catch (const Error& error) {
        return error.what();
    }
    ADD_FAILURE() << "nothing was thrown";
    return {};
}

/// Collects what goes to the error handler. Whatever is not taken fails the test.
class ErrorLog {
public:
    ErrorLog();
    ErrorLog(const ErrorLog&) = delete;
    ErrorLog& operator=(const ErrorLog&) = delete;
    ~ErrorLog();

    [[nodiscard]] std::vector<std::string> TakeAll();
    /// The only message so far.
    std::string TakeOne();

private:
    std::mutex mutex_;
    std::vector<std::string> messages_;
    ErrorHandler previous_;
};

/// Changes the transfer options for a scope.
class ScopedTransferOptions {
public:
    explicit ScopedTransferOptions(const TransferOptions& options) { SetTransferOptions(options); }
    ScopedTransferOptions(const ScopedTransferOptions&) = delete;
    ScopedTransferOptions& operator=(const ScopedTransferOptions&) = delete;
    ~ScopedTransferOptions() {
        detail::Succeeds([&] { SetTransferOptions(previous_); });
    }

private:
    TransferOptions previous_ = GetTransferOptions();
};

/// Three threads and a ring of 64 KiB slots, used on every device: for downloads from 32 KiB, and
/// for uploads from 2 KiB.
inline constexpr TransferOptions kForcedStaging{3, kMiB, 32 * kKiB, true};

/// For Stream::Borrow of a handle that outlives the Stream.
inline constexpr StreamOptions kLasting{false, 0, false, /*handle_outlives=*/true};

/// Sets an environment variable for a scope.
class ScopedVariable {
public:
    ScopedVariable(const char* name, const char* value);
    ScopedVariable(const ScopedVariable&) = delete;
    ScopedVariable& operator=(const ScopedVariable&) = delete;
    ~ScopedVariable();

private:
    const char* name_;
    std::optional<std::string> previous_;
};

/// The names of the backends and test doubles that the conformance suite runs on.
[[nodiscard]] std::vector<std::string> ListTargets(const std::string& prefix = "");
/// A new backend for a target. Throws Unsupported if it is absent.
[[nodiscard]] std::shared_ptr<IBackend> OpenTarget(const std::string& name);
/// The backend that the tests of a target share, or null if it is absent.
[[nodiscard]] IBackend* FindSharedBackend(const std::string& name);

/// A test on one target, with a manager of its own. An absent target is a skip, unless its name
/// starts with an entry of DRVGPU_TEST_REQUIRE.
class DeviceTest : public ::testing::TestWithParam<std::string> {
protected:
    void SetUp() override;
    void TearDown() override;

    [[nodiscard]] IBackend& Backend() const { return *backend_; }
    [[nodiscard]] MemoryManager& Memory() const { return *memory_; }
    [[nodiscard]] ErrorLog& Errors() { return errors_; }
    /// Replaces the manager.
    void Configure(MemoryOptions options);
    void SetBudget(std::size_t bytes, MemoryType type = MemoryType::Device);

    [[nodiscard]] const std::vector<MemoryType>& Types() const {
        return backend_->GetDeviceInfo().memory_types;
    }
    [[nodiscard]] std::vector<MemoryType> KernelTypes() const;
    [[nodiscard]] bool Has(MemoryType type) const {
        return backend_->GetDeviceInfo().Supports(type);
    }
    [[nodiscard]] bool IsOpenCl() const { return backend_->GetType() == BackendType::OPENCL; }
    /// Whether SetSlowly and Stall leave work pending while the host goes on.
    [[nodiscard]] bool CanStall() const;
    /// Checks a poll made right after SetSlowly: false where streams stall, and true on the CPU
    /// backend. An OpenCL runtime that cannot stall may give either.
    void ExpectEarlyPoll(bool ready) const;

    /// The kernels. `stream` is a native handle, or null for the default stream.
    void Add(const tools::KernelArgument& words, std::size_t count, std::uint32_t value,
             void* stream = nullptr);
    /// Spins for some tens of milliseconds, times `slowness`, and then sets the words.
    void SetSlowly(const tools::KernelArgument& words, std::size_t count, std::uint32_t value,
                   void* stream = nullptr, double slowness = 1);
    /// Writes one byte, at an offset that may be negative.
    void Poke(const tools::KernelArgument& bytes, std::int64_t offset, void* stream = nullptr);
    /// Keeps a stream busy.
    void Stall(void* stream, double slowness = 1);

private:
    IBackend* backend_ = nullptr;
    ErrorLog errors_;
    std::unique_ptr<MemoryManager> memory_;
    std::shared_ptr<IMemoryBuffer> scratch_;
};

}  // namespace drv_gpu_lib::test

/// Runs a fixture's tests on each target whose name starts with `prefix`.
#define DRVGPU_RUN_ON(suite, prefix)                                                        \
    INSTANTIATE_TEST_SUITE_P(, suite,                                                       \
                             ::testing::ValuesIn(::drv_gpu_lib::test::ListTargets(prefix)), \
                             [](const auto& target) { return target.param; })
#define DRVGPU_RUN_ON_ALL(suite) DRVGPU_RUN_ON(suite, "")
