#include <algorithm>
#include <atomic>
#include <charconv>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/transfer/transfer_options.hpp"
#include "src/system/system.hpp"

namespace drv_gpu_lib {
namespace {

/// Every copy reads these, so they take no lock. Any mix of old and new fields is valid.
class SharedOptions {
public:
    explicit SharedOptions(const TransferOptions& options) noexcept { Store(options); }

    void Store(const TransferOptions& options) noexcept {
        threads_ = options.threads;
        staging_limit_ = options.staging_limit;
        staging_threshold_ = options.staging_threshold;
        always_stage_ = options.always_stage;
    }
    [[nodiscard]] TransferOptions Load() const noexcept {
        return {threads_, staging_limit_, staging_threshold_, always_stage_};
    }

private:
    std::atomic<unsigned> threads_{0};
    std::atomic<std::size_t> staging_limit_{0};
    std::atomic<std::size_t> staging_threshold_{0};
    std::atomic<bool> always_stage_{false};
};

SharedOptions& GetSharedOptions() {
    static SharedOptions options{TransferOptions{}};
    return options;
}

}  // namespace

unsigned detail::GetDefaultCopyThreads() {
    const std::optional<std::string> text = GetEnvironment("DRVGPU_COPY_THREADS");
    if (!text) return std::clamp(GetUsableCores() * 3 / 4, 1U, 16U);
    unsigned threads = 0;
    const char* const end = text->data() + text->size();
    const auto [stop, error] = std::from_chars(text->data(), end, threads);
    if (error != std::errc() || stop != end || threads > kMostCopyThreads) {
        throw InvalidArgument("DRVGPU_COPY_THREADS: '" + *text + "' is not a count up to 256");
    }
    return threads;
}

std::size_t detail::GetSizeSetting(const char* variable, std::size_t otherwise) {
    const std::optional<std::string> text = GetEnvironment(variable);
    try {
        return text ? ParseSize(*text) : otherwise;
    } catch (const InvalidArgument& error) {
        throw InvalidArgument(std::string(variable) + ": " + error.what());
    }
}

TransferOptions GetTransferOptions() {
    return GetSharedOptions().Load();
}

void SetTransferOptions(const TransferOptions& options) {
    if (options.threads > detail::kMostCopyThreads) {
        throw InvalidArgument("a copy cannot have more than 256 threads");
    }
    GetSharedOptions().Store(options);
}

}  // namespace drv_gpu_lib
