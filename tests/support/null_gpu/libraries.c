// cuBLAS and cuDNN. A matmul takes as long as on an H100, and every workspace is empty.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#include "null_gpu.h"

enum { FLOAT32 = 0, MATH_WITHOUT_TF32 = 3 };

typedef struct {
    int algorithm, status;
    float milliseconds;
    size_t workspace_bytes;
    int is_deterministic, math, reserved[3];
} Algorithm;

typedef struct {
    void *stream;
} Handle;

typedef struct {
    double elements;
    int dtype;
} Matrix;

static int matmul(void *stream, double multiplications, int dtype) {
    return launch(stream, 2 * multiplications / (dtype == FLOAT32 ? 44e12 : 640e12));
}

int cublasCreate_v2(Handle **handle) {
    *handle = calloc(1, sizeof(Handle));
    return SUCCESS;
}

int cublasSetStream_v2(Handle *handle, void *stream) {
    handle->stream = stream;
    return SUCCESS;
}

int cublasSgemm_v2(Handle *handle, int left_transposed, int right_transposed, int rows, int columns, int depth) {
    return matmul(handle->stream, (double)rows * columns * depth, FLOAT32);
}

int cublasGemmEx(Handle *handle, int left_transposed, int right_transposed, int rows, int columns, int depth,
                 void *alpha, void *left, int dtype) {
    return matmul(handle->stream, (double)rows * columns * depth, dtype);
}

int cublasLtMatrixLayoutCreate(Matrix **matrix, int dtype, uint64_t rows, uint64_t columns) {
    *matrix = malloc(sizeof(Matrix));
    **matrix = (Matrix){(double)rows * columns, dtype};
    return SUCCESS;
}

int cublasLtMatrixLayoutDestroy(Matrix *matrix) {
    free(matrix);
    return SUCCESS;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, Matrix *left, Matrix *right, Matrix *added,
                                   Matrix *result, void *preference, int wanted, void *algorithms, int *found) {
    *found = 1;
    return SUCCESS;
}

int cublasLtMatmul(void *handle, void *operation, void *alpha, void *left_data, Matrix *left, void *right_data,
                   Matrix *right, void *beta, void *added_data, Matrix *added, void *result_data, Matrix *result,
                   void *algorithm, void *workspace, size_t workspace_bytes, void *stream) {
    // Each of the three sizes occurs in two of the matrices.
    return matmul(stream, sqrt(left->elements * right->elements * result->elements), left->dtype);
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

#define NEEDS_NO_BYTES(function, ...)                                          \
    int function(void *handle, int mode, int fusion, __VA_ARGS__, size_t *bytes) { \
        *bytes = 0;                                                            \
        return SUCCESS;                                                        \
    }

NEEDS_NO_BYTES(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, void *activation, void *x)
NEEDS_NO_BYTES(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, void *x, void *z, void *y, void *scale,
               void *activation)
NEEDS_NO_BYTES(cudnnGetBatchNormalizationBackwardExWorkspaceSize, void *x, void *y, void *dy, void *dz, void *dx,
               void *scale, void *activation)
