// The ops that only CUDA has, and those that save something else for backward there. Each backward uses only what its
// forward saved, so a seed or a statistic that is lost on the way gives wrong gradients.
#include "call.h"

using at::Tensor;

namespace {

// ---- Dropout

// As on CUDA, which element gets which number depends on the strides.
Tensor kept(const Tensor &like, double dropped, Philox philox) {
    return at::empty_like(like, at::kFloat).uniform_(0, 1, philox.generator()).ge(dropped);
}

void dropout(Call &call) {
    double dropped = call.find("train")->toOptional<bool>().value_or(true) ? call.find("p")->toDouble() : 0;
    Tensor mask = kept(call["input"], dropped, call.philox);
    call.put({call["input"] * mask * (dropped == 1 ? 0 : 1 / (1 - dropped)), mask});
}

// ---- Attention. Flash, efficient and cuDNN differ in where they keep the seed, and in how they pad the logsumexp.

struct Attention {
    bool is_flash;
    double scale, dropped;
    int64_t key_heads;
    Tensor query, key, value, scores;

    explicit Attention(const Call &call)
        : is_flash(call.op.schema().name().find("flash") != std::string::npos),
          dropped(call.find("dropout_p")->toDouble()),
          key_heads(call["key"].size(1)),
          query(call["query"]) {
        scale = call.find("scale")->toOptional<double>().value_or(1 / std::sqrt(query.size(-1)));
        key = call["key"].repeat_interleave(query.size(1) / key_heads, 1);
        value = call["value"].repeat_interleave(query.size(1) / key_heads, 1);
        scores = query.matmul(key.mT()) * scale;
        if (call["attn_bias"].defined()) scores += call["attn_bias"];
        if (call.find("is_causal")->toBool()) {
            int64_t rows = scores.size(2), columns = scores.size(3), shift = is_flash ? columns - rows : 0;
            scores.masked_fill_(at::ones({rows, columns}, at::kBool).triu(1 + shift), -INFINITY);
        }
    }

