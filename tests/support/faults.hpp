#pragma once

#include <atomic>
#include <cstddef>
#include <mutex>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

namespace drv_gpu_lib::test {

/// Decides which call through a driver's function table fails.
class FaultPlan {
public:
    [[nodiscard]] static FaultPlan& Get() {
        static auto* const plan = new FaultPlan;
        return *plan;
    }

    /// After `skip` calls, `count` in a row fail with `error`. With a name, only calls of that one.
    void Arm(std::size_t skip, int error, std::string name = {}, std::size_t count = 1) {
        const std::lock_guard lock(mutex_);
        skip_ = skip;
        error_ = error;
        name_ = std::move(name);
        count_ = count;
        failed_.clear();
    }

    /// Returns the name of the call that failed, if one did.
    std::string Disarm() {
        const std::lock_guard lock(mutex_);
        count_ = 0;
        return failed_;
    }

    /// Whether more calls are going to fail.
    [[nodiscard]] bool IsArmed() {
        const std::lock_guard lock(mutex_);
        return count_ != 0;
    }

    /// The error for this call, or 0.
    [[nodiscard]] int Next(std::string_view name) {
        ++calls_;
        const std::lock_guard lock(mutex_);
        if (count_ == 0 || (!name_.empty() && name != name_)) return 0;
        if (skip_ != 0) {
            --skip_;
            return 0;
        }
        --count_;
        failed_ = name;
        return error_;
    }

    [[nodiscard]] std::size_t GetCalls() const noexcept { return calls_; }

private:
    std::mutex mutex_;
    std::atomic<std::size_t> calls_{0};
    std::size_t skip_ = 0;
    std::size_t count_ = 0;
    int error_ = 0;
    std::string name_;
    std::string failed_;
};

/// A call that gives something back cannot be made again, so under a fault it takes effect and
/// still reports the error. That is what drivers do once a device is lost.
[[nodiscard]] inline bool GivesBack(std::string_view name) {
    for (const char* const word :
         {"Release", "Free", "Destroy", "MemUnmap", "Unregister", "Close", "PopCurrent"}) {
        if (name.find(word) != std::string_view::npos) return true;
    }
    return false;
}

/// Stands in one entry of a function table, and passes calls on unless the plan fails them.
template <auto kMember>
class Saboteur;

template <typename Table, typename Result, typename... Arguments,
          Result (*Table::*kMember)(Arguments...)>
class Saboteur<kMember> {
public:
    static void Install(Table& table, const char* call) {
        inner = table.*kMember;
        name = call;
        if (inner != nullptr) table.*kMember = Call;
    }

private:
    static Result Call(Arguments... arguments) {
        const int error = FaultPlan::Get().Next(name);
        if constexpr (std::is_void_v<Result>) {
            inner(arguments...);
        } else if constexpr (std::is_pointer_v<Result>) {
            if (error == 0) return inner(arguments...);
            auto last = std::get<sizeof...(Arguments) - 1>(std::tuple(arguments...));
            if constexpr (std::is_same_v<decltype(last), int*>) *last = error;
            return nullptr;
        } else {
            if (error == 0) return inner(arguments...);
            if (GivesBack(name)) static_cast<void>(inner(arguments...));
            return static_cast<Result>(error);
        }
    }

    static inline Result (*inner)(Arguments...) = nullptr;
    static inline const char* name = "";
};

}  // namespace drv_gpu_lib::test
