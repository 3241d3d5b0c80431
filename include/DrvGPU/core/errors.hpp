#pragma once

#include <exception>
#include <functional>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "DrvGPU/detail/system/api.hpp"

namespace drv_gpu_lib {

/// The device, the host or a budget has no room for a request.
class DRVGPU_API OutOfMemory : public std::bad_alloc {
public:
    // NOLINTNEXTLINE(bugprone-throw-keyword-missing): the member only holds the text.
    explicit OutOfMemory(const std::string& message) : message_(message) {}
    [[nodiscard]] const char* what() const noexcept override { return message_.what(); }

private:
    // Copies without throwing, which an exception must.
    std::runtime_error message_;
};

/// The build, the driver or the device lacks what was asked for.
class DRVGPU_API Unsupported : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

/// The call was wrong, and changed nothing.
class DRVGPU_API InvalidArgument : public std::invalid_argument {
public:
    using std::invalid_argument::invalid_argument;
};

/// The driver reported a failure. `GetCode` is the driver's own number, or 0 if there is none.
class DRVGPU_API DeviceError : public std::runtime_error {
public:
    explicit DeviceError(const std::string& message, int code = 0)
        : std::runtime_error(message), code_(code) {}
    [[nodiscard]] int GetCode() const noexcept { return code_; }

private:
    int code_;
};

/// Hears of the failures that cannot be thrown: those of `bool` methods, `Free` and destructors.
/// It runs on the failing thread, with no lock of the library held.
/// An error of a call that it makes itself goes to stderr.
using ErrorHandler = std::function<void(std::string_view message)>;

/// Replaces the process's handler and returns the old one. An empty handler restores the default,
/// which prints one line on stderr.
DRVGPU_API ErrorHandler SetErrorHandler(ErrorHandler handler);

/// The last message this thread passed to the handler. Later successes leave it in place.
[[nodiscard]] DRVGPU_API std::string GetLastError();
DRVGPU_API void ClearLastError() noexcept;

namespace detail {

/// Stores "`operation`: `reason`" as the thread's last error and passes it to the handler.
DRVGPU_API void ReportError(std::string_view operation, std::string_view reason) noexcept;

/// Keeps back this thread's reports until it ends. It is made before a lock, or a static's
/// initialiser, that a handler which calls the library could run into.
class DRVGPU_API HeldReports {
public:
    HeldReports() noexcept;
    HeldReports(const HeldReports&) = delete;
    HeldReports& operator=(const HeldReports&) = delete;
    ~HeldReports();

private:
    std::vector<std::string> messages_;
    std::vector<std::string>* outer_;
};

/// Runs `action`. What it throws goes to the error handler and gives false.
template <typename Action>
bool Attempt(std::string_view operation, Action&& action) noexcept {
    try {
        std::forward<Action>(action)();
        return true;
    } catch (const std::exception& error) {
        ReportError(operation, error.what());
    } catch (...) {
        ReportError(operation, "unknown exception");
    }
    return false;
}

/// Runs a step whose failure the caller has another answer to, and says whether it worked.
template <typename Action>
bool Succeeds(Action&& action) noexcept {
    try {
        std::forward<Action>(action)();
        return true;
    } catch (...) {
        return false;
    }
}

}  // namespace detail
}  // namespace drv_gpu_lib
