// One op's call as it looks when its turn comes: CPU tensors over the device's bytes.
#pragma once
#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

// The state of a CUDA generator, from which a CPU one is seeded.
struct Philox {
    int64_t seed = 0, offset = 0;

    at::Generator generator() const;
};

struct Call {
    c10::OperatorHandle op;
    torch::jit::Stack arguments;
    std::vector<at::Tensor> results;  // As the real kernel allocated them. Undefined where there is nothing to fill.
    Philox philox;                    // From before the op.

    const c10::IValue *find(const char *name) const;
    // Undefined if the op has no such argument, or was given None.
    at::Tensor operator[](const char *name) const;
    void put(size_t position, const at::Tensor &value);
    void put(std::initializer_list<at::Tensor> values);
};

using Reference = void (*)(Call &);

// By op name: for the ops that have no CPU kernel, or whose CPU kernel saves something else for backward.
extern const std::map<std::string, Reference> REFERENCES;
