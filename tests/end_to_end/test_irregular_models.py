"""Models whose work depends on their data, and layers that read their own state in Python."""

import functools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.ao import quantization
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fxplace.driver import compile as driver
from tests.support.calls import record_calls
from tests.support.harness import A, B, against_eager, compiled_plan_of, mlp, random_batches, regression, training

pytestmark = pytest.mark.filterwarnings("ignore:fxplace", "ignore:.*(ao.quantization|reduce_range)")
HALVES = {"placement": {"*": B, "0": A}, "microbatches": 2}


@pytest.fixture
def captures(monkeypatch):
    return record_calls(monkeypatch, driver, "load_or_capture")


class Experts(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.experts = style, nn.ModuleList(mlp(6, 5, 6) for _ in range(3))

    def forward(self, x, choice):
        if self.style == "masks":
            output = torch.zeros_like(x)
            for number, expert in enumerate(self.experts):
                (rows,) = torch.where(choice == number)
                output.index_add_(0, rows, expert(x[rows]))
            return output
        order, counts = choice.argsort(stable=True), choice.bincount(minlength=3).tolist()
        if self.style == "split":
            parts = x[order].split(counts)
        else:
            parts = [x[order][sum(counts[:number]) : sum(counts[: number + 1])] for number in range(3)]
        pairs = zip(self.experts, parts, counts, strict=True)
        outputs = [expert(part) for expert, part, count in pairs if self.style != "skipping" or count > 0]
        return torch.cat(outputs)[order.argsort()]


@pytest.mark.slow
@pytest.mark.parametrize(("style", "most"), [("masks", 2), ("split", 2), ("slices", 2), ("skipping", 3)])
def test_experts_with_any_counts(style, most, captures):
    """An expert may get no row. Skipping it in Python is another path."""

    def build():
        model = nn.ModuleList([nn.Linear(6, 6), Experts(style)])
        return training(model, lambda model, x, choice: F.mse_loss(model[1](model[0](x), choice), x))

    choices = ["02020222", "01201201", "11111102", "22222200", "01222222"]
    batches = [(torch.randn(8, 6), torch.tensor(list(map(int, each)))) for each in choices]
    against_eager(build, batches, **HALVES)
    assert len(captures) <= most


def test_a_write_to_a_part_still_reaches_the_tensor_that_was_split():
    def step(x, counts):
        whole = x * 2
        whole.split(counts.tolist())[0].zero_()
        return whole

    against_eager(lambda: SimpleNamespace(step=step), [(torch.ones(4), torch.tensor([n, 4 - n])) for n in (1, 3)])


def decoder(kind, **settings):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, num_attention_heads=2, num_key_value_heads=1)
    config.num_local_experts = 4
    return transformers.AutoModelForCausalLM.from_config(config, **settings)


@pytest.mark.slow
@pytest.mark.cuda_too
@pytest.mark.parametrize("experts", ["grouped_mm", "eager"])
def test_mixtral_in_fp32_with_its_router_loss(experts, captures):
    def loss(model, tokens):
        return model(tokens, labels=tokens, output_router_logits=True).loss

    def build():
        return training(decoder("mixtral", experts_implementation=experts), loss)

    against_eager(build, random_batches((32, (4, 8))), placement={"*": B, "model.layers.0": A}, microbatches=2)
    assert len(captures) <= (2 if experts == "grouped_mm" else 3)


@pytest.mark.slow
def test_hidden_states_on_first_use(captures):
    def loss(model, tokens):
        return model(tokens, output_hidden_states=True).hidden_states[1].square().mean()

    against_eager(lambda: training(decoder("llama"), loss), random_batches((32, (4, 8)), count=2), microbatches=2)
    assert len(captures) == 1


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ctc_loss_is_split_too(reduction, captures):
    def loss(model, x, targets, frames, letters):
        scores = model(x).log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(scores, targets + 1, frames + 2, letters, reduction=reduction, zero_infinity=True).sum()

    batches = random_batches((4, 9, 6), (3, (4, 4)), (8, (4,)), (5, (4,)))
    placed = against_eager(lambda: training(mlp(6, 8, 4), loss), batches, **HALVES)
    assert len(captures) == 1
    assert not compiled_plan_of(placed.step).joins


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "total_length"), [(nn.LSTM, None), (nn.GRU, 5)])
def test_packed_sequences(kind, total_length, captures):
    def loss(model, x, lengths):
        packed, _ = model[1](rnn.pack_padded_sequence(model[0](x), lengths + 1, batch_first=True, enforce_sorted=False))
        output, sizes = rnn.pad_packed_sequence(packed, True, padding_value=0.5, total_length=total_length)
        return (output.sum(1) / sizes[:, None]).square().mean()

    def build():
        return training(nn.ModuleList([nn.Linear(6, 6), kind(6, 4, num_layers=2, bidirectional=True)]), loss)

    against_eager(build, random_batches((3, 5, 6), (5, (3,)), count=4), **HALVES)
    assert len(captures) == 2


