// Many small pieces, narrow boxes and fills: what the library's kernel is for.

#include <algorithm>
#include <complex>
#include <cstring>
#include <numeric>
#include <random>

#include "benchmarks/copy_rig.hpp"
#include "tools/workloads/timing.hpp"

namespace drv_gpu_lib::benchmarks {
namespace {

/// The two ends of a workload, as we name them and as the vendor does.
struct ScatterEnds {
    Destination dst;
    Source src;
    Destination src_to_write;
    Source dst_to_read;
    Scatter vendor;
};

ScatterEnds ChooseEnds(CopyRig& rig, Scatter::Kind kind, bool pinned) {
    struct End {
        Destination write;
        Source read;
        void* native;
    };
    const auto of_buffer = [](IMemoryBuffer& buffer) { return End{buffer, buffer, buffer.Data()}; };
    const auto get_other = [&] {
        if (kind == Scatter::Kind::Across) return of_buffer(rig.GetDevice(1));
        if (pinned) return of_buffer(rig.GetShared());
        std::byte* const pageable = rig.GetPageable().data;
        return End{pageable, pageable, pageable};
    };
    const bool down = kind == Scatter::Kind::Down;
    const End dst = down ? get_other() : of_buffer(rig.GetDevice());
    const End src = down ? of_buffer(rig.GetDevice()) : get_other();
    return {dst.write, src.read, src.write, dst.read, {kind, dst.native, src.native, 0, {}, {}}};
}

using ScatterWays = std::vector<std::pair<std::string, std::function<void()>>>;

/// The first of `ways` is ours. Each must bring the pieces of `ends`, and leave the gaps alone.
Result TimeWays(const ScatterEnds& ends, const ScatterWays& ways) {
    const Scatter& pieces = ends.vendor;
    const auto get_span = [&](const std::vector<std::size_t>& offsets) {
        return *std::max_element(offsets.begin(), offsets.end()) + pieces.piece_bytes;
    };
    std::vector<std::byte> source(get_span(pieces.src_offsets));
    tools::WritePattern(source.data(), source.size(), 11);
    Copy(ends.src_to_write, source.data(), source.size());
    std::vector<std::byte> expected(get_span(pieces.dst_offsets));
    for (std::size_t i = 0; i < pieces.dst_offsets.size(); ++i) {
        std::memcpy(&expected[pieces.dst_offsets[i]], &source[pieces.src_offsets[i]],
                    pieces.piece_bytes);
    }
    std::vector<std::byte> stored(expected.size());
    std::vector<std::function<void()>> steps;
    for (const auto& [name, way] : ways) {
        Fill(ends.dst, stored.size(), std::uint8_t{0});
        way();
        Copy(stored.data(), ends.dst_to_read, stored.size());
        if (stored != expected) throw DeviceError("the data of " + name + " is wrong");
        steps.push_back(way);
    }
    const std::vector<double> seconds = tools::TimeInTurns(kDuration / 4, steps);
    Result result{seconds[0]};
    for (std::size_t i = 1; i < ways.size(); ++i) result.AddPeer(ways[i].first, {seconds[i]});
    return result;
}

/// The pieces come in random order, with a gap of their own size after each at both ends.
Result TimePieces(CopyRig& rig, Scatter::Kind kind, bool pinned, std::size_t piece) {
    const std::size_t count = std::min<std::size_t>(10'000, rig.GetLargest() / piece / 2);
    ScatterEnds ends = ChooseEnds(rig, kind, pinned);
    Scatter& pieces = ends.vendor;
    pieces.piece_bytes = piece;
    std::mt19937 random(1);
    for (std::vector<std::size_t>* const offsets : {&pieces.dst_offsets, &pieces.src_offsets}) {
        for (std::size_t i = 0; i < count; ++i) offsets->push_back(2 * i * piece);
        std::shuffle(offsets->begin(), offsets->end(), random);
    }
    std::vector<CopyItem> items;
    items.reserve(count);
    for (std::size_t i = 0; i < count; ++i) {
        items.push_back(
            {ends.dst + pieces.dst_offsets[i], ends.src + pieces.src_offsets[i], piece});
    }
    ScatterWays ways = {{"DrvGPU", [&] { CopyBatch(items); }}};
    if (VendorCopies* const vendor = rig.GetVendor()) {
        ways.emplace_back("loop", [&, vendor] { vendor->CopyInLoop(pieces); });
        if (auto batch = vendor->PrepareBatch(pieces)) ways.emplace_back("batch-call", batch);
    }
    return TimeWays(ends, ways);
}

/// Packed rows go to a pitch of twice their width.
Result TimeRows(CopyRig& rig, Scatter::Kind kind, bool pinned, std::size_t width) {
    constexpr std::size_t kRows = 50'000;
    ScatterEnds ends = ChooseEnds(rig, kind, pinned);
    ends.vendor.piece_bytes = width;
    for (std::size_t row = 0; row < kRows; ++row) {
        ends.vendor.dst_offsets.push_back(2 * row * width);
        ends.vendor.src_offsets.push_back(row * width);
    }
    const PitchedCopy box{ends.dst, {2 * width}, ends.src, {}, {width, kRows}};
    ScatterWays ways = {{"DrvGPU", [&] { Copy(box); }}};
    if (VendorCopies* const vendor = rig.GetVendor()) {
        ways.emplace_back("driver",
                          [&, vendor] { vendor->CopyRows(ends.vendor, kRows, 2 * width); });
    }
    return TimeWays(ends, ways);
}

/// A pattern of 16 bytes, beside the driver's fill with one of 4.
Result TimeFill(CopyRig& rig, std::size_t bytes) {
    const std::complex<double> value(0.1, -7.3);
    const BufferView<std::complex<double>> all(rig.GetDevice());
    const auto view = all.View(0, bytes / sizeof value);
    const std::vector<double> seconds = tools::TimeInTurns(
        kDuration / 4, {[&] { Fill(view, bytes, 1.5F); }, [&] { view.Fill(value); }});
    if (view.ToVector() != std::vector(view.GetCount(), value))
        throw DeviceError("the fill is wrong");
    Result result = WithRate(bytes, seconds[1]);
    result.AddPeer("driver-4B", WithRate(bytes, seconds[0]));
    return result;
}

}  // namespace

void RegisterScatter(const std::shared_ptr<CopyRig>& rig) {
    struct Way {
        const char* name;
        Scatter::Kind kind;
        bool pinned;
    };
    for (const Way way : {Way{"pinned/up/", Scatter::Kind::Up, true},
                          Way{"pinned/down/", Scatter::Kind::Down, true},
                          Way{"pageable/up/", Scatter::Kind::Up, false},
                          Way{"pageable/down/", Scatter::Kind::Down, false},
                          Way{"device/across/", Scatter::Kind::Across, false}}) {
        const auto name = [&](const std::string& group, std::size_t bytes) {
            return group + way.name + NameSize(bytes) + "/DrvGPU";
        };
        for (const std::size_t piece : {std::size_t{256}, 4 * kKiB}) {
            Register(rig->Share(), name("scatter/", piece),
                     [=] { return TimePieces(*rig, way.kind, way.pinned, piece); });
        }
        if (way.kind == Scatter::Kind::Down) continue;
        for (const std::size_t width : {12U, 512U}) {
            Register(rig->Share(), name("rows/", width),
                     [=] { return TimeRows(*rig, way.kind, way.pinned, width); });
        }
    }
    for (const std::size_t bytes : {kMiB, 64 * kMiB}) {
        Register(rig->Share(), "fill/" + NameSize(bytes) + "/DrvGPU",
                 [=] { return TimeFill(*rig, bytes); });
    }
}

}  // namespace drv_gpu_lib::benchmarks
