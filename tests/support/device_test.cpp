#include "tests/support/device_test.hpp"

#include <limits>
#include <map>
#include <sstream>

#include "src/system/system.hpp"
#include "src/system/text.hpp"
#include "tests/support/fake_drivers.hpp"
#include "tests/support/faults.hpp"
#include "tests/support/test_kernels.hpp"
#include "tools/workloads/timing.hpp"

#ifdef DRVGPU_HAS_OPENCL
#include "tests/support/strict_opencl.hpp"
#endif

namespace drv_gpu_lib::test {
namespace {

constexpr double kSlowSeconds = 0.04;

/// What the tests of one target share. Opening a device and compiling for it take too long to
/// repeat.
struct Rig {
    std::shared_ptr<IBackend> backend;
    std::string absence;
    std::unique_ptr<tools::Kernels> kernels;
    double slow_spins = 0;
    bool stalls = false;
};

Rig& GetRig(const std::string& name) {
    static auto* const rigs = new std::map<std::string, Rig>;
    const auto [entry, fresh] = rigs->try_emplace(name);
    try {
        if (fresh) entry->second.backend = OpenTarget(name);
    } catch (const Unsupported& error) {
        entry->second.absence = error.what();
    }
    return entry->second;
}

Rig& GetRigWithKernels(const std::string& name) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    Rig& rig = GetRig(name);
    if (rig.kernels) return rig;
    if (name == "CPU") {
        rig.kernels =
            EmulateTestKernels([](void* /*stream*/, const std::function<void()>& work) { work(); });
        return rig;
    }
    if (const fake::Driver* const driver = fake::FindDriver(name)) {
        rig.kernels = fake::MakeKernels(driver->gpu, 0);
        rig.slow_spins = kSlowSeconds * 1e6;
        rig.stalls = true;
        return rig;
    }
    rig.kernels = CompileTestKernels(*rig.backend);
    GPUBuffer word(rig.backend.get(), sizeof(std::uint32_t));
    // The first launch of a kernel may finish compiling it, and would then hide a race.
    rig.kernels->Run("add", {1}, {word, std::size_t{1}, 1U});
    rig.kernels->Run("poke", {1, nullptr, 1}, {word, std::int64_t{0}});
    const auto launch = [&](unsigned spins) {
        rig.kernels->Run("set_slowly", {1, nullptr, 1}, {word, std::size_t{1}, 1U, spins, 0U});
    };
    // A busy host only ever adds time, so one run under `enough` settles it, and a long one does
    // not.
    const auto time_best = [&](unsigned spins, double enough) {
        double best = std::numeric_limits<double>::infinity();
        for (int run = 0; run < 5 && best >= enough; ++run) {
            best = std::min(best, tools::TimeOnce([&] {
                                launch(spins);
                                word.Wait();
                            }));
        }
        return best;
    };
    // Under a checker, or on a shared GPU, a launch alone takes milliseconds. The scheduler can add
    // as much to several runs in a row.
    const double enough = std::max(kSlowSeconds / 2, 4 * time_best(1, 0));
    for (unsigned spins = 1000; rig.slow_spins == 0; spins *= 2) {
        if (spins > 1U << 30U) return rig;  // Mesa's llvmpipe cuts every long loop short.
        if (const double seconds = time_best(spins, enough); seconds >= enough)
            rig.slow_spins = spins * kSlowSeconds / seconds;
    }
    // Oclgrind runs a kernel within the call that starts it.
    for (int attempt = 0; attempt < 3 && !rig.stalls; ++attempt) {
        rig.stalls = tools::TimeOnce([&] { launch(static_cast<unsigned>(rig.slow_spins)); }) <
                     kSlowSeconds / 2;
        word.Wait();
    }
    return rig;
}

bool IsRequired(const std::string& name) {
    std::istringstream required(detail::GetEnvironment("DRVGPU_TEST_REQUIRE").value_or(""));
    for (std::string prefix; std::getline(required, prefix, ',');) {
        if (detail::ToLower(name).rfind(detail::ToLower(prefix), 0) == 0) return true;
    }
    return false;
}

/// The launcher would take a Shared buffer for the default queue to get its cl_mem, and so could
/// supply an order that a test means to check. This reads the handle with no effect on the buffer.
tools::KernelArgument PrepareArgument(tools::KernelArgument argument) {
    if (IMemoryBuffer* const buffer = argument.GetSharedBuffer()) {
        const detail::Storage* const storage = detail::GetStorage(*buffer);
        void* const handle = storage == nullptr ? nullptr : storage->GetBlock().handle;
        argument = handle != nullptr ? tools::KernelArgument::Memory(handle)
                                     : tools::KernelArgument::Pointer(buffer->Data());
    }
#ifdef DRVGPU_HAS_OPENCL
    strict_cl::NoteKernelArgument(*static_cast<const void* const*>(argument.GetBytes()));
#endif
    return argument;
}

}  // namespace

