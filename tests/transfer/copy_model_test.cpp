// Random copies of every shape between memory of every kind, compared with the same on the host.

#include <algorithm>
#include <cstring>
#include <random>

#include "tests/support/device_test.hpp"
#include "tests/support/vector_buffer.hpp"

namespace drv_gpu_lib::test {
namespace {

constexpr std::size_t kCapacity = (640 * kKiB) + 13;

/// A buffer or plain host memory, and what it should hold.
struct Subject {
    std::string name;
    std::shared_ptr<IMemoryBuffer> buffer;
    Bytes host{};
    Bytes model{};

    template <typename AnyPlace>
    [[nodiscard]] AnyPlace At(std::size_t offset) {
        return buffer ? AnyPlace(*buffer, offset) : AnyPlace(host.data() + offset);
    }
};

class CopyModel : public DeviceTest {
protected:
    void AddSubject(std::string name, std::shared_ptr<IMemoryBuffer> buffer) {
        Subject subject{std::move(name), std::move(buffer)};
        subject.model = MakeBytes(kCapacity, subjects_.size());
        subject.host.resize(subject.buffer ? 0 : kCapacity);
        Copy(subject.At<Destination>(0), subject.model.data(), kCapacity);
        subjects_.push_back(std::move(subject));
    }

    void AddSubjects() {
        AddSubject("pageable", nullptr);
        AddSubject("own class", std::make_shared<VectorBuffer>(kCapacity));
        AddSubject("slice", MakeSlice(*Memory().AllocateBuffer(kCapacity + 4096), {4096}, {}));
        for (const MemoryType type : Types()) {
            AddSubject(ToString(type), Memory().AllocateBuffer(kCapacity, type));
            if (type == MemoryType::Device || type == MemoryType::Host) continue;
            AddSubject(std::string("unmapped ") + ToString(type),
                       Memory().AllocateBuffer(kCapacity, type));
            subjects_.back().buffer->Unmap();
        }
    }

    /// Sizes around the thresholds of kForcedStaging, and any other.
    std::size_t DrawSize() {
        constexpr std::array<std::size_t, 7> kEdges = {2,         1024,       2 * kKiB,  32 * kKiB,
                                                       64 * kKiB, 256 * kKiB, 512 * kKiB};
        return Below(2) == 0 ? kEdges.at(Below(kEdges.size())) - 1 + Below(3)
                             : 1 + Below(kCapacity);
    }
    std::size_t Below(std::size_t bound) { return random_() % bound; }

    void CopyRun(Subject& to, Subject& from, const Stream* stream) {
        const std::size_t size = DrawSize();
        const std::size_t at = Below(kCapacity - size + 1);
        const std::size_t start = Below(kCapacity - size + 1);
        if (stream == nullptr) {
            Copy(to.At<Destination>(at), from.At<Source>(start), size);
        } else {
            CopyAsync(to.At<Destination>(at), from.At<Source>(start), size, *stream).Wait();
        }
        std::memmove(&to.model[at], &from.model[start], size);
    }

    void CopyBox(Subject& to, Subject& from, const Stream* stream) {
        // The second kind has enough narrow rows for the kernel.
        const bool few = Below(2) == 0;
        const Extent extent =
            few ? Extent{1 + Below(Below(2) == 0 ? 40 : 5000), 1 + Below(20), 1 + Below(3)}
                : Extent{1 + Below(150), 20 + Below(100), 3 + Below(14)};
        const auto draw_pitch = [&] {
            const std::size_t row = extent.width + (Below(3) == 0 ? 0 : Below(few ? 600 : 90));
            return Pitch{row, (row * (extent.height + Below(2))) + (Below(4) == 0 ? Below(9) : 0)};
        };
        const Pitch to_pitch = draw_pitch();
        const Pitch from_pitch = draw_pitch();
        const std::size_t at = Below(kCapacity - (to_pitch.slice * extent.depth));
        const std::size_t start = Below(kCapacity - (from_pitch.slice * extent.depth));
        const PitchedCopy box{to.At<Destination>(at), to_pitch, from.At<Source>(start), from_pitch,
                              extent};
        if (stream == nullptr) {
            Copy(box);
        } else {
            CopyAsync(box, *stream).Wait();
        }
        const Bytes before = from.model;
        for (std::size_t row = 0; row < extent.height * extent.depth; ++row) {
            const auto offset = [&](Pitch pitch) {
                return (row / extent.height * pitch.slice) + (row % extent.height * pitch.row);
            };
            std::memcpy(&to.model[at + offset(to_pitch)], &before[start + offset(from_pitch)],
                        extent.width);
        }
    }

