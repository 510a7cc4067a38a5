// What the driver offers to its own parts, and to the kernels above it. See ../__init__.py for the whole.
#pragma once
#include <cuda_runtime_api.h>

#include <functional>
#include <string>
#include <vector>

// Tests read and set these by name, through ctypes.
extern "C" {
extern long null_computes, null_slowdown, null_launches, null_stream_syncs, null_event_syncs, null_races;
}

namespace gpu {

// What a stream does. Empty where no values are computed.
using Work = std::function<void()>;

// Bytes that some work reads or writes.
struct Span {
    const void *start;
    size_t size;
    bool is_written;
};

// One ATen op, while its real CUDA kernel runs on the host. The work of the ops that it calls is held back: if the op
// launches a kernel of its own, a CPU kernel will do the whole of it instead.
struct Op {
    Op();
    ~Op();
    // Hands the held work to the op that called this one, or else to its streams.
    void pass_on();

    Op *caller;
    bool has_launched = false;
    bool needs_host = false;  // Its host code has asked for something that the driver cannot give.
    Work kernel;              // If set, what its launches do.
    std::vector<std::pair<cudaStream_t, Work>> held;
};

void submit(cudaStream_t stream, Work work);
// Whether an op under way has launched a kernel, whose results nobody will compute.
bool is_blind();
// Makes the op under way fail, so that it is run again on the host.
cudaError_t decline();
// Events and waits must come after the work that ops hold.
void flush_held_work();

// Where the host finds the bytes at a device's address, or a pinned one. Throws if they have been freed.
char *bytes_at(const void *address);
// The same, for work that is running. Counts a race if other work on these bytes is not ordered with it.
char *touch(Span span);

}  // namespace gpu
