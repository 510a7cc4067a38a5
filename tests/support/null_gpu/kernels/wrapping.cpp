// Wraps each CUDA kernel of ATen. The real one runs first, for its checks, allocations, strides and use of the
// generator. If it launched anything, the op's CPU kernel is then queued on the stream, over raw addresses.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "../driver/driver.h"
#include "call.h"

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using torch::jit::Stack;

namespace {

// They launch kernels, although they are registered for every device at once.
const std::set<std::string> LAUNCHING_COMPOSITES = {"aten::copy_", "aten::_convolution", "aten::convolution_backward",
                                                    "aten::ldexp", "aten::ldexp_"};
// What they mean depends on the dtype, so they cannot be computed in a wider one.
const std::set<std::string> NEVER_WIDENED = {"aten::nan_to_num", "aten::nextafter", "aten::nextafter_", "aten::random_",
                                             "aten::uniform_"};

// Queued work runs on whichever thread forces it, even under the allocator's lock. It must never need the GIL.
struct PlainDispatch {
    c10::impl::ForceDispatchKeyGuard keys{
        c10::DispatchKeySet(DispatchKey::BackendSelect),
        c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
    at::NoGradGuard no_grad;
    at::DisableRecordFunctionGuard no_profiler;
};

bool is_list(const IValue &value) { return value.isTensorList() || value.isOptionalTensorList(); }
bool is_half(at::ScalarType type) { return type == at::kHalf || type == at::kBFloat16; }
bool is_written(const c10::Argument &argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

IValue map_tensors(const IValue &value, const std::function<Tensor(const Tensor &)> &change) {
    if (!is_list(value)) return value.isTensor() && value.toTensor().defined() ? change(value.toTensor()) : value;
    auto list = value.toList().copy();
    for (size_t index = 0; index < list.size(); index++) list.set(index, map_tensors(list.get(index), change));
    return list;
}

// Each value that is no tensor keeps its place, as an undefined one.
std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
    std::vector<Tensor> found;
    for (const IValue &value : values)
        for (const IValue &each : is_list(value) ? value.toListRef() : c10::ArrayRef(value))
            found.push_back(each.isTensor() ? each.toTensor() : Tensor());
    return found;
}

c10::DeviceIndex device_of(c10::ArrayRef<IValue> values) {
    for (const Tensor &tensor : tensors_in(values))
        if (tensor.defined() && tensor.is_cuda()) return tensor.device().index();
    return c10::cuda::current_device();
}

// BatchNorm writes its statistics in training and only then, whatever its schema says.
bool writes(const c10::FunctionSchema &schema, const Stack &arguments, size_t position) {
    const c10::Argument &declared = schema.arguments()[position];
    auto training = declared.name().starts_with("running_") ? schema.argumentIndexWithName("training") : std::nullopt;
    return training ? arguments[*training].toBool() : is_written(declared);
}

// What a launch takes: the value of each host tensor, and the address of each device tensor, which keeps nothing alive.
struct Launch {
    std::vector<gpu::Span> spans;

    Tensor take(const Tensor &tensor, bool is_written) {
        if (!tensor.is_cuda()) {
            Tensor copy = tensor.clone();
            if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
            return copy;
        }
        TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == at::kStrided, "the null GPU computes only dense tensors");
        if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.scalar_type());
        const void *address = tensor.const_data_ptr();
        Tensor alias = at::from_blob(gpu::bytes_at(address), tensor.sizes(), tensor.strides(), tensor.scalar_type());
        alias._set_conj(tensor.is_conj());
        alias._set_neg(tensor.is_neg());
        spans.push_back({address, alias.storage().nbytes(), is_written});
        return alias;
    }

    gpu::Work queued(std::string name, std::function<void()> compute) {
        return [spans = spans, name, compute] {
            PlainDispatch plain;
            for (gpu::Span span : spans) gpu::touch(span);
            try {
                compute();
            } catch (const c10::Error &error) {
                throw std::runtime_error("device-side assert in " + name + ": " + error.what_without_backtrace());
            }
        };
    }
};

void aim_at_the_host(Call &call) {
    for (size_t position = 0; IValue &value : call.arguments) {
        if (call.op.schema().arguments()[position++].name() == "generator") value = call.philox.generator();
        if (value.isDevice()) value = at::Device(at::kCPU);
    }
}

void run_cpu_kernel(Call &call) {
    Stack stack = call.arguments;
    call.op.callBoxed(stack);
    for (size_t position = 0; const Tensor &value : tensors_in(stack)) call.put(position++, value);
}

