#include "benchmarks/cuda_frames.hpp"

#include <cstring>
#include <utility>

#include "benchmarks/cuda_check.hpp"
#include "benchmarks/peers.hpp"

namespace drv_gpu_lib::benchmarks {

CudaFrames::CudaFrames(std::size_t frame_bytes, std::size_t depth, Launch launch, Sink sink)
    : bytes_(frame_bytes), launch_(std::move(launch)), sink_(std::move(sink)), slots_(depth) {
    for (Slot& slot : slots_) {
        void* device = nullptr;
        CheckRuntime(cudaMalloc(&device, bytes_));
        slot.device.reset(device, cudaFree);
        slot.input = MakeCudaCopies()->AllocatePinned(bytes_);
        slot.results = MakeCudaCopies()->AllocatePinned(bytes_);
        cudaStream_t stream = nullptr;
        CheckRuntime(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        slot.stream.reset(stream, cudaStreamDestroy);
    }
}

const CudaFrames::Slot& CudaFrames::MakeRoom() {
    if (started_ - delivered_ == slots_.size()) Deliver();
    return slots_[started_ % slots_.size()];
}

void CudaFrames::PushPinned(const void* frame) {
    const Slot& slot = MakeRoom();
    auto* const stream = static_cast<cudaStream_t>(slot.stream.get());
    CheckRuntime(cudaMemcpyAsync(slot.device.get(), frame, bytes_, cudaMemcpyHostToDevice, stream));
    launch_(slot.device.get(), stream);
    CheckRuntime(cudaMemcpyAsync(slot.results.get(), slot.device.get(), bytes_,
                                 cudaMemcpyDeviceToHost, stream));
    ++started_;
}

void CudaFrames::PushPageable(const void* frame) {
    PushPinned(std::memcpy(MakeRoom().input.get(), frame, bytes_));
}

void CudaFrames::Flush() {
    while (delivered_ < started_) Deliver();
}

void CudaFrames::Deliver() {
    const Slot& slot = slots_[delivered_++ % slots_.size()];
    CheckRuntime(cudaStreamSynchronize(static_cast<cudaStream_t>(slot.stream.get())));
    sink_(slot.results.get(), bytes_);
}

}  // namespace drv_gpu_lib::benchmarks
