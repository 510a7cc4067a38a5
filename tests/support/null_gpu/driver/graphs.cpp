// CUDA graphs. A capture keeps the work that would have been queued, and each launch queues it again.
#include <algorithm>
#include <map>
#include <thread>
#include <utility>

#include "streams.h"

using namespace gpu;

namespace {

constexpr int START = -1;

struct Node {
    Stream *stream;
    Attempt attempt;
    int previous, awaited;  // Positions among the nodes, or START.
};

}  // namespace

struct CUgraph_st {
    Stream *origin;
    cudaStreamCaptureMode mode;
    unsigned long long id;
    std::thread::id owner = std::this_thread::get_id();
    bool is_open = true, is_broken = false;
    std::vector<Node> nodes;
    std::map<Stream *, int> last;           // For each stream that has joined, its last node.
    std::map<Stream *, Stream *> branches;  // Where each of them is replayed, so that a missing wait still shows.
};

namespace {

auto &open_graphs = immortal<std::vector<Graph *>>();
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

void join(Graph *graph, Stream *stream) {
    stream->graph = graph;
    graph->last[stream] = START;
}

void add_node(Stream *stream, Attempt attempt, int awaited) {
    Graph *graph = stream->graph;
    int previous = std::exchange(graph->last[stream], graph->nodes.size());
    graph->nodes.push_back({stream, std::move(attempt), previous, awaited});
}

bool is_wait(const Node &node) { return node.awaited != START; }

// Whether the origin has waited for all work.
bool is_joined(Graph *graph) {
    std::vector<bool> is_reached(graph->nodes.size());
    auto mark = [&](int position) { position == START || (is_reached[position] = true); };
    mark(graph->last[graph->origin]);
    for (int position = graph->nodes.size() - 1; position > START; position--) {
        const Node &node = graph->nodes[position];
        if (is_reached[position]) mark(node.previous), mark(node.awaited);
        else if (!is_wait(node)) return false;
    }
    return true;
}

}  // namespace

namespace gpu {

void capture(Stream *stream, Attempt attempt) {
    Graph *graph = stream->graph;
    bool follows_own_work = !graph->nodes.empty() && graph->nodes.back().stream == stream;
    if (attempt || !follows_own_work || is_wait(graph->nodes.back())) add_node(stream, std::move(attempt), START);
}

void capture_event(CUevent_st *event, Stream *stream) { *event = {{}, stream->graph, stream->graph->last[stream]}; }

cudaError_t capture_wait(Stream *stream, CUevent_st *event) {
    Graph *graph = event->graph;
    if (!graph) return event->mark.stream ? break_capture(stream->graph, cudaErrorStreamCaptureIsolation) : cudaSuccess;
    if (!graph->is_open) return cudaErrorCapturedEvent;
    if (stream->is_default) return break_capture(graph, cudaErrorStreamCaptureImplicit);
    if (!stream->graph) join(graph, stream);
    if (stream->graph != graph) return break_capture(graph, cudaErrorStreamCaptureMerge);
    if (event->node != START) add_node(stream, nullptr, event->node);
    return cudaSuccess;
}

cudaError_t break_capture(Graph *graph, cudaError_t error) {
    graph->is_broken |= graph->is_open;
    return error;
}

cudaError_t refuse_unsafe_call() {
    for (Graph *graph : open_graphs) {
        auto both = {graph->mode, thread_mode};
        bool is_forbidden = graph->owner == std::this_thread::get_id()
                                ? std::ranges::count(both, cudaStreamCaptureModeRelaxed) == 0
                                : std::ranges::count(both, cudaStreamCaptureModeGlobal) == 2;
        if (is_forbidden) return break_capture(graph, cudaErrorStreamCaptureUnsupported);
    }
    return cudaSuccess;
}

cudaError_t refuse_if_captured(int device) {
    for (Graph *graph : open_graphs)
        for (auto [stream, _] : graph->last)
            if (stream->device == device) return break_capture(graph, cudaErrorStreamCaptureUnsupported);
    return cudaSuccess;
}

}  // namespace gpu

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    std::swap(*mode, thread_mode);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
    static unsigned long long captures;
    Locked locked(streams_lock);
    Stream *stream = stream_of(handle);
    if (stream->is_default || stream->graph) return cudaErrorStreamCaptureUnsupported;
    join(open_graphs.emplace_back(new Graph{stream, mode, ++captures}), stream);
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *found, const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *) {
    Graph *graph = stream_of(stream)->graph;
    *status = !graph             ? cudaStreamCaptureStatusNone
              : graph->is_broken ? cudaStreamCaptureStatusInvalidated
                                 : cudaStreamCaptureStatusActive;
    if (graph && id) *id = graph->id;
    if (graph && found) *found = graph;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *result) {
    Locked locked(streams_lock);
    Graph *graph = stream_of(stream)->graph;
    *result = nullptr;
    if (!graph) return cudaErrorStreamCaptureInvalidated;
    for (auto [joined, _] : graph->last) {
        joined->graph = nullptr;
        graph->branches[joined] = new Stream{.device = joined->device};
    }
    graph->is_open = false;
    std::erase(open_graphs, graph);
    if (graph->is_broken) return cudaErrorStreamCaptureInvalidated;
    if (!is_joined(graph)) return cudaErrorStreamCaptureUnjoined;
    *result = graph;
    return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *, size_t *count) {
    *count = graph->nodes.size();
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
    *executable = (cudaGraphExec_t)graph;
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
    Locked locked(streams_lock);
    Graph *graph = (Graph *)executable;
    Stream *stream = stream_of(handle);
    if (stream->graph) return break_capture(stream->graph, cudaErrorStreamCaptureUnsupported);
    graph->branches[graph->origin] = stream;
    for (auto [_, branch] : graph->branches)
        if (branch != stream) enqueue(branch, nullptr, end_of(stream));
    std::vector<Mark> ends;
    for (const Node &node : graph->nodes) {
        Stream *branch = graph->branches[node.stream];
        enqueue(branch, node.attempt, is_wait(node) ? ends[node.awaited] : Mark{});
        ends.push_back(end_of(branch));
    }
    return cudaSuccess;
}
