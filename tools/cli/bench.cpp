#include <cstring>

#include "src/diagnostics/table.hpp"
#include "tools/cli/bench_profile.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/page.hpp"
#include "tools/cli/survey.hpp"
#include "tools/workloads/allocation_workloads.hpp"
#include "tools/workloads/copy_workloads.hpp"

namespace drv_gpu_lib::cli {
namespace {

using tools::CopyDirection;

constexpr double kSecondsEach = 0.03;

Json MeasureAllocation(IBackend& backend, std::size_t room) {
    Announce("allocation");
    Json rows = Json::array();
    const auto add = [&](const std::string& name, const auto& workload) {
        tools::PoolAllocator pool(backend);
        tools::DriverAllocator driver(backend);
        rows.push_back({{"workload", name},
                        {"ns", workload(pool) * 1e9},
                        {"driver_ns", workload(driver) * 1e9}});
    };
    for (const std::size_t bytes : {std::size_t{256}, kMiB, 64 * kMiB}) {
        if (4 * bytes > room) continue;
        add("allocate and free " + FormatBytes(bytes), [&](tools::Allocator& allocator) {
            return tools::TimePair(allocator, backend, bytes, kSecondsEach);
        });
    }
    const std::size_t live = std::clamp<std::size_t>(room / kMiB, 1, 1000);
    add("churn of " + std::to_string(live) + " blocks", [&](tools::Allocator& allocator) {
        return tools::TimeChurn(allocator, backend, live, kSecondsEach);
    });
    return rows;
}

/// The driver's own copy of the same bytes, with no staging and no threads. Mapped memory that the
/// driver's calls do not take is copied with memcpy, as a program without DrvGPU would.
tools::HostCopy GetDriverCopy(IBackend& backend, IMemoryBuffer& buffer, CopyDirection direction) {
    const MemoryType type = buffer.GetType();
    const bool managed = type == MemoryType::SVM || type == MemoryType::Unified;
    // On OpenCL the backend's copies take only a cl_mem.
    const bool by_driver =
        type == MemoryType::Device || (managed && backend.GetType() != BackendType::OPENCL);
    const bool upload = direction == CopyDirection::Upload;
    return [&backend, memory = buffer.Data(), by_driver, upload](void* host, std::size_t bytes) {
        if (!by_driver) {
            std::memcpy(upload ? memory : host, upload ? host : memory, bytes);
        } else if (upload) {
            backend.MemcpyHostToDevice(memory, host, bytes);
        } else {
            backend.MemcpyDeviceToHost(host, memory, bytes);
        }
    };
}

class CopyBench {
public:
    CopyBench(IBackend& backend, std::vector<std::size_t> sizes)
        : backend_(backend),
          memory_(&backend),
          sizes_(std::move(sizes)),
          pageable_(2 * sizes_.back()) {}

    Json Run(bool all_types) {
        const tools::HostArena pageable{pageable_.data(), pageable_.size()};
        const auto device = memory_.AllocateBuffer(sizes_.back());
        AddHostCopies("Device from pageable", *device, pageable);
        const auto pinned = memory_.AllocateBuffer(sizes_.back(), MemoryType::Shared);
        AddHostCopies("Device from Shared", *device,
                      {pinned->Data<std::byte>(), pinned->GetSize()});
        AddDeviceCopies(*device, pageable);
        if (!all_types) return rows_;
        for (const MemoryType type : backend_.GetDeviceInfo().memory_types) {
            if (type == MemoryType::Device) continue;
            // Managed memory is kept small: the system may have to page it.
            const bool managed = type == MemoryType::SVM || type == MemoryType::Unified;
            const auto buffer = memory_.AllocateBuffer(
                std::min(sizes_.back(), managed ? 64 * kMiB : kUnlimited), type);
            AddHostCopies(std::string(ToString(type)) + " from pageable", *buffer, pageable);
        }
        return rows_;
    }

private:
    /// `seconds` holds ours, then the driver's.
    void Add(const std::string& memory, const char* direction, std::size_t bytes,
             const std::vector<double>& seconds) {
        const double gigabytes = static_cast<double>(bytes) / 1e9;
        rows_.push_back({{"memory", memory},
                         {"direction", direction},
                         {"bytes", bytes},
                         {"gb_per_s", gigabytes / seconds.at(0)},
                         {"driver_gb_per_s", gigabytes / seconds.at(1)}});
    }

    void AddHostCopies(const std::string& name, IMemoryBuffer& buffer, tools::HostArena arena) {
        Announce("copies: " + name);
        for (const CopyDirection direction : {CopyDirection::Upload, CopyDirection::Download}) {
            const bool upload = direction == CopyDirection::Upload;
            const tools::HostCopy driver = GetDriverCopy(backend_, buffer, direction);
            for (const std::size_t bytes : sizes_) {
                if (bytes > buffer.GetSize()) continue;
                Add(name, upload ? "upload" : "download", bytes,
                    tools::TimeHostCopies(
                        buffer, direction, bytes, kSecondsEach,
                        {{tools::GetOwnCopy(buffer, direction), arena}, {driver, arena}}));
            }
        }
    }

