// Streams and events, as the driver's own parts see them.
#pragma once
#include <deque>
#include <mutex>

#include "driver.h"

namespace gpu {

constexpr int MOST_GPUS = 8;

using Stream = CUstream_st;
using Graph = CUgraph_st;
// Work that may have to wait for another process. It returns whether it is done.
using Attempt = std::function<bool()>;
// By stream number, how much of each stream's work is sure to be done.
using Clock = std::vector<long>;

// A place in a stream.
struct Mark {
    Stream *stream = nullptr;
    long count = 0;
    Clock clock;
};

struct Item {
    Attempt attempt;
    Mark awaited;
    long count;  // What the stream has done once this is.
    Clock clock;
};

}  // namespace gpu

struct CUstream_st {
    int device = 0;
    bool is_default = false;
    int number = -1;  // Given on first use, since torch makes hundreds of streams.
    long issued = 0, done = 0, last_message = 0;
    std::deque<gpu::Item> queue;
    gpu::Clock clock;
    gpu::Graph *graph = nullptr;  // While it is captured.
};

struct CUevent_st {
    gpu::Mark mark;
    gpu::Graph *graph = nullptr;  // If it was recorded in a capture: where, and after which node.
    int node = -1;
};

extern "C" long null_has_context[gpu::MOST_GPUS];
extern "C" double setting(const char *variable, double fallback);

namespace gpu {

// torch calls the driver from its own destructors, so nothing here may ever be destroyed.
template <class T, class... Arguments>
T &immortal(Arguments... arguments) {
    return *new T(arguments...);
}

// It guards all streams, events and graphs, and is held while work runs.
extern std::mutex streams_lock;
using Locked = std::unique_lock<std::mutex>;

// ---- queues.cpp. The caller holds the lock.

Mark end_of(Stream *stream);
void enqueue(Stream *stream, Attempt attempt, const Mark &awaited = {});
void enqueue_message(Stream *stream, Attempt attempt);
cudaError_t wait_until(Mark goal, Locked &locked);
cudaError_t poll(const Mark &goal);
std::vector<Mark> ends_on(int device);
const char *last_fault();

// ---- streams.cpp

int current_device();
Stream *stream_of(cudaStream_t handle);
void submit_now(Stream *stream, Work work);
cudaError_t wait_for(Stream *stream);
cudaError_t wait_for_device(int device);

// ---- graphs.cpp. The caller holds the lock.

void capture(Stream *stream, Attempt attempt);
void capture_event(CUevent_st *event, Stream *stream);
cudaError_t capture_wait(Stream *stream, CUevent_st *event);
cudaError_t break_capture(Graph *graph, cudaError_t error);
// An error if some capture forbids this thread to wait or to allocate.
cudaError_t refuse_unsafe_call();
cudaError_t refuse_if_captured(int device);

// ---- races.cpp

void note_access(Span span, int stream, const Clock &clock);
void forget_accesses(const void *start, size_t size);

}  // namespace gpu
