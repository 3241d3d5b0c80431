// fake::Gpu: captures, graphs and their replays.

#include <algorithm>
#include <random>
#include <utility>

#include "tests/support/fake_gpu.hpp"

namespace drv_gpu_lib::test::fake {

void Gpu::BeginCapture(void* stream) {
    const Lock lock(mutex_);
    Queue& queue = *FindCapturable(stream);
    queue.capture = ++next_;
    graphs_[queue.capture] = {};
}

void Gpu::FailCapture(void* stream) {
    const Lock lock(mutex_);
    graphs_.at(FindCapturable(stream)->capture).failed = true;
}

Status Gpu::BreakCapture(std::uint64_t capture, const char* rule) {
    graphs_.at(capture).failed = true;
    return Refuse(rule, InvalidValue);
}

std::uint64_t Gpu::EndCapture(void* stream) {
    const Lock lock(mutex_);
    const Queue& origin = *FindCapturable(stream);
    const std::uint64_t capture = origin.capture;
    const Graph& graph = graphs_.at(capture);
    std::set<void*> joined(origin.last_nodes.begin(), origin.last_nodes.end());
    for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
        const std::vector<void*>& earlier = nodes_.at(*node).dependencies;
        if (joined.count(*node) != 0) joined.insert(earlier.begin(), earlier.end());
    }
    const bool whole = !graph.failed && joined.size() == graph.nodes.size();
    ForEachQueue([&](Queue& queue) {
        if (queue.capture != capture) return;
        queue.capture = 0;
        queue.last_nodes.clear();
    });
    if (!whole) EraseGraph(capture);
    return whole ? capture : 0;
}

void Gpu::SetCapturing(void* stream, bool capturing) {
    if (!capturing) {
        EndCapture(stream);
        return;
    }
    BeginCapture(stream);
    const Lock lock(mutex_);
    graphs_.at(FindCapturable(stream)->capture).takes_work = false;
}

bool Gpu::IsCapturing(void* stream) {
    return GetCaptureInfo(stream).status != 0;
}

CaptureInfo Gpu::GetCaptureInfo(void* stream) {
    const Lock lock(mutex_);
    const Queue* const queue = FindCapturable(stream);
    if (queue == nullptr || queue->capture == 0) return {};
    return {graphs_.at(queue->capture).failed ? 2 : 1, queue->capture, queue->last_nodes.data(),
            queue->last_nodes.size()};
}

Status Gpu::ListDependencies(void* node, void** nodes, std::size_t* count) {
    const Lock lock(mutex_);
    const auto found = nodes_.find(node);
    if (found == nodes_.end()) return Refuse("use of a dead node", InvalidValue);
    const std::vector<void*>& earlier = found->second.dependencies;
    if (nodes != nullptr) std::copy_n(earlier.begin(), std::min(*count, earlier.size()), nodes);
    *count = earlier.size();
    return Success;
}

Status Gpu::AddDependencies(void* stream, const std::vector<void*>& nodes, bool replace) {
    const Lock lock(mutex_);
    Queue& queue = *FindCapturable(stream);
    if (queue.capture == 0)
        return Refuse("dependencies for a stream that is not capturing", InvalidValue);
    if (replace) queue.last_nodes.clear();
    queue.last_nodes.insert(queue.last_nodes.end(), nodes.begin(), nodes.end());
    return Success;
}

void Gpu::AddNode(Queue& queue, Work work, Clock::duration duration) {
    void* const node = ToPointer(++next_);
    work.device = queue.device;
    nodes_[node] = {std::move(work), duration, std::exchange(queue.last_nodes, {node})};
    graphs_.at(queue.capture).nodes.push_back(node);
}

Status Gpu::AwaitInCapture(Queue& queue, const Marker& marker) {
    if (queue.capture != 0 && queue.capture != marker.capture) {
        return BreakCapture(queue.capture, "wait across the edge of a capture");
    }
    bool open = false;
    ForEachQueue([&](const Queue& other) { open = open || other.capture == marker.capture; });
    if (!open) return Refuse("wait for an event of a capture that has ended", InvalidValue);
    queue.capture = marker.capture;
    for (void* const node : marker.nodes) {
        if (std::count(queue.last_nodes.begin(), queue.last_nodes.end(), node) == 0)
            queue.last_nodes.push_back(node);
    }
    return Success;
}

Status Gpu::LaunchGraph(std::uint64_t graph, void* stream) {
    const Lock lock(mutex_);
    Queue& queue = *FindQueue(0, stream);
    const Serial start = Enqueue(queue, {});
    std::map<void*, Serial> enqueued;
    std::minstd_rand random(static_cast<unsigned>(start));
    Work end{[objects = graphs_.at(graph).objects] {}};
    for (void* const handle : graphs_.at(graph).nodes) {
        const Node& node = nodes_.at(handle);
        Work work = node.work;
        for (const Span& used : work.uses) {
            if (used.size != 0 &&
                Classify(queue.device, used, /*by_kernel=*/false) != Reach::Known) {
                return Refuse("replay on memory that has gone", IllegalAddress);
            }
        }
        for (void* const earlier : node.dependencies) work.after.push_back(enqueued.at(earlier));
        // Work runs in the order of its times, and a node's time is after those of its
        // dependencies.
        Queue alone{queue.device, /*blocking=*/false, start};
        const std::chrono::microseconds jitter(random() % 100);
        end.after.push_back(enqueued[handle] =
                                Enqueue(alone, std::move(work), node.duration + jitter));
    }
    Enqueue(queue, std::move(end));
    return Success;
}

void Gpu::EraseGraph(std::uint64_t graph) {
    for (void* const node : graphs_.at(graph).nodes) nodes_.erase(node);
    graphs_.erase(graph);
}

void Gpu::DestroyGraph(std::uint64_t graph) {
    const Lock lock(mutex_);
    EraseGraph(graph);
}

void Gpu::DestroyGraphs() {
    const Lock lock(mutex_);
    graphs_.clear();
    nodes_.clear();
}

void* Gpu::CreateUserObject(std::function<void()> on_end) {
    const Lock lock(mutex_);
    void* const object = ToPointer(++next_);
    loose_objects_[object] = {object, [on_end = std::move(on_end)](void* /*object*/) { on_end(); }};
    return object;
}

Status Gpu::MoveUserObject(void* object, std::uint64_t graph) {
    const Lock lock(mutex_);
    auto loose = loose_objects_.extract(object);
    if (loose.empty()) return Refuse("use of a dead user object", InvalidValue);
    if (graph != 0) graphs_.at(graph).objects.push_back(std::move(loose.mapped()));
    return Success;
}

std::size_t Gpu::CountGraphObjects() {
    const Lock lock(mutex_);
    std::size_t count = 0;
    for (const auto& entry : graphs_) count += entry.second.objects.size();
    return count;
}

}  // namespace drv_gpu_lib::test::fake