def quantized():
    model = mlp(6, 8, 3)
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


def wide_gradients():
    model = mlp(6, 8, 3)
    for parameter in model.parameters():
        parameter.grad_dtype = torch.float64
    return model


LAYERS = {
    "quantization": quantized,
    "cumulative-batch-norm": lambda: nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3, momentum=None)),
    "spectral-norm": lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(6, 8)), nn.Linear(8, 3)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_that_keep_statistics(name, captures):
    against_eager(lambda: training(LAYERS[name](), regression), random_batches((8, 6), (8, 3), count=4), **HALVES)
    assert len(captures) <= 2


def test_selective_checkpointing_into_wider_gradients():
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

    def build():
        model = wide_gradients()

        def step(x):
            checkpoint(model, x, use_reentrant=False, context_fn=contexts).square().mean().backward()

        return SimpleNamespace(model=model, step=step)

    against_eager(build, random_batches((8, 6)), tolerance={"rtol": 1e-5, "atol": 1e-6}, **HALVES)


PARTS = {
    "chunk": lambda both, rows: both.chunk(2),
    "split": lambda both, rows: both.split([rows, rows]),
    "slices": lambda both, rows: (both[:rows], both[rows:]),
    "from-the-end": lambda both, rows: (both[:-rows], both[-rows:]),
}


@pytest.mark.parametrize("name", PARTS)
def test_inputs_that_are_joined_along_the_batch_are_pipelined(name):
    def preference(model, chosen, rejected):
        better, worse = PARTS[name](model(torch.cat([chosen, rejected])).sum((1, 2)), len(chosen))
        return -F.logsigmoid(better - worse).mean()

    batches = [tuple(torch.randn(2, rows, 3, 6)) for rows in (5, 5, 7, 4)]
    placed = against_eager(lambda: training(mlp(6, 8, 3), preference), batches, **HALVES)
    assert all(not plan._compiled_plan.joins for plan in placed.step.plans)


def test_a_cut_that_is_not_between_the_joined_inputs_stays_exact():
    def loss(model, x, y):
        first, second = model(torch.cat([x, y, x])).split([4, 14])
        return first.sum() + second[2:8].square().sum()

    against_eager(lambda: training(mlp(6, 8, 3), loss), random_batches((6, 6), (6, 6)), **HALVES)


def test_a_graph_batch_as_the_argument(captures):
    geometric = pytest.importorskip("torch_geometric")

    def graph(nodes):
        edges = torch.randint(nodes, (2, 2 * nodes))
        return geometric.data.Data(x=torch.randn(nodes, 6), edge_index=edges, y=torch.randn(1, 3))

    def loss(model, batch):
        nodes = model[1](model[0](batch.x, batch.edge_index).tanh(), batch.edge_index)
        return F.mse_loss(geometric.nn.global_mean_pool(nodes, batch.batch), batch.y)

    def build():
        return training(nn.ModuleList([geometric.nn.GCNConv(6, 8), geometric.nn.SAGEConv(8, 3)]), loss)

    batches = [(geometric.data.Batch.from_data_list([graph(size), graph(4)]),) for size in (3, 5, 6, 9)]
    against_eager(build, batches, placement=HALVES["placement"])
    assert len(captures) <= 2


def test_a_ring_buffer_whose_place_is_kept_in_a_tensor(captures):
    def build():
        queue, place = torch.zeros(2, 12), torch.zeros(1, dtype=torch.long)

        def step(keys):
            start = int(place)
            queue[:, start : start + len(keys)] = keys.T
            place[0] = (start + len(keys)) % 12

        return SimpleNamespace(step=step, queue=queue, place=place)

    against_eager(build, random_batches((3, 2), count=6))
    assert len(captures) == 2


def test_a_history_that_grows_by_plus_equals_and_a_tensor_in_percent_d(captures):
    def build():
        history = SimpleNamespace(means=[])

        def step(x):
            history.means += [x.mean().item()]
            return "%d" % (10 * x.sum())  # noqa: UP031

        return SimpleNamespace(step=step, history=history)

    against_eager(build, random_batches((3, 2), count=4))
    assert len(captures) == 1


@pytest.mark.parametrize("way", ["mask", "slice"])
def test_a_branch_on_an_empty_selection_is_checked_on_every_call(way):
    def step(x):
        part = x[x > 0] if way == "mask" else x[: (x > 0).sum().item()]
        return x.sum() if len(part) == 0 else part.prod()

    batches = [(torch.tensor(each),) for each in ([-1.0, -2, -3], [2.0, 3, -4], [-2.0, -2, -3], [5.0, -3, -4])]
    against_eager(lambda: SimpleNamespace(step=step), batches)
