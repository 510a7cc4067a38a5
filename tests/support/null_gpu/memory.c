// Allocations and copies. Device memory is address space with no access rights, so a host read of it faults.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver_types.h"
#include "null_gpu.h"

enum { PAGEABLE = -2, PINNED = -1 };
#define HOST_LINK 50e9
#define PEER_LINK 360e9
#define LARGEST_CLEARED (4 << 20)

typedef struct Region {
    char *start;
    size_t size;
    int place;  // A device, or PINNED.
    struct Region *next;
} Region;

long null_pinned_bytes, null_pageable_uploads;
static size_t used[MOST_GPUS];
static Region *regions;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void remember(void *start, size_t size, int place) {
    Region *region = malloc(sizeof(Region));
    pthread_mutex_lock(&lock);
    *region = (Region){start, size, place, regions};
    regions = region;
    if (place == PINNED) null_pinned_bytes += size;
    else used[place] += size;
    pthread_mutex_unlock(&lock);
}

// Returns the size that the region had.
static size_t forget(void *start) {
    size_t size = 0;
    pthread_mutex_lock(&lock);
    Region **link = &regions;
    while (*link && (*link)->start != start) link = &(*link)->next;
    if (*link) {
        Region *region = *link;
        size = region->size;
        if (region->place == PINNED) null_pinned_bytes -= size;
        else used[region->place] -= size;
        *link = region->next;
        free(region);
    }
    pthread_mutex_unlock(&lock);
    return size;
}

static int place_of(const void *address) {
    const char *byte = address;
    pthread_mutex_lock(&lock);
    Region *region = regions;
    while (region && !(region->start <= byte && byte < region->start + region->size)) region = region->next;
    int place = region ? region->place : PAGEABLE;
    pthread_mutex_unlock(&lock);
    return place;
}

static void *reserve(size_t size, int rights) {
    return mmap(NULL, size, rights, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

int cudaMemGetInfo(size_t *available, size_t *total) {
    *total = setting("NULL_GPU_GIB", 79) * (1L << 30);
    *available = *total - used[current_device()];
    return SUCCESS;
}

int cudaMalloc(void **address, size_t size) {
    size_t available, total;
    cudaMemGetInfo(&available, &total);
    if (size > available) return OUT_OF_MEMORY;
    remember(*address = reserve(size, PROT_NONE), size, current_device());
    return SUCCESS;
}

int cudaFree(void *address) {
    wait_for_device();
    munmap(address, forget(address));
    return SUCCESS;
}

int cudaHostRegister(void *address, size_t size) {
    current_device();
    remember(address, size, PINNED);
    return SUCCESS;
}

int cudaHostUnregister(void *address) {
    forget(address);
    return SUCCESS;
}

int cudaHostAlloc(void **address, size_t size) {
    return cudaHostRegister(*address = reserve(size, PROT_READ | PROT_WRITE), size);
}

int cudaFreeHost(void *address) { return cudaFree(address); }

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
    int place = place_of(address);
    *attributes = (struct cudaPointerAttributes){
        .type = place >= 0 ? cudaMemoryTypeDevice : place == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered,
        .device = place >= 0 ? place : 0,
    };
    return SUCCESS;
}

int cudaMemcpyAsync(void *target, const void *source, size_t size, int direction, void *stream) {
    int from = place_of(source), to = place_of(target);
    enqueue(stream, size / (from >= 0 && to >= 0 ? PEER_LINK : HOST_LINK));
    if (from == PAGEABLE) null_pageable_uploads += size;
    // The host reads zeros, which are valid as indices and flags. Large targets stay untouched, and so take no memory.
    if (to < 0 && size <= LARGEST_CLEARED) memset(target, 0, size);
    if (to == PAGEABLE) wait_until(timeline_of(stream)->done_at);
    return SUCCESS;
}

int cudaMemcpyPeerAsync(void *target, int to, const void *source, int from, size_t size, void *stream) {
    return cudaMemcpyAsync(target, source, size, cudaMemcpyDeviceToDevice, stream);
}
