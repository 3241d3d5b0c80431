#include "tools/check/check.hpp"

#include <mutex>

namespace drv_gpu_lib::check {
namespace {

/// Keeps the first failure that the library could not throw, such as a destructor's.
class FirstError {
public:
    FirstError()
        : previous_(SetErrorHandler([state = state_](std::string_view message) {
              const std::lock_guard lock(state->mutex);
              if (state->message.empty()) state->message = message;
          })) {}
    FirstError(const FirstError&) = delete;
    FirstError& operator=(const FirstError&) = delete;
    ~FirstError() { SetErrorHandler(std::move(previous_)); }

    void ThrowIfAny() const {
        const std::lock_guard lock(state_->mutex);
        if (!state_->message.empty()) throw std::runtime_error(state_->message);
    }

private:
    struct State {
        std::mutex mutex;
        std::string message;
    };

    /// Shared with the handler, which another thread may still be running when this goes.
    std::shared_ptr<State> state_ = std::make_shared<State>();
    ErrorHandler previous_;
};

void OpenDevice(Subject& subject) {
    subject.backend = CreateBackend(subject.type, subject.index);
}

void CloseDevice(Subject& subject) {
    subject.backend->Synchronize();
    subject.ballast.reset();
    subject.backend.reset();
}

}  // namespace

std::vector<Check> ListChecks() {
    std::vector<Check> checks = {{"device", "open", OpenDevice}};
    for (const auto& group : {ListMemoryChecks(), ListCopyChecks(), ListOrderChecks()})
        checks.insert(checks.end(), group.begin(), group.end());
    checks.push_back({"device", "close", CloseDevice});
    return checks;
}

void RunCheck(const Check& check, Subject& subject) {
    const FirstError error;
    SetTransferOptions(kCheckTransferOptions);
    try {
        check.run(subject);
    } catch (const NotApplicable&) {
        error.ThrowIfAny();
        throw;
    }
    error.ThrowIfAny();
}

MemoryOptions GetCheckMemoryOptions() {
    MemoryOptions options;
    for (const MemoryType type : kMemoryTypes) options.budget[type] = 128 * kMiB;
    options.reserve = 0;
    options.pooling = true;
    options.checking = false;
    return options;
}

void RequireMemory(const IBackend& backend, MemoryType type, unsigned flags) {
    try {
        backend.CheckRequest({1, type, flags, kMinAlignment});
    } catch (const Unsupported& error) {
        throw NotApplicable(error.what());
    }
}

}  // namespace drv_gpu_lib::check
