// What torch asks of cuBLAS and cuDNN, apart from their kernels. Every workspace is empty.
#include <stdlib.h>

enum { SUCCESS = 0, MATH_WITHOUT_TF32 = 3 };

typedef struct {
    int algorithm, status;
    float milliseconds;
    size_t workspace_bytes;
    int is_deterministic, math, reserved[3];
} Algorithm;

// torch keeps a workspace for each handle, so they must differ.
int cublasCreate_v2(void **handle) {
    *handle = malloc(1);
    return SUCCESS;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *left, void *right, void *added, void *result,
                                   void *preference, int wanted, void *algorithms, int *found) {
    *found = 1;
    return SUCCESS;
}

size_t cudnnGetVersion(void) { return 92400; }
size_t cudnnGetCudartVersion(void) { return 13000; }

int cudnnGetProperty(int part, int *value) {
    *value = (int[]){9, 24, 0}[part];
    return SUCCESS;
}

// More than any buffer holds, so torch never asks where in it each weight lies.
int cudnnGetRNNWeightSpaceSize(void *handle, void *rnn, size_t *bytes) {
    *bytes = 1L << 32;
    return SUCCESS;
}

#define OFFERS_ONE_ALGORITHM(function)                                                                         \
    int function(void *handle, void *a, void *b, void *c, void *d, int wanted, int *found, Algorithm *offer) { \
        *offer = (Algorithm){.is_deterministic = 1, .math = MATH_WITHOUT_TF32};                                \
        *found = 1;                                                                                            \
        return SUCCESS;                                                                                        \
    }

OFFERS_ONE_ALGORITHM(cudnnGetConvolutionForwardAlgorithm_v7)
OFFERS_ONE_ALGORITHM(cudnnGetConvolutionBackwardDataAlgorithm_v7)
OFFERS_ONE_ALGORITHM(cudnnGetConvolutionBackwardFilterAlgorithm_v7)

#define NEEDS_NO_BYTES(function, ...)                                              \
    int function(void *handle, int mode, int fusion, __VA_ARGS__, size_t *bytes) { \
        *bytes = 0;                                                                \
        return SUCCESS;                                                            \
    }

NEEDS_NO_BYTES(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, void *activation, void *x)
NEEDS_NO_BYTES(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, void *x, void *z, void *y, void *scale,
               void *activation)
NEEDS_NO_BYTES(cudnnGetBatchNormalizationBackwardExWorkspaceSize, void *x, void *y, void *dy, void *dz, void *dx,
               void *scale, void *activation)
