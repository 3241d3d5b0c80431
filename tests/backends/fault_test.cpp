// Fails the first, second, ... nth driver call of each workload.

#include <algorithm>
#include <iostream>

#include "tests/backends/fault_workloads.hpp"
#include "tests/support/fake_drivers.hpp"
#include "tests/support/faults.hpp"
#include "tests/support/sockets.hpp"

#ifdef DRVGPU_HAS_OPENCL
#include "tests/support/strict_opencl.hpp"
#endif

namespace drv_gpu_lib::test {
namespace {

/// No driver has this code, so a message that holds it tells of our fault.
constexpr int kInjectedError = 997;

/// A backend of its own, with a buffer that no workload touches.
struct FaultRig {
    explicit FaultRig(const std::string& target) : backend(OpenTarget(target)) {}

    std::shared_ptr<IBackend> backend;
    MemoryManager memory{backend.get()};
    std::shared_ptr<IMemoryBuffer> witness = workload::Upload(memory, workload::kSmall);
};

class Faults : public DeviceTest {
protected:
    void SetUp() override {
        DeviceTest::SetUp();
        if (IsSkipped() || HasFatalFailure()) return;
        if (!IsFake() && Backend().GetDeviceInfo().is_gpu)
            GTEST_SKIP() << "opening a real GPU for each fault takes minutes";
        if (driver_ != nullptr) driver_->gpu.Configure({true, true, 6, /*unlucky_polls=*/1});
    }
    void TearDown() override {
        if (driver_ != nullptr) driver_->gpu.Configure({});
        if (driver_ != nullptr) driver_->set_current(own_device_);
        if (points_ != 0) std::cout << GetParam() << ": " << points_ << " fault points\n";
        DeviceTest::TearDown();
    }

    [[nodiscard]] bool IsFake() const { return driver_ != nullptr; }
    [[nodiscard]] int GetOutOfMemoryCode() const {
        constexpr int kClAllocationFailure = -4;
        return IsFake() ? fake::NoMemory : kClAllocationFailure;
    }

    /// Runs `trial` for 0, 1, 2, ... skipped calls, until it disarms a plan that failed nothing.
    /// `trial` gives the name of the failed call, and must leave nothing behind.
    void Sweep(const std::string& name, const std::function<std::string(std::size_t)>& trial) {
        for (std::size_t skip = 0;; ++skip) {
            SCOPED_TRACE(name + ", call " + std::to_string(skip));
            if (IsFake()) driver_->set_current(kOtherDevice);
            const std::size_t handles = CountHandles();
            const std::ptrdiff_t descriptors = CountDescriptors();
            const std::string failed = trial(skip);
            if (IsFake()) {
                EXPECT_EQ(CountDescriptors(), descriptors) << failed;
            }
            EXPECT_EQ(CountHandles(), handles) << failed;
            EXPECT_THAT(TakeViolations(failed), ::testing::IsEmpty()) << failed;
            // Nothing can be done when the call that puts the device back is the one that fails.
            if (IsFake() && failed != "hipSetDevice" && !(all_fail_ && GetParam() == "FakeHIP")) {
                EXPECT_EQ(driver_->get_current(), kOtherDevice) << failed;
            }
            if (failed.empty()) {
                EXPECT_GT(skip, 0U);
                return;
            }
            ++points_;
        }
    }

    /// Runs `action` with one call failing. Whatever it throws or reports must name the failure.
    std::string Inject(std::size_t skip, int code, const std::function<void()>& action) {
        std::optional<std::string> thrown;
        FaultPlan::Get().Arm(skip, code);
        try {
            action();
        } catch (const std::exception& error) {
            thrown = error.what();
        }
        std::string failed = FaultPlan::Get().Disarm();
        std::vector<std::string> messages = Errors().TakeAll();
        if (thrown) messages.push_back(*thrown);
        for (const std::string& message : messages) {
            EXPECT_NE(failed, "") << message;
            // A release is tried even without its context, and the device fence is a release.
            if (message.find("Free failed") != std::string::npos &&
                message.find("(201)") != std::string::npos)
                continue;
            EXPECT_THAT(message, ::testing::AnyOf(HasSubstr(failed),
                                                  HasSubstr("(" + std::to_string(code) + ")")));
        }
        return failed;
    }

