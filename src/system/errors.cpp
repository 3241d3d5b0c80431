#include "DrvGPU/core/errors.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>
#include <mutex>
#include <utility>

#include "DrvGPU/detail/system/process.hpp"
#include "src/system/in_callback.hpp"

namespace drv_gpu_lib {
namespace {

struct HandlerSlot {
    std::mutex mutex;
    /// Null for the default. A call that is running keeps the one that it began with.
    std::shared_ptr<ErrorHandler> handler;
};

// Never destroyed: destructors of static objects report errors too.
HandlerSlot& GetHandlerSlot() {
    static auto* const slot = new HandlerSlot;
    return *slot;
}

// A fixed array, so that reporting needs no memory and works while the thread is being torn down.
thread_local std::array<char, 1024> last_error{};

/// Those of the thread's innermost HeldReports.
thread_local std::vector<std::string>* held_reports = nullptr;

void PrintError(std::string_view message) noexcept {
    static_cast<void>(
        std::fprintf(stderr, "DrvGPU: %.*s\n", static_cast<int>(message.size()), message.data()));
}

void Deliver(std::string_view message) noexcept {
    // After a halt the handler may point into a destroyed object, or its mutex may be locked.
    const bool handled = !detail::IsProcessHalted() && detail::Succeeds([&] {
        if (held_reports != nullptr) {
            held_reports->emplace_back(message);
            return;
        }
        HandlerSlot& slot = GetHandlerSlot();
        std::unique_lock lock(slot.mutex);
        const std::shared_ptr<ErrorHandler> handler = slot.handler;
        lock.unlock();
        if (handler && !detail::InCallback::IsIn(&slot)) {
            const detail::InCallback handling(&slot);
            (*handler)(message);
        } else {
            PrintError(message);
        }
    });
    if (!handled) PrintError(message);
}

}  // namespace

ErrorHandler SetErrorHandler(ErrorHandler handler) {
    if (detail::IsProcessHalted()) return {};
    HandlerSlot& slot = GetHandlerSlot();
    auto other = handler ? std::make_shared<ErrorHandler>(std::move(handler)) : nullptr;
    std::unique_lock lock(slot.mutex);
    slot.handler.swap(other);
    lock.unlock();
    return other ? *other : ErrorHandler();
}

std::string GetLastError() {
    return last_error.data();
}

void ClearLastError() noexcept {
    last_error[0] = '\0';
}

void detail::ReportError(std::string_view operation, std::string_view reason) noexcept {
    std::array<char, 1024> message{};
    std::size_t length = 0;
    for (const std::string_view part : {operation, std::string_view(": "), reason}) {
        length += part.copy(message.data() + length, message.size() - 1 - length);
    }
    last_error = message;
    Deliver({message.data(), length});
    // The handler may have cleared it, which stands, or have had a failure of its own.
    if (last_error[0] != '\0') last_error = message;
}

detail::HeldReports::HeldReports() noexcept : outer_(std::exchange(held_reports, &messages_)) {}

detail::HeldReports::~HeldReports() {
    held_reports = outer_;
    for (const std::string& message : messages_) Deliver(message);
}

}  // namespace drv_gpu_lib