std::vector<std::string> ListTargets(const std::string& prefix) {
    std::vector<std::string> names;
    for (const char* const name :
         {"CPU", "OpenCL", "OpenCLCoarse", "OpenCLNoSvm", "CUDA", "HIP", "FakeCUDA", "FakeHIP"}) {
        if (std::string(name).rfind(prefix, 0) == 0) names.emplace_back(name);
    }
    return names;
}

std::shared_ptr<IBackend> OpenTarget(const std::string& name) {
    if (const fake::Driver* const driver = fake::FindDriver(name)) return driver->open(0, nullptr);
    if (name.rfind("Fake", 0) == 0) {
        throw Unsupported(name + " needs its vendor's headers, which this build does not use");
    }
    if (name.rfind("OpenCL", 0) != 0) return CreateBackend(ParseBackendType(name));
#ifdef DRVGPU_HAS_OPENCL
    auto level = strict_cl::SvmLevel::Native;
    if (name == "OpenCLCoarse") level = strict_cl::SvmLevel::Coarse;
    if (name == "OpenCLNoSvm") level = strict_cl::SvmLevel::Absent;
    return detail::OpenClBackend(strict_cl::GetApi(level), 0, nullptr);
#else
    return CreateBackend(BackendType::OPENCL);
#endif
}

IBackend* FindSharedBackend(const std::string& name) {
    return GetRig(name).backend.get();
}

void DeviceTest::SetUp() {
    const Rig& rig = GetRig(GetParam());
    if (!rig.backend) {
        ASSERT_FALSE(IsRequired(GetParam())) << rig.absence;
        GTEST_SKIP() << rig.absence;
    }
    backend_ = rig.backend.get();
    RecordProperty("device", backend_->GetDeviceInfo().name);
    Configure({});
}

void DeviceTest::TearDown() {
    if (backend_ == nullptr) return;
    FaultPlan::Get().Disarm();
    memory_.reset();
    ReleaseStaging(*backend_);
    backend_->Synchronize();
    scratch_.reset();
    if (const fake::Driver* const driver = fake::FindDriver(GetParam())) {
        EXPECT_THAT(driver->gpu.TakeViolations(), ::testing::IsEmpty());
    }
#ifdef DRVGPU_HAS_OPENCL
    EXPECT_THAT(strict_cl::TakeViolations(), ::testing::IsEmpty());
#endif
}

void DeviceTest::Configure(MemoryOptions options) {
    memory_.reset();
    memory_ = std::make_unique<MemoryManager>(backend_, std::move(options));
}

void DeviceTest::SetBudget(std::size_t bytes, MemoryType type) {
    MemoryOptions options;
    options.budget[type] = bytes;
    Configure(options);
}

std::vector<MemoryType> DeviceTest::KernelTypes() const {
    std::vector<MemoryType> types = Types();
    types.erase(std::find(types.begin(), types.end(), MemoryType::Host));
    return types;
}

bool DeviceTest::CanStall() const {
    return GetRigWithKernels(GetParam()).stalls;
}

void DeviceTest::ExpectEarlyPoll(bool ready) const {
    if (IsOpenCl() && !CanStall()) return;
    EXPECT_EQ(ready, backend_->GetType() == BackendType::CPU);
}

void DeviceTest::Add(const tools::KernelArgument& words, std::size_t count, std::uint32_t value,
                     void* stream) {
    const tools::KernelArgument memory = PrepareArgument(words);
    GetRigWithKernels(GetParam()).kernels->Run("add", {count, stream}, {memory, count, value});
}

void DeviceTest::SetSlowly(const tools::KernelArgument& words, std::size_t count,
                           std::uint32_t value, void* stream, double slowness) {
    const tools::KernelArgument memory = PrepareArgument(words);
    const Rig& rig = GetRigWithKernels(GetParam());
    const auto spins = static_cast<std::uint32_t>(rig.slow_spins * slowness);
    rig.kernels->Run("set_slowly", {1, stream, 1}, {memory, count, value, spins, 0U});
}

void DeviceTest::Poke(const tools::KernelArgument& bytes, std::int64_t offset, void* stream) {
    const tools::KernelArgument memory = PrepareArgument(bytes);
    GetRigWithKernels(GetParam()).kernels->Run("poke", {1, stream, 1}, {memory, offset});
}

void DeviceTest::Stall(void* stream, double slowness) {
    if (!scratch_) scratch_ = std::make_shared<GPUBuffer>(backend_, sizeof(std::uint32_t));
    SetSlowly(*scratch_, 0, 0, stream, slowness);
}

}  // namespace drv_gpu_lib::test