    void SweepWorkloads(int code) {
        for (const workload::Named& work : workload::kAll) {
            Sweep(work.name, [&](std::size_t skip) {
                FaultRig rig(GetParam());
                std::string failed = Inject(skip, code, [&] { work.run(rig.memory); });
                SCOPED_TRACE(failed);
                EXPECT_EQ(rig.memory.GetAllocationCount(), 1U);
                EXPECT_EQ(rig.memory.GetCurrentMemoryUsage(), workload::kSmall);
                EXPECT_NO_THROW(work.run(rig.memory));
                workload::ExpectData(*rig.witness, workload::kSmall);
                rig.witness.reset();
                rig.memory.Synchronize();
                rig.memory.Trim();
                EXPECT_EQ(rig.memory.GetReservedMemory(), 0U);
                return failed;
            });
        }
    }

    /// While every call fails, no wait can protect a release.
    void ExcuseReleases() { all_fail_ = true; }

private:
    [[nodiscard]] std::size_t CountHandles() const {
#ifdef DRVGPU_HAS_OPENCL
        if (!IsFake()) return strict_cl::CountHandles();
#endif
        return driver_->gpu.CountHandles();
    }

    /// Leaves out what the failure forces: a release that it could not prepare beats a leak.
    [[nodiscard]] std::vector<std::string> TakeViolations(const std::string& failed) const {
        std::vector<std::string> violations;
        if (IsFake()) violations = driver_->gpu.TakeViolations();
#ifdef DRVGPU_HAS_OPENCL
        if (!IsFake()) violations = strict_cl::TakeViolations();
#endif
        const auto excuse = [&](const char* rule) {
            violations.erase(std::remove(violations.begin(), violations.end(), rule),
                             violations.end());
        };
        const bool unswitched =
            failed == "cuCtxPushCurrent" || failed == "hipGetDevice" || failed == "hipSetDevice";
        if (unswitched || all_fail_) excuse(fake::kReleaseElsewhere);
        if (all_fail_) excuse(fake::kReleaseInUse);
        if (failed == "clEnqueueSVMUnmap") excuse("free of mapped SVM");
        if (failed == "clEnqueueUnmapMemObject") excuse("release of a mapped buffer");
        return violations;
    }

    /// The thread rests on the other device, so that every call has to switch.
    static constexpr int kOtherDevice = 1;

    const fake::Driver* driver_ = fake::FindDriver(GetParam());
    int own_device_ = driver_ == nullptr ? 0 : driver_->get_current();
    std::size_t points_ = 0;
    bool all_fail_ = false;
    ScopedTransferOptions staging_{kForcedStaging};
};
INSTANTIATE_TEST_SUITE_P(, Faults,
                         ::testing::Values("OpenCL", "OpenCLCoarse", "FakeCUDA", "FakeHIP"),
                         [](const auto& target) { return target.param; });

TEST_P(Faults, WhileOpening) {
    Sweep("opening", [&](std::size_t skip) {
        return Inject(skip, kInjectedError, [&] {
            const FaultRig rig(GetParam());
            workload::ExpectData(*rig.witness, workload::kSmall);
        });
    });
}

TEST_P(Faults, LeaveTheManagerUsable) {
    SweepWorkloads(kInjectedError);
}

TEST_P(Faults, OfExhaustionLeaveTheManagerUsable) {
    SweepWorkloads(GetOutOfMemoryCode());
}

TEST_P(Faults, WhileClosing) {
    for (const workload::Named& work : workload::kAll) {
        Sweep(work.name, [&](std::size_t skip) {
            std::optional<FaultRig> rig(GetParam());
            work.run(rig->memory);
            return Inject(skip, kInjectedError, [&] { rig.reset(); });
        });
    }
}

TEST_P(Faults, ThatNeverEndLeakNothing) {
    if (!IsFake()) GTEST_SKIP() << "a real device would go on using what is released";
    ExcuseReleases();
    for (const workload::Named& work : workload::kAll) {
        Sweep(work.name, [&](std::size_t skip) {
            std::optional<FaultRig> rig(GetParam());
            FaultPlan::Get().Arm(skip, kInjectedError, {}, kUnlimited);
            detail::Succeeds([&] { work.run(rig->memory); });
            rig.reset();
            static_cast<void>(Errors().TakeAll());
            return FaultPlan::Get().Disarm();
        });
    }
}

}  // namespace
}  // namespace drv_gpu_lib::test