// CUDA's kernels compute half precision in float and round once. The CPU's lack some, and mix dtypes in other ways.
void compute_in_float(Call &call, Reference kernel) {
    const c10::FunctionSchema &schema = call.op.schema();
    std::vector<std::pair<Tensor, Tensor>> written;
    for (size_t position = 0; position < call.arguments.size(); position++) {
        IValue &value = call.arguments[position];
        value = map_tensors(value, [&](const Tensor &tensor) {
            if (!is_half(tensor.scalar_type())) return tensor;
            Tensor wide = tensor.to(at::kFloat);
            if (writes(schema, call.arguments, position)) written.emplace_back(tensor, wide);
            return wide;
        });
        const std::string &name = schema.arguments()[position].name();
        if (name == "half_to_float") value = false;
        if (name.ends_with("dtype") && value.isInt() && is_half(value.toScalarType())) value = at::kFloat;
    }
    kernel(call);
    for (auto &[narrow, wide] : written) narrow.copy_(wide);
}

class Wrapper : public c10::OperatorKernel {
  public:
    explicit Wrapper(const c10::OperatorHandle &op)
        : op(op), real(op.getComputedKernelForDispatchKey(DispatchKey::CUDA)) {
        auto found = REFERENCES.find(toString(op.operator_name()));
        reference = found == REFERENCES.end() ? nullptr : found->second;
        is_random = op.schema().argumentIndexWithName("generator") || op.hasTag(at::Tag::nondeterministic_seeded);
    }

    void operator()(const c10::OperatorHandle &, c10::DispatchKeySet keys, Stack *stack) {
        if (!null_computes) return real.callBoxed(op, keys, stack);
        size_t start = stack->size() - op.schema().arguments().size();
        Stack arguments(stack->begin() + start, stack->end());
        auto philox = is_random ? generator_state(arguments) : at::PhiloxCudaState();
        if (!issue(keys, stack, arguments, philox)) {
            stack->resize(start);
            for (IValue &result : run_on_the_host(arguments, philox)) stack->push_back(std::move(result));
        }
    }

  private:
    c10::OperatorHandle op;
    c10::SafeKernelFunction real;
    Reference reference;
    bool is_random;

    // False if the real kernel has read what it launched itself, as `nonzero` does, or has called cuSOLVER or cuFFT.
    bool issue(c10::DispatchKeySet keys, Stack *stack, const Stack &arguments, at::PhiloxCudaState philox) {
        gpu::Op own;
        if (op.schema().name() == "aten::copy_") own.kernel = copying(arguments[1].toTensor(), arguments[0].toTensor());
        try {
            real.callBoxed(op, keys, stack);
        } catch (const std::exception &) {
            if (!own.needs_host) throw;
        }
        bool has_cpu_kernel = op.hasComputedKernelForDispatchKey(DispatchKey::CPU);
        if (own.needs_host) {
            TORCH_CHECK_NOT_IMPLEMENTED(has_cpu_kernel, "the null GPU cannot compute ", op.schema());
            return false;
        }
        if (own.has_launched || reference) {
            own.held.clear();
            if (reference || has_cpu_kernel)
                submit(arguments, torch::jit::last(*stack, op.schema().returns().size()), philox);
            else if (own.caller) own.caller->has_launched = true;  // That may have a CPU kernel.
            else TORCH_CHECK_NOT_IMPLEMENTED(false, "the null GPU cannot compute ", op.schema());
        }
        own.pass_on();
        return true;
    }

    void submit(const Stack &arguments, c10::ArrayRef<IValue> results, at::PhiloxCudaState philox) {
        PlainDispatch plain;
        const c10::FunctionSchema &schema = op.schema();
        Launch launch;
        Call call{op};
        for (size_t position = 0; position < arguments.size(); position++) {
            auto take = [&](const Tensor &tensor) { return launch.take(tensor, writes(schema, arguments, position)); };
            call.arguments.push_back(arguments[position].isGenerator() ? IValue()
                                                                       : map_tensors(arguments[position], take));
        }
        bool returns_arguments = !schema.returns().empty() && is_written(schema.returns()[0]);
        for (const Tensor &result : tensors_in(results)) {
            bool is_new = !returns_arguments && result.defined() && result.is_cuda();
            call.results.push_back(is_new ? launch.take(result, true) : Tensor());
        }
        Reference kernel = reference ?: run_cpu_kernel;
        bool is_widened = !NEVER_WIDENED.contains(schema.name());
        Stack all(results.begin(), results.end());
        all.insert(all.end(), arguments.begin(), arguments.end());
        c10::cuda::CUDAGuard selected(device_of(all));
        gpu::submit(c10::cuda::getCurrentCUDAStream(), launch.queued(schema.name(), [=] {
            Call own = call;  // A graph runs it again.
            own.philox = read(philox);
            aim_at_the_host(own);
            is_widened ? compute_in_float(own, kernel) : kernel(own);
        }));
    }

