// The driver's calls for kernels that are compiled at run time, by Triton and by NVRTC.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdlib.h>

int launch(void *stream);

// A module, or its one kernel. It belongs to the GPU on which it was loaded.
struct CUmod_st {
    int device;
};

CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return (CUresult)cudaGetDevice(device); }
CUresult cuDriverGetVersion(int *version) { return (CUresult)cudaDriverGetVersion(version); }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = cudaGetErrorString(error), CUDA_SUCCESS; }

// The two APIs number their attributes alike.
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    return (CUresult)cudaDeviceGetAttribute(value, (enum cudaDeviceAttr)attribute, device);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = malloc(sizeof **module);
    return cuCtxGetDevice(&(*module)->device);
}

CUresult cuModuleLoad(CUmodule *module, const char *path) { return cuModuleLoadData(module, path); }

CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) {
    return *kernel = (CUfunction)module, CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction kernel) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
             : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                  : 0;
    return CUDA_SUCCESS;
}

// Triton asks only for the device's pointer, and so rejects a tensor on the host.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    struct cudaPointerAttributes found;
    cudaPointerGetAttributes(&found, (void *)address);
    *(CUdeviceptr *)value = address;
    return address && found.type == cudaMemoryTypeUnregistered ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments,
                        void **extra) {
    int device;
    cudaGetDevice(&device);
    return ((CUmodule)kernel)->device == device ? launch(stream) : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *how, CUfunction kernel, void **arguments, void **extra) {
    return cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, how->hStream, arguments, extra);
}
