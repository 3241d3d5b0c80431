#include <algorithm>
#include <atomic>
#include <charconv>

#include "DrvGPU/core/errors.hpp"
#include "DrvGPU/core/system.hpp"
#include "DrvGPU/transfer/transfer_options.hpp"

namespace drv_gpu_lib {
namespace {

constexpr unsigned kMostThreads = 256;

void ReadSize(const char* name, std::size_t& size) {
    const std::optional<std::string> text = detail::GetEnvironment(name);
    try {
        if (text) size = ParseSize(*text);
    } catch (const InvalidArgument& error) {
        throw InvalidArgument(std::string(name) + ": " + error.what());
    }
}

TransferOptions ReadEnvironment() {
    TransferOptions options;
    options.threads = std::clamp(detail::GetUsableCores() * 3 / 4, 1U, 16U);
    if (const std::optional<std::string> text = detail::GetEnvironment("DRVGPU_COPY_THREADS")) {
        const char* const end = text->data() + text->size();
        const auto [stop, error] = std::from_chars(text->data(), end, options.threads);
        if (error != std::errc() || stop != end || options.threads > kMostThreads) {
            throw InvalidArgument("DRVGPU_COPY_THREADS: '" + *text + "' is not a count up to 256");
        }
    }
    ReadSize("DRVGPU_STAGING", options.staging_limit);
    ReadSize("DRVGPU_STAGING_THRESHOLD", options.staging_threshold);
    return options;
}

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
    static SharedOptions options(ReadEnvironment());
    return options;
}

}  // namespace

TransferOptions GetTransferOptions() {
    return GetSharedOptions().Load();
}

void SetTransferOptions(const TransferOptions& options) {
    if (options.threads > kMostThreads) {
        throw InvalidArgument("a copy cannot have more than 256 threads");
    }
    GetSharedOptions().Store(options);
}

}  // namespace drv_gpu_lib