    // Between blocking copies, so it waits for the GPU as the real op does, and a capture refuses it.
    Stack run_on_the_host(const Stack &arguments, at::PhiloxCudaState philox) {
        at::Device device(at::kCUDA, device_of(arguments));
        Call call{op, {}, {}, read(philox)};
        for (const IValue &value : arguments) call.arguments.push_back(map_tensors(value, &Tensor::cpu));
        aim_at_the_host(call);
        Stack results = call.arguments;
        op.callBoxed(results);
        std::map<c10::TensorImpl *, Tensor> originals;
        for (size_t position = 0; position < arguments.size(); position++) {
            if (!writes(op.schema(), arguments, position)) continue;
            auto targets = tensors_in(arguments[position]), values = tensors_in(call.arguments[position]);
            for (size_t index = 0; index < targets.size(); index++) {
                if (!targets[index].defined()) continue;
                targets[index].resize_(values[index].sizes()).copy_(values[index]);
                originals[values[index].unsafeGetTensorImpl()] = targets[index];
            }
        }
        for (IValue &result : results)
            result = map_tensors(result, [&](const Tensor &tensor) {
                auto original = originals.find(tensor.unsafeGetTensorImpl());
                return original == originals.end() ? tensor.to(device) : original->second;
            });
        return results;
    }

    // torch's own `copy_` keeps its memcpys, its temporaries and its waits between devices. Only its kernel is
    // replaced.
    static gpu::Work copying(const Tensor &source, const Tensor &target) {
        auto is_plain = [](const Tensor &each) {
            return each.is_cuda() && each.layout() == at::kStrided && !each._is_zerotensor();
        };
        if (!is_plain(source) || !is_plain(target)) return nullptr;
        PlainDispatch plain;
        Launch launch;
        Tensor from = launch.take(source, false), to = launch.take(target, true);
        return launch.queued("aten::copy_", [=] { to.copy_(from); });
    }

    static at::PhiloxCudaState generator_state(const Stack &arguments) {
        c10::cuda::CUDAGuard selected(device_of(arguments));
        at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator();
        for (const IValue &value : arguments)
            if (value.isGenerator() && value.toGenerator().device().is_cuda()) generator = value.toGenerator();
        std::lock_guard locked(generator.mutex());
        return generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(0);
    }

    // In a graph the state lies on the device, where each replay sets it.
    static Philox read(const at::PhiloxCudaState &state) {
        if (!state.captured_) return {(int64_t)state.seed_.val, (int64_t)state.offset_.val};
        auto at = [](const void *address) { return *(int64_t *)gpu::bytes_at(address); };
        return {at(state.seed_.ptr), at(state.offset_.ptr) + (int64_t)state.offset_intragraph_};
    }
};

}  // namespace

at::Generator Philox::generator() const {
    // The CPU's generator takes only 32 bits of a seed, so all 128 are mixed into those.
    uint64_t mixed = (uint64_t(seed) * 0x9e3779b97f4a7c15 + offset) * 0xbf58476d1ce4e5b9;
    return at::detail::createCPUGenerator(mixed ^ mixed >> 32);
}

const IValue *Call::find(const char *name) const {
    auto position = op.schema().argumentIndexWithName(name);
    return position ? &arguments[*position] : nullptr;
}

Tensor Call::operator[](const char *name) const {
    const IValue *value = find(name);
    return value && value->isTensor() ? value->toTensor() : Tensor();
}

void Call::put(size_t position, const Tensor &value) {
    if (position < results.size() && results[position].defined() && results[position].numel() && value.defined())
        results[position].copy_(value.reshape(results[position].sizes()));
}

void Call::put(std::initializer_list<Tensor> values) {
    for (size_t position = 0; const Tensor &value : values) put(position++, value);
}

extern "C" void wrap_cuda_kernels() {
    auto library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
    for (const auto &name : c10::Dispatcher::singleton().getAllOpNames()) {
        auto op = name.name.starts_with("aten::") ? c10::Dispatcher::singleton().findSchema(name) : std::nullopt;
        if (op && (op->hasKernelForDispatchKey(DispatchKey::CUDA) || LAUNCHING_COMPOSITES.contains(name.name)))
            library->impl(toString(name).c_str(),
                          torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Wrapper>(*op)));
    }
    null_computes = 1;
}