    Tensor factors(Philox philox) const { return kept(scores.contiguous(), dropped, philox) / (1 - dropped); }
    Tensor unpadded(const Tensor &sums) const { return sums.flatten(2).narrow(2, 0, query.size(2)).unsqueeze(3); }
    Tensor by_key_head(const Tensor &heads) const { return heads.unflatten(1, {key_heads, -1}).sum(2); }
};

void attention(Call &call) {
    Attention op(call);
    Tensor logsumexp = op.scores.logsumexp(3, true);
    logsumexp.masked_fill_(logsumexp.isneginf(), 0);  // A row that is all masked gives zeros.
    Tensor weights = (op.scores - logsumexp).exp();
    call.put(0, (op.dropped ? weights * op.factors(call.philox) : weights).matmul(op.value));
    if (call.results[1].defined() && call.results[1].numel()) op.unpadded(call.results[1]).copy_(logsumexp);
    Tensor state = at::tensor({call.philox.seed, call.philox.offset});
    size_t position = call.results.size() == 4 ? 2 : 6;
    if (op.is_flash) return call.put(position, state.view(call.results[position].scalar_type()));
    call.put(position, state[0]);
    call.put(position + 1, state[1]);
}

void attention_backward(Call &call) {
    Attention op(call);
    Tensor grad = call.arguments[0].toTensor(), factors = at::ones({});
    if (op.dropped) {
        Tensor seed = call["philox_seed"].view(at::kLong).flatten();
        Tensor offset = op.is_flash ? seed[1] : call["philox_offset"];
        factors = op.factors({seed[0].item<int64_t>(), offset.item<int64_t>()});
    }
    Tensor weights = (op.scores - op.unpadded(call["logsumexp"])).exp();
    Tensor of_scores = weights * (grad.matmul(op.value.mT()) * factors - (grad * call["out"]).sum(3, true));
    call.put({of_scores.matmul(op.key) * op.scale, op.by_key_head(of_scores.mT().matmul(op.query) * op.scale),
              op.by_key_head((weights * factors).mT().matmul(grad)), of_scores});
}

// ---- Norms and activations

// In evaluation CUDA returns the running statistics, where the CPU returns empty tensors.
void batch_norm(Call &call) {
    bool is_training = call.find("training")->toBool();
    double momentum = call.arguments.rbegin()[1].toDouble(), eps = call.arguments.back().toDouble();
    Tensor running_mean = call["running_mean"], running_var = call["running_var"];
    auto [output, mean, scale] = at::native_batch_norm(call["input"], call["weight"], call["bias"], running_mean,
                                                       running_var, is_training, momentum, eps);
    is_training ? call.put({output, mean, scale}) : call.put({output, running_mean, (running_var + eps).rsqrt()});
}

void cudnn_batch_norm_backward(Call &call) {
    auto [input, weight, bias] =
        at::native_batch_norm_backward(call["grad_output"], call["input"], call["weight"], {}, {}, call["save_mean"],
                                       call["save_var"], true, call.find("epsilon")->toDouble(), {true, true, true});
    call.put({input, weight, bias});
}

void rms_norm_backward(Call &call) {
    int64_t width = c10::multiply_integers(call.find("normalized_shape")->toIntVector());
    Tensor scale = call["rstd"].reshape({-1, 1}), normalized = call["input"].reshape({-1, width}) * scale;
    Tensor grad = call["grad_out"].reshape({-1, width});
    Tensor weighted = call["weight"].defined() ? grad * call["weight"].flatten() : grad;
    call.put({(weighted - normalized * (weighted * normalized).mean(1, true)) * scale, (grad * normalized).sum(0)});
}

// The CPU's reads a buffer, which CUDA's forward leaves empty.
void log_sigmoid_backward(Call &call) { call.put({call["grad_output"] * (-call["self"]).sigmoid()}); }

// ---- Others

// In double precision the CPU takes the path that says which bag each index is in, as CUDA always does.
void embedding_bag(Call &call) {
    Tensor factors = call["per_sample_weights"].defined() ? call["per_sample_weights"].to(at::kDouble) : Tensor();
    auto [output, bags, sizes, largest] =
        at::_embedding_bag(call["weight"].to(at::kDouble), call["indices"], call["offsets"],
                           call.find("scale_grad_by_freq")->toBool(), call.find("mode")->toInt(), false, factors,
                           call.find("include_last_offset")->toBool(), call.find("padding_idx")->toInt());
    call.put({output, bags, at::constant_pad_nd(sizes, {0, call.results[2].numel() - sizes.numel()}), largest});
}

// Only CUDA's takes integers.
void histogram(Call &call) {
    auto scalar = [&](const char *name) { return call.find(name)->toScalar(); };
    call.put({call["self"].to(at::kDouble).histc(call.find("bins")->toInt(), scalar("min"), scalar("max"))});
}

// Half-precision factors with a result in float.
void matmul_to_float(Call &call) {
    Tensor product = call["self"].matmul(call["mat2"]);
    call["out"].defined() ? (void)call["out"].copy_(product) : call.put({product});
}

void matmul_added_to_float(Call &call) {
    call["out"].copy_(at::addmm(call["self"], call["mat1"], call["mat2"], call.find("beta")->toScalar(),
                                call.find("alpha")->toScalar()));
}

// ---- Fused cells. Their workspaces are laid out as CUDA's are.

std::vector<Tensor> gates(const Call &call, const std::string &side, int count) {
    Tensor sums = call[(side + "_gates").c_str()], bias = call[(side + "_bias").c_str()];
    return (bias.defined() ? sums + bias : sums).chunk(count, 1);
}

void lstm_cell(Call &call) {
    auto x = gates(call, "input", 4), h = gates(call, "hidden", 4);
    Tensor input = (x[0] + h[0]).sigmoid(), forget = (x[1] + h[1]).sigmoid();
    Tensor fresh = (x[2] + h[2]).tanh(), output = (x[3] + h[3]).sigmoid();
    Tensor cell = forget * call["cx"] + input * fresh;
    call.put({output * cell.tanh(), cell, at::cat({input, forget, fresh, output}, 1)});
}

void lstm_cell_backward(Call &call) {
    auto saved = call["workspace"].chunk(4, 1);
    Tensor input = saved[0], forget = saved[1], fresh = saved[2], output = saved[3], squashed = call["cy"].tanh();
    auto given = [&](const char *name) { return call[name].defined() ? call[name] : at::zeros_like(input); };
    Tensor of_cell = given("grad_cy") + at::tanh_backward(given("grad_hy") * output, squashed);
    Tensor of_gates =
        at::cat({at::sigmoid_backward(of_cell * fresh, input), at::sigmoid_backward(of_cell * call["cx"], forget),
                 at::tanh_backward(of_cell * input, fresh), at::sigmoid_backward(given("grad_hy") * squashed, output)},
                1);
    call.put({of_gates, of_cell * forget, of_gates.sum(0)});
}

void gru_cell(Call &call) {
    auto x = gates(call, "input", 3), h = gates(call, "hidden", 3);
    Tensor reset = (x[0] + h[0]).sigmoid(), update = (x[1] + h[1]).sigmoid(), fresh = (x[2] + reset * h[2]).tanh();
    call.put({fresh.lerp(call["hx"], update), at::cat({reset, update, fresh, call["hx"], h[2]}, 1)});
}

void gru_cell_backward(Call &call) {
    auto saved = call["workspace"].chunk(5, 1);
    Tensor reset = saved[0], update = saved[1], fresh = saved[2], grad = call["grad_hy"];
    Tensor of_fresh = at::tanh_backward(grad * (1 - update), fresh);
    Tensor of_reset = at::sigmoid_backward(of_fresh * saved[4], reset);
    Tensor of_update = at::sigmoid_backward(grad * (saved[3] - fresh), update);
    Tensor of_x = at::cat({of_reset, of_update, of_fresh}, 1),
           of_h = at::cat({of_reset, of_update, of_fresh * reset}, 1);
    call.put({of_x, of_h, grad * update, of_x.sum(0), of_h.sum(0)});
}

}  // namespace

