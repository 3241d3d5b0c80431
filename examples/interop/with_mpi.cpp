// Each rank has a strip of a ring of cells. It swaps halos with its neighbours and smooths the
// strip, and at the end all ranks add up their cells. Run it with `mpirun -n 2`.

#include <numeric>
#include <vector>

#include "../example.hpp"
#include "../kernels/kernels.hpp"
#include "DrvGPU/interop/mpi.hpp"

using namespace drv_gpu_lib;

namespace {

constexpr std::size_t kCells = 256;
constexpr int kSteps = 5;

void Exchange(MemoryManager& memory, IMemoryBuffer& strip, std::size_t edge, int to,
              std::size_t halo, int from) {
    const MpiLoan sent(memory, strip, MpiUse::Send, {edge * sizeof(int), sizeof(int)});
    const MpiLoan received(memory, strip, MpiUse::Receive, {halo * sizeof(int), sizeof(int)});
    MPI_Sendrecv(sent.Data(), 1, MPI_INT, to, 0, received.Data(), 1, MPI_INT, from, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

/// The same on the host, for the whole ring, with the strips then added up.
std::vector<int> Expect(std::size_t ranks) {
    std::vector<int> ring(ranks * kCells);
    std::iota(ring.begin(), ring.end(), 0);
    for (int step = 0; step < kSteps; ++step) {
        const std::vector<int> old = ring;
        for (std::size_t i = 0; i < ring.size(); ++i) {
            ring[i] += old[(i + 1) % old.size()] + old[(i + old.size() - 1) % old.size()];
        }
    }
    std::vector<int> sums(kCells);
    for (std::size_t i = 0; i < ring.size(); ++i) sums[i % kCells] += ring[i];
    return sums;
}

void Simulate(int rank, int ranks) {
    const DrvGPU gpu = OpenDeviceForRank();
    MemoryManager& memory = gpu.GetMemoryManager();
    const auto kernels = tools::Kernels::Compile(gpu.GetBackend(), R"(
        KERNEL void smooth(GLOBAL int* next, GLOBAL const int* old) {
            next[GLOBAL_ID + 1] = old[GLOBAL_ID] + old[GLOBAL_ID + 1] + old[GLOBAL_ID + 2];
        })");
    std::vector<int> start(kCells + 2);
    std::iota(start.begin(), start.end(), (rank * static_cast<int>(kCells)) - 1);
    const AllocationOptions own{
        MemoryType::Device, {}, MemoryFlags::Dedicated | MemoryFlags::Zeroed};
    Buffer<int> strip(memory, start.size(), own);
    Buffer<int> next(memory, start.size(), own);
    strip.CopyFrom(start);

    const int left = (rank + ranks - 1) % ranks;
    const int right = (rank + 1) % ranks;
    for (int step = 0; step < kSteps; ++step) {
        Exchange(memory, *strip, 1, left, kCells + 1, right);
        Exchange(memory, *strip, kCells, right, 0, left);
        kernels->Run("smooth", {kCells}, {*next, *strip});
        std::swap(strip, next);
    }
    {
        const MpiLoan all(memory, *strip, MpiUse::SendAndReceive);
        MPI_Allreduce(MPI_IN_PLACE, all.Data(), kCells + 2, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        std::cout << "rank " << rank << " on " << gpu.GetBackend().Describe()
                  << (all.IsStaged() ? ", staged\n" : ", direct\n");
    }
    example::Check(strip.View(1, kCells).ToVector() == Expect(static_cast<std::size_t>(ranks)),
                   "the ranks agree with one host");
}

}  // namespace

int main(int argc, char** argv) {
    MPI_Init(&argc, &argv);
    int rank = 0;
    int ranks = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const int code = example::Run([&] { Simulate(rank, ranks); });
    if (code != 0) MPI_Abort(MPI_COMM_WORLD, code);
    MPI_Finalize();
}
