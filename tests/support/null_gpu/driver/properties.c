// What torch asks about the hardware and the driver. The answers are those of an H100.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <limits.h>
#include <stdlib.h>

enum { SUCCESS = 0 };
extern long null_has_context[];

#define ANSWER(function, value, ...)        \
    int function(int *out, ##__VA_ARGS__) { \
        *out = value;                       \
        return SUCCESS;                     \
    }

double setting(const char *variable, double fallback) {
    const char *text = getenv(variable);
    return text ? atof(text) : fallback;
}

ANSWER(cudaGetDeviceCount, 4)
ANSWER(cudaDriverGetVersion, 13000)
ANSWER(cudaRuntimeGetVersion, 13000)
ANSWER(cudaDeviceCanAccessPeer, 1)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessor, 2)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "Null GPU",
        .uuid = {{device + 1}},
        .major = setting("NULL_GPU_GENERATION", 9),
        .totalGlobalMem = setting("NULL_GPU_GIB", 79) * (1L << 30),
        .l2CacheSize = 50 << 20,
        .multiProcessorCount = 132,
        .warpSize = 32,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT_MAX, 65535, 65535},
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .regsPerBlock = 1 << 16,
        .regsPerMultiprocessor = 1 << 16,
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = 227 << 10,
        .sharedMemPerMultiprocessor = 228 << 10,
    };
    return SUCCESS;
}

int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    struct cudaDeviceProp known;
    cudaGetDeviceProperties(&known, device);
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: *value = known.major; break;
        case cudaDevAttrComputeCapabilityMinor: *value = known.minor; break;
        case cudaDevAttrMultiProcessorCount: *value = known.multiProcessorCount; break;
        case cudaDevAttrWarpSize: *value = known.warpSize; break;
        case cudaDevAttrMaxGridDimX: *value = known.maxGridSize[0]; break;
        case cudaDevAttrMaxSharedMemoryPerBlock: *value = known.sharedMemPerBlock; break;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = known.sharedMemPerBlockOptin; break;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = known.sharedMemPerMultiprocessor; break;
        case cudaDevAttrMaxRegistersPerBlock: *value = known.regsPerBlock; break;
        case cudaDevAttrMaxThreadsPerBlock: *value = known.maxThreadsPerBlock; break;
        case cudaDevAttrMaxThreadsPerMultiProcessor: *value = known.maxThreadsPerMultiProcessor; break;
        case cudaDevAttrMaxBlockDimX: *value = known.maxThreadsDim[0]; break;
        case cudaDevAttrClockRate: *value = 1980000; break;
        case cudaDevAttrMemoryClockRate: *value = 2619000; break;
        case cudaDevAttrGlobalMemoryBusWidth: *value = 5120; break;
        default: *value = 0;
    }
    return SUCCESS;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90};
    return SUCCESS;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = null_has_context[device];
    return SUCCESS;
}

static void *any_handle;

int cuCtxGetCurrent(void **context) {
    *context = &any_handle;
    return SUCCESS;
}

void **__cudaRegisterFatBinary(void *binary) { return &any_handle; }

int decline_a_call(void);

int cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags, int *status) {
    void *own = dlsym(RTLD_DEFAULT, name);
    *function = own ? own : (void *)decline_a_call;
    if (status) *status = cudaDriverEntryPointSuccess;
    return SUCCESS;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                     int *status) {
    return cudaGetDriverEntryPoint(name, function, flags, status);
}
