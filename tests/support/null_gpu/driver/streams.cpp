// CUDA's calls on devices, streams and events.
#include <cstdint>

#include "streams.h"

long null_stream_syncs, null_event_syncs, null_has_context[gpu::MOST_GPUS];

namespace gpu {

static thread_local int selected;

int current_device() {
    null_has_context[selected] = 1;
    return selected;
}

Stream *stream_of(cudaStream_t handle) {
    static Stream *defaults = [] {
        auto streams = new Stream[MOST_GPUS];
        for (int device = 0; device < MOST_GPUS; device++) streams[device] = {.device = device, .is_default = true};
        return streams;
    }();
    return (uintptr_t)handle <= (uintptr_t)cudaStreamPerThread ? &defaults[selected] : handle;
}

void submit_now(Stream *stream, Work work) {
    Attempt attempt;
    if (work) attempt = [work = std::move(work)] { return work(), true; };
    Locked locked(streams_lock);
    stream->graph ? capture(stream, std::move(attempt)) : enqueue(stream, std::move(attempt));
}

static Locked after_held_work() {
    flush_held_work();
    return Locked(streams_lock);
}

static cudaError_t refuse_wait(Graph *graph, cudaError_t error) {
    return graph ? break_capture(graph, error) : refuse_unsafe_call();
}

cudaError_t wait_for(Stream *stream) {
    Locked locked = after_held_work();
    return refuse_wait(stream->graph, cudaErrorStreamCaptureUnsupported) ?: wait_until(end_of(stream), locked);
}

cudaError_t wait_for_device(int device) {
    Locked locked = after_held_work();
    if (cudaError_t error = refuse_if_captured(device)) return error;
    for (const Mark &end : ends_on(device))
        if (cudaError_t error = wait_until(end, locked)) return error;
    return cudaSuccess;
}

}  // namespace gpu

using namespace gpu;

cudaError_t cudaGetDevice(int *device) {
    *device = selected;
    return cudaSuccess;
}

// Since CUDA 12, selecting a device opens its context.
cudaError_t cudaSetDevice(int device) {
    selected = device;
    current_device();
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    null_stream_syncs++;
    return wait_for_device(selected);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    *stream = new Stream{.device = current_device()};
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    null_stream_syncs++;
    return wait_for(stream_of(stream));
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
    Locked locked = after_held_work();
    Stream *stream = stream_of(handle);
    return stream->graph ? break_capture(stream->graph, cudaErrorStreamCaptureUnsupported) : poll(end_of(stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
    Locked locked = after_held_work();
    Stream *stream = stream_of(handle);
    if (stream->graph || event->graph) return capture_wait(stream, event);
    if (event->mark.stream) enqueue(stream, nullptr, event->mark);
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    *event = new CUevent_st;
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
    Locked locked = after_held_work();
    Stream *stream = stream_of(handle);
    if (stream->graph) capture_event(event, stream);
    else *event = {end_of(stream)};
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    Locked locked(streams_lock);
    return refuse_wait(event->graph, cudaErrorCapturedEvent) ?: poll(event->mark);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    null_event_syncs++;
    Locked locked = after_held_work();
    return refuse_wait(event->graph, cudaErrorCapturedEvent) ?: wait_until(event->mark, locked);
}

// Nothing takes time here. Inductor's tuning only needs an answer.
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t, cudaEvent_t) {
    *milliseconds = 1;
    return cudaSuccess;
}
