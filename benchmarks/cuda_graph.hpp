#pragma once

#include <functional>
#include <memory>

#include "DrvGPU/drv_gpu.hpp"
#include "benchmarks/cuda_check.hpp"

namespace drv_gpu_lib::benchmarks {

/// What `work` enqueues on a stream, captured and instantiated.
class CudaGraph {
public:
    CudaGraph(const Stream& stream, const std::function<void()>& work)
        : stream_(stream.GetNative<cudaStream_t>()) {
        CheckRuntime(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
        work();
        cudaGraph_t graph = nullptr;
        CheckRuntime(cudaStreamEndCapture(stream_, &graph));
        const std::shared_ptr<CUgraph_st> owner(graph, cudaGraphDestroy);
        cudaGraphExec_t instance = nullptr;
        CheckRuntime(cudaGraphInstantiateWithFlags(&instance, graph, 0));
        instance_ = {instance, cudaGraphExecDestroy};
    }

    /// It waits for the replay.
    void Replay() const {
        CheckRuntime(cudaGraphLaunch(instance_.get(), stream_));
        CheckRuntime(cudaStreamSynchronize(stream_));
    }

private:
    cudaStream_t stream_;
    std::shared_ptr<CUgraphExec_st> instance_;
};

}  // namespace drv_gpu_lib::benchmarks