    /// It reads the lower half and writes the upper, so that no item touches another's bytes.
    void CopyPieces(Subject& to, Subject& from, const Stream* stream) {
        std::vector<CopyItem> items;
        const std::size_t largest = Below(2) == 0 ? 20'000 : 600;
        for (std::size_t at = kCapacity / 2; at + largest < kCapacity && items.size() < 200;
             at += Below(2) * Below(100)) {
            const std::size_t size = Below(largest);
            const std::size_t start = Below((kCapacity / 2) - size);
            items.push_back({to.At<Destination>(at), from.At<Source>(start), size});
            std::memcpy(&to.model[at], &from.model[start], size);
            at += size;
        }
        if (Below(2) == 0) std::shuffle(items.begin(), items.end(), random_);
        if (stream == nullptr) {
            CopyBatch(items);
        } else {
            CopyBatchAsync(items, *stream).Wait();
        }
    }

    void FillRun(Subject& to, const Stream* stream) {
        constexpr std::array<std::size_t, 7> kPatternSizes = {1, 2, 3, 4, 8, 12, 40'000};
        const Bytes pattern = MakeBytes(kPatternSizes.at(Below(kPatternSizes.size())), random_());
        const std::size_t size = DrawSize() / pattern.size() * pattern.size();
        const std::size_t at =
            Below(kCapacity - size + 1) & (Below(2) == 0 ? ~std::size_t{3} : SIZE_MAX);
        if (stream == nullptr) {
            Fill(to.At<Destination>(at), size, {pattern.data(), pattern.size()});
        } else {
            FillAsync(to.At<Destination>(at), size, {pattern.data(), pattern.size()}, *stream)
                .Wait();
        }
        for (std::size_t done = 0; done < size; done += pattern.size()) {
            std::memcpy(&to.model[at + done], pattern.data(), pattern.size());
        }
    }

    /// Every shape between every pair, or with `only_from` every pair that has one of the subjects
    /// from that index on.
    void RunPairs(std::size_t only_from = 0) {
        const Stream own(Backend());
        for (std::size_t pair = 0; pair < subjects_.size() * subjects_.size(); ++pair) {
            const std::size_t to_index = pair / subjects_.size();
            const std::size_t from_index = pair % subjects_.size();
            if (std::max(to_index, from_index) < only_from) continue;
            Subject& to = subjects_[to_index];
            Subject& from = subjects_[from_index];
            for (int shape = 0; shape < 4; ++shape) {
                const Stream* const stream = Below(2) == 0 ? &own : nullptr;
                if (shape == 0) CopyRun(to, from, stream);
                if (shape == 1) CopyBox(to, from, stream);
                if (shape == 2) CopyPieces(to, from, stream);
                if (shape == 3 && from_index % 3 == 0) FillRun(to, stream);
                ASSERT_TRUE(SameBytes(to.buffer ? ReadBytes(*to.buffer) : to.host, to.model))
                    << "shape " << shape << " from " << from.name << " to " << to.name
                    << (stream == nullptr ? "" : " on a stream");
            }
        }
    }

    [[nodiscard]] std::size_t CountSubjects() const { return subjects_.size(); }
    void TearDown() override {
        subjects_.clear();
        DeviceTest::TearDown();
    }

private:
    std::mt19937_64 random_{2024};
    std::vector<Subject> subjects_;
};
DRVGPU_RUN_ON_ALL(CopyModel);

TEST_P(CopyModel, HoldsWithDefaultSettings) {
    AddSubjects();
    RunPairs();
}

TEST_P(CopyModel, HoldsThroughStaging) {
    const ScopedTransferOptions forced(kForcedStaging);
    AddSubjects();
    const TransferStatistics before = GetTransferStatistics(Backend());
    RunPairs();
    const TransferStatistics after = GetTransferStatistics(Backend());
    EXPECT_GT(after[Route::Staged], before[Route::Staged]);
    EXPECT_EQ(after.kernel_bytes > before.kernel_bytes, GetParam() != "FakeHIP");
}

TEST_P(CopyModel, HoldsWhenNothingCanBePinned) {
    const ScopedTransferOptions unpinned({3, 0, 32 * kKiB, true});
    AddSubjects();
    RunPairs();
    EXPECT_EQ(GetTransferStatistics(Backend()).staging_bytes, 0U);
}

TEST_P(CopyModel, HoldsBetweenBackends) {
    const ScopedTransferOptions forced(kForcedStaging);
    AddSubjects();
    const std::size_t own = CountSubjects();
    for (const std::string name : {"CPU", "OpenCLCoarse", "CUDA", "HIP"}) {
        // A double and the real driver would take each other for peers.
        if (GetParam() == "Fake" + name) continue;
        IBackend* const other = FindSharedBackend(name);
        if (other == nullptr || other == &Backend()) continue;
        AddSubject(name + " Device", std::make_shared<GPUBuffer>(other, kCapacity));
        AddSubject(name + " Shared",
                   std::make_shared<GPUBuffer>(other, kCapacity, MemoryType::Shared));
    }
    if (CountSubjects() == own) GTEST_SKIP() << "there is no other backend";
    RunPairs(own);
}

}  // namespace
}  // namespace drv_gpu_lib::test
