// Kernel launches, which compute nothing. Each only tells the op under way that a CPU kernel must stand in for it.
#include <utility>

#include "streams.h"

long null_launches;

namespace gpu {

static thread_local Op *innermost;
static thread_local cudaError_t last_error;
static thread_local cudaStream_t configured_stream, library_stream;

Op::Op() : caller(std::exchange(innermost, this)) {}
Op::~Op() { innermost = caller; }

void Op::pass_on() {
    for (auto &[stream, work] : std::exchange(held, {}))
        caller ? (void)caller->held.emplace_back(stream, std::move(work)) : submit_now(stream, std::move(work));
}

void submit(cudaStream_t handle, Work work) {
    Stream *stream = stream_of(handle);
    innermost ? (void)innermost->held.emplace_back(stream, std::move(work)) : submit_now(stream, std::move(work));
}

static Op *outermost_to_have_launched() {
    Op *found = nullptr;
    for (Op *op = innermost; op; op = op->caller) found = op->has_launched ? op : found;
    return found;
}

bool is_blind() { return outermost_to_have_launched(); }

cudaError_t decline() {
    if (Op *op = outermost_to_have_launched() ?: innermost) op->needs_host = true;
    return cudaErrorNotSupported;
}

void flush_held_work() {
    for (Op *op = is_blind() ? nullptr : innermost; op; op = op->caller) op->pass_on();
}

extern "C" cudaError_t launch(cudaStream_t stream) {
    __atomic_add_fetch(&null_launches, 1, __ATOMIC_RELAXED);
    if (!null_computes) submit(stream, nullptr);
    else if (!innermost) return last_error = cudaErrorNoKernelImageForDevice;
    else if (innermost->kernel) submit(stream, innermost->kernel);
    else innermost->has_launched = true;
    return cudaSuccess;
}

}  // namespace gpu

using namespace gpu;

extern "C" {

// What the generated stubs call. torch gives a library its stream just before each use.
int launch_for_a_library() { return launch(library_stream); }
int decline_a_call() { return decline(); }
int cublasSetStream_v2(void *, cudaStream_t stream) { return library_stream = stream, 0; }
int cudnnSetStream(void *, cudaStream_t stream) { return library_stream = stream, 0; }

// `kernel<<<grid, block, shared, stream>>>` pushes its configuration, pops it again, and launches.
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) { return configured_stream = stream, 0; }
int __cudaPopCallConfiguration(dim3 *, dim3 *, size_t *, cudaStream_t *stream) {
    return *stream = configured_stream, 0;
}
cudaError_t __cudaLaunchKernel(void *, dim3, dim3, void **, size_t, cudaStream_t stream) { return launch(stream); }
}

cudaError_t cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t stream) { return launch(stream); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *how, const void *, void **) { return launch(how->stream); }

cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
        case cudaErrorLaunchFailure: return last_fault();
        case cudaErrorMemoryAllocation: return "out of memory";
        case cudaErrorNotSupported: return "the null GPU does not imitate this call";
        case cudaErrorNoKernelImageForDevice: return "the null GPU cannot compute a kernel launched outside its ops";
        case cudaErrorHostMemoryAlreadyRegistered: return "part of this memory is pinned already";
        case cudaErrorStreamCaptureUnsupported: return "this call is not allowed during a capture";
        case cudaErrorStreamCaptureInvalidated: return "an earlier error has broken the capture";
        case cudaErrorStreamCaptureMerge: return "this wait would merge two captures";
        case cudaErrorStreamCaptureUnjoined: return "a captured stream was never joined";
        case cudaErrorStreamCaptureIsolation: return "a captured stream waits for work outside its capture";
        case cudaErrorStreamCaptureImplicit: return "the default stream cannot join a capture";
        case cudaErrorCapturedEvent: return "this event was recorded in a capture";
        default: return "an error of the null GPU";
    }
}
