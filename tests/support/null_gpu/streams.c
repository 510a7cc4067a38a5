// Devices, streams, events and kernel launches.
#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "null_gpu.h"

#define SECONDS_A_KERNEL 2e-6

long null_launches, null_stream_syncs, null_event_syncs, null_is_aborted, null_has_context[MOST_GPUS];
long null_slowdown = 1;  // Multiplies the time of all work, so that the host runs far ahead.

static __thread int selected;
static Timeline default_streams[MOST_GPUS], *side_streams;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

double setting(const char *variable, double fallback) {
    const char *text = getenv(variable);
    return text ? atof(text) : fallback;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

// A receive from a frozen rank is due at infinity, and only NCCL's abort ends it.
static int has_passed(double time) { return isinf(time) ? null_is_aborted : time <= now(); }

void wait_until(double time) {
    while (!has_passed(time)) usleep(50);
}

int current_device(void) {
    null_has_context[selected] = 1;
    return selected;
}

// The handles 0, 1 and 2 are the names of the default stream.
Timeline *timeline_of(void *stream) { return (uintptr_t)stream <= 2 ? &default_streams[selected] : stream; }

static void postpone(void *stream, double not_before, double seconds) {
    Timeline *timeline = timeline_of(stream);
    pthread_mutex_lock(&lock);
    timeline->done_at = fmax(timeline->done_at, not_before) + seconds;
    pthread_mutex_unlock(&lock);
}

void enqueue(void *stream, double seconds) { postpone(stream, now(), seconds * null_slowdown); }

int launch(void *stream, double seconds) {
    __atomic_add_fetch(&null_launches, 1, __ATOMIC_RELAXED);
    enqueue(stream, SECONDS_A_KERNEL + seconds);
    return SUCCESS;
}

void wait_for_device(void) {
    wait_until(default_streams[selected].done_at);
    for (Timeline *stream = side_streams; stream; stream = stream->next)
        if (stream->device == selected) wait_until(stream->done_at);
}

int cudaGetDevice(int *device) {
    *device = selected;
    return SUCCESS;
}

// Since CUDA 12, selecting a device opens its context.
int cudaSetDevice(int device) {
    selected = device;
    current_device();
    return SUCCESS;
}

int cudaDeviceSynchronize(void) {
    null_stream_syncs++;
    wait_for_device();
    return SUCCESS;
}

int cudaStreamCreateWithPriority(Timeline **stream) {
    *stream = calloc(1, sizeof(Timeline));
    (*stream)->device = current_device();
    pthread_mutex_lock(&lock);
    (*stream)->next = side_streams;
    side_streams = *stream;
    pthread_mutex_unlock(&lock);
    return SUCCESS;
}

int cudaStreamSynchronize(void *stream) {
    null_stream_syncs++;
    wait_until(timeline_of(stream)->done_at);
    return SUCCESS;
}

int cudaStreamQuery(void *stream) { return has_passed(timeline_of(stream)->done_at) ? SUCCESS : NOT_READY; }

int cudaStreamWaitEvent(void *stream, Timeline *event) {
    postpone(stream, event->done_at, 0);
    return SUCCESS;
}

int cudaStreamIsCapturing(void *stream, int *status) {
    *status = 0;
    return SUCCESS;
}

int cudaStreamGetCaptureInfo(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }

int cudaEventCreateWithFlags(Timeline **event) {
    *event = calloc(1, sizeof(Timeline));
    return SUCCESS;
}

int cudaEventDestroy(Timeline *event) {
    free(event);
    return SUCCESS;
}

int cudaEventRecord(Timeline *event, void *stream) {
    event->done_at = timeline_of(stream)->done_at;
    return SUCCESS;
}

int cudaEventRecordWithFlags(Timeline *event, void *stream) { return cudaEventRecord(event, stream); }

int cudaEventQuery(Timeline *event) { return has_passed(event->done_at) ? SUCCESS : NOT_READY; }

int cudaEventSynchronize(Timeline *event) {
    null_event_syncs++;
    wait_until(event->done_at);
    return SUCCESS;
}

// `kernel<<<grid, block, shared, stream>>>` pushes its configuration, pops it again, and launches.
typedef struct {
    unsigned x, y, z;
} Extent;
static __thread void *configured_stream;

unsigned __cudaPushCallConfiguration(Extent grid, Extent block, size_t shared, void *stream) {
    configured_stream = stream;
    return SUCCESS;
}

int __cudaPopCallConfiguration(Extent *grid, Extent *block, size_t *shared, void **stream) {
    *stream = configured_stream;
    return SUCCESS;
}

int cudaLaunchKernel(void *kernel, Extent grid, Extent block, void **arguments, size_t shared, void *stream) {
    return launch(stream, 0);
}

int __cudaLaunchKernel(void *kernel, Extent grid, Extent block, void **arguments, size_t shared, void *stream) {
    return launch(stream, 0);
}
