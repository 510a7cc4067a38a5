// Allocations and copies. The host faults on a device's address: the bytes lie in a second mapping, just after it.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <stdexcept>

#include "streams.h"

extern "C" {
long null_pinned_bytes, null_pageable_uploads;
}

using namespace gpu;

namespace {

enum { PAGEABLE = -2, PINNED = -1 };
constexpr size_t PAGE = 4096;
// Larger blocks are left untouched, and so take no memory until they are used.
constexpr size_t LARGEST_POISONED = 32 << 20, LARGEST_CLEARED = 4 << 20;

struct Region {
    int place = PAGEABLE;  // A device, or one of the above.
    size_t size = 0, offset_of_bytes = 0;
};

auto &regions = immortal<std::map<const char *, Region, std::greater<>>>();
std::mutex regions_lock;
long allocated[MOST_GPUS];

long &bytes_in(int place) { return place == PINNED ? null_pinned_bytes : allocated[place]; }

Region region_of(const void *address) {
    std::lock_guard locked(regions_lock);
    auto found = regions.lower_bound((const char *)address);
    return found != regions.end() && address < found->first + found->second.size ? found->second : Region{};
}

cudaError_t remember(const void *start, Region region) {
    std::lock_guard locked(regions_lock);
    regions[(const char *)start] = region;
    bytes_in(region.place) += region.size;
    return cudaSuccess;
}

Region forget(const void *start) {
    std::scoped_lock locked(streams_lock, regions_lock);
    auto entry = regions.extract((const char *)start);
    if (!entry) return {};
    bytes_in(entry.mapped().place) -= entry.mapped().size;
    forget_accesses(start, entry.mapped().size);
    return entry.mapped();
}

cudaError_t refuse_during_capture() {
    Locked locked(streams_lock);
    return refuse_unsafe_call();
}

// Fresh memory reads as NaN, or as -1. Pinned memory is shared with forks, as CUDA's is.
cudaError_t allocate(void **address, Region region) {
    if (cudaError_t error = refuse_during_capture()) return error;
    int flags = (region.place == PINNED ? MAP_SHARED : MAP_PRIVATE) | MAP_ANONYMOUS | MAP_NORESERVE;
    *address = mmap(nullptr, region.offset_of_bytes + region.size, PROT_NONE, flags, -1, 0);
    if (*address == MAP_FAILED) return cudaErrorMemoryAllocation;
    char *bytes = (char *)*address + region.offset_of_bytes;
    mprotect(bytes, region.size, PROT_READ | PROT_WRITE);
    if (null_computes && region.size <= LARGEST_POISONED) memset(bytes, 0xff, region.size);
    return remember(*address, region);
}

Work copying(void *target, const void *source, size_t size, int from, int to) {
    if (from == PAGEABLE) {  // The driver has staged it by the time it returns.
        std::string staged((const char *)source, size);
        return [=, staged = std::move(staged)] { staged.copy(touch({target, size, true}), size); };
    }
    return [=] { memmove(to == PAGEABLE ? target : touch({target, size, true}), touch({source, size, false}), size); };
}

}  // namespace

char *gpu::bytes_at(const void *address) {
    Region region = region_of(address);
    if (region.place == PAGEABLE) throw std::runtime_error("an illegal address: queued work uses memory that is freed");
    return (char *)address + region.offset_of_bytes;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    *total = setting("NULL_GPU_GIB", 79) * (1L << 30);
    *available = *total - std::min<size_t>(*total, allocated[current_device()]);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t size) {
    size_t available, total;
    cudaMemGetInfo(&available, &total);
    if (size > available) return cudaErrorMemoryAllocation;
    return allocate(address, {current_device(), size, (size + PAGE - 1) / PAGE * PAGE});
}

// A device's address is never given out again, so a stale pointer is always caught.
cudaError_t cudaFree(void *address) {
    int place = region_of(address).place;
    if (cudaError_t error = refuse_during_capture() ?: wait_for_device(place < 0 ? current_device() : place))
        return error;
    if (Region region = forget(address); region.size) munmap((char *)address + region.offset_of_bytes, region.size);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned) {
    current_device();
    return allocate(address, {PINNED, size});
}

cudaError_t cudaFreeHost(void *address) { return cudaFree(address); }

cudaError_t cudaHostRegister(void *address, size_t size, unsigned) {
    current_device();
    if (region_of(address).place != PAGEABLE) return cudaErrorHostMemoryAlreadyRegistered;
    return remember(address, {PINNED, size});
}

cudaError_t cudaHostUnregister(void *address) {
    forget(address);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *address) {
    int place = region_of(address).place;
    auto type = place >= 0 ? cudaMemoryTypeDevice : place == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
    *attributes = {.type = type, .device = std::max(place, 0)};
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *target, int byte, size_t size, cudaStream_t stream) {
    if (size && null_computes) submit(stream, [=] { memset(touch({target, size, true}), byte, size); });
    return cudaSuccess;
}

cudaError_t cudaMemset(void *target, int byte, size_t size) { return cudaMemsetAsync(target, byte, size); }

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, cudaMemcpyKind, cudaStream_t handle) {
    if (size == 0) return cudaSuccess;
    Stream *stream = stream_of(handle);
    int from = region_of(source).place, to = region_of(target).place;
    if (stream->graph && (from == PAGEABLE || to == PAGEABLE))
        return break_capture(stream->graph, cudaErrorStreamCaptureUnsupported);
    if (to < 0 && is_blind()) return decline();
    if (from == PAGEABLE) null_pageable_uploads += size;
    // With no values the host reads zeros, which are valid as indices and flags.
    if (!null_computes && to < 0 && size <= LARGEST_CLEARED) memset(target, 0, size);
    submit(stream, null_computes ? copying(target, source, size, from, to) : nullptr);
    return to == PAGEABLE ? wait_for(stream) : cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void *target, int, const void *source, int, size_t size, cudaStream_t stream) {
    return cudaMemcpyAsync(target, source, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, cudaMemcpyKind kind) {
    return cudaMemcpyAsync(target, source, size, kind) ?: wait_for(stream_of(nullptr));
}