    void AddDeviceCopies(IMemoryBuffer& src, tools::HostArena scratch) {
        Announce("copies: Device from Device");
        const auto dst = memory_.AllocateBuffer(src.GetSize());
        for (const std::size_t size : sizes_) {
            const auto ours = [&] { Copy(*dst, src, size); };
            const auto driver = [&] {
                backend_.MemcpyDeviceToDevice(dst->Data(), src.Data(), size);
            };
            Add("Device from Device", "on device", size,
                tools::TimeDeviceCopies(*dst, src, scratch, size, kSecondsEach, {ours, driver}));
        }
    }

    IBackend& backend_;
    MemoryManager memory_;
    std::vector<std::size_t> sizes_;
    std::vector<std::byte> pageable_;
    Json rows_ = Json::array();
};

void PrintTables(const Json& results) {
    const auto number = [](const Json& row, const char* key) { return row.at(key).get<double>(); };
    // A ratio to a CPU's runtime would be taken for one to a GPU's driver.
    const bool compare = results.at("is_gpu");
    const auto with_speed_up = [&](std::vector<std::string> cells, const std::string& speed_up) {
        if (compare) cells.push_back(speed_up);
        return cells;
    };
    detail::Table allocation(with_speed_up({"Allocation", "DrvGPU ns", "driver ns"}, "speed-up"));
    for (const Json& row : results.at("allocation")) {
        const double ours = number(row, "ns");
        const double driver = number(row, "driver_ns");
        allocation.Add(with_speed_up({row.at("workload"), FormatNumber(ours), FormatNumber(driver)},
                                     FormatNumber(driver / ours) + "x"));
    }
    detail::Table copies(
        with_speed_up({"Copy", "direction", "size", "DrvGPU GB/s", "driver GB/s"}, "speed-up"));
    for (const Json& row : results.at("copies")) {
        const double ours = number(row, "gb_per_s");
        const double driver = number(row, "driver_gb_per_s");
        copies.Add(
            with_speed_up({row.at("memory"), row.at("direction"), FormatBytes(row.at("bytes")),
                           FormatNumber(ours), FormatNumber(driver)},
                          FormatNumber(ours / driver) + "x"));
    }
    std::cout << allocation.Format() << '\n' << copies.Format();
}

}  // namespace

void RunBench(const BenchArguments& arguments) {
    std::vector<UserKernel> kernels;
    kernels.reserve(arguments.kernels.size());
    for (const std::string& text : arguments.kernels) kernels.push_back(ParseUserKernel(text));
    if (arguments.output) CheckPagePath(*arguments.output);
    const std::string cpu_notice = arguments.json ? "" : GetCpuNotice(arguments);
    const std::shared_ptr<IBackend> backend = arguments.OpenBackend();
    const DeviceInfo& device = backend->GetDeviceInfo();
    // A half of what is free on either side, so that other programs can go on.
    const std::size_t host_room = CreateBackend(BackendType::CPU)->GetFreeMemory().value_or(kGiB);
    const std::size_t room =
        std::min(MemoryManager(backend.get()).GetAvailableMemory(), host_room) / 2;
    const std::size_t largest =
        std::min({room / 8, device.max_allocation / 2, device.is_gpu ? 256 * kMiB : 64 * kMiB});
    if (largest < 4 * kKiB)
        throw OutOfMemory("too little memory is free on " + backend->Describe());
    std::vector<std::size_t> sizes;
    for (std::size_t bytes = detail::FloorPowerOfTwo(largest); bytes >= 4 * kKiB;
         bytes /= arguments.quick ? 256 : 4) {
        sizes.insert(sizes.begin(), bytes);
    }

    Json results = {{"version", GetVersion()},
                    {"backend", ToString(backend->GetType())},
                    {"device", device.name},
                    {"is_gpu", device.is_gpu}};
    results["allocation"] = MeasureAllocation(*backend, room);
    results["copies"] = CopyBench(*backend, sizes).Run(/*all_types=*/!arguments.quick);
    results["profile"] = arguments.quick ? Json{{"skipped", "--quick leaves it out"}}
                                         : MeasureProfile(*backend, room, kernels);
    if (arguments.json) {
        Print(results);
    } else {
        std::cout << backend->Describe() << "; all data verified\n" << cpu_notice << '\n';
        PrintTables(results);
        PrintProfile(results.at("profile"));
    }
    if (!arguments.output) return;
    WritePage(*arguments.output, Page::Bench, results);
    if (!arguments.json) std::cout << "\nWrote " << *arguments.output << '\n';
}

}  // namespace drv_gpu_lib::cli