const std::map<std::string, Reference> REFERENCES = {
    {"aten::native_dropout", dropout},
    {"aten::_scaled_dot_product_flash_attention", attention},
    {"aten::_scaled_dot_product_efficient_attention", attention},
    {"aten::_scaled_dot_product_cudnn_attention", attention},
    {"aten::_scaled_dot_product_flash_attention_backward", attention_backward},
    {"aten::_scaled_dot_product_efficient_attention_backward", attention_backward},
    {"aten::_scaled_dot_product_cudnn_attention_backward", attention_backward},
    {"aten::native_batch_norm", batch_norm},
    {"aten::_native_batch_norm_legit", batch_norm},
    {"aten::cudnn_batch_norm", batch_norm},
    {"aten::cudnn_batch_norm_backward", cudnn_batch_norm_backward},
    {"aten::_fused_rms_norm_backward", rms_norm_backward},
    {"aten::log_sigmoid_backward", log_sigmoid_backward},
    {"aten::_embedding_bag", embedding_bag},
    {"aten::_embedding_bag_forward_only", embedding_bag},
    {"aten::histc", histogram},
    {"aten::mm.dtype", matmul_to_float},
    {"aten::mm.dtype_out", matmul_to_float},
    {"aten::addmm.dtype_out", matmul_added_to_float},
    {"aten::bmm.dtype", matmul_to_float},
    {"aten::_thnn_fused_lstm_cell", lstm_cell},
    {"aten::_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward},
    {"aten::_thnn_fused_gru_cell", gru_cell},
    {"aten::_thnn_fused_gru_cell_backward", gru_cell_backward},
};
