"""Workers, copies, random draws and faults."""

import functools
import gc
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxplace.codegen.host import matmul
from fxplace.codegen.rng import dropout_mask
from fxplace.core import ir
from fxplace.core.machine import trace_target
from fxplace.core.machine.timing import using_threads
from fxplace.driver import pass_list, search
from fxplace.passes.support.verifier import VerificationError
from fxplace.runtime import copies
from tests.support import strict, zoo
from tests.support.forcing import on_one_thread
from tests.support.harness import (
    SCHEDULES,
    A,
    B,
    C,
    against_eager,
    assert_same,
    compiled,
    executable_of,
    mlp,
    on_host,
    random_batches,
    regression,
    training,
)

BATCHES = random_batches((6, 4), (6, 4))
HALVES = {"0": A, "2": B}
HOST = ["cpu:0", "cpu:1"]


@pytest.mark.simulated
def test_the_verifier_and_the_strict_devices_both_catch_a_removed_transfer(monkeypatch):
    insert = pass_list.insert_transfers

    @functools.wraps(insert)
    def insert_transfers(graph, context):
        insert(graph, context)
        lost = next(node for node in graph.nodes if node.target is ir.transfer and node.meta["device"] == B)
        lost.replace_all_uses_with(lost.args[0])
        graph.erase_node(lost)

    with monkeypatch.context() as patch:
        for owner, name in ((pass_list, "PASSES"), (search, "PLACING")):
            patch.setattr(owner, name, [insert_transfers if each is insert else each for each in getattr(owner, name)])
        with pytest.raises(VerificationError, match=r"after insert_transfers, .* without a transfer"):
            compiled(training(mlp(4, 4, 4), regression).step, placement=HALVES)(*BATCHES[0])
    monkeypatch.setattr(copies.StreamRoute, "fetch", lambda route, departed, is_offload=False: (departed, departed))
    monkeypatch.setattr(copies.StreamRoute, "land", lambda route, arriving: arriving.bundles)
    monkeypatch.setattr(copies.StreamRoute, "release", lambda route, leaving: None)
    with pytest.raises(RuntimeError, match="same device"):
        compiled(training(mlp(4, 4, 4), regression).step, placement=HALVES)(*BATCHES[0])
    strict.reset()


@pytest.mark.parametrize(
    ("owner", "name", "without"),
    [
        (copies.StreamRoute, "land", lambda route, arriving: arriving.bundles),
        (copies.StreamRoute, "depart", lambda route, bundles: copies.InFlight(bundles, None)),
        (copies.StreamRoute, "release", lambda route, leaving: None),
    ],
    ids=["consumer's wait", "producer's wait", "release"],
)
@pytest.mark.simulated
def test_the_strict_devices_catch_a_removed_wait(monkeypatch, owner, name, without):
    step = compiled(training(mlp(4, 4, 4), regression).step, placement=HALVES, microbatches=2)
    monkeypatch.setattr(owner, name, without)
    step(*(each.to(A) for each in BATCHES[0]))
    assert strict.races()
    del step
    gc.collect()
    strict.reset()


def test_a_host_op_waits_for_the_copy_that_feeds_it():
    against_eager(
        lambda: training(mlp(4, 4, 4, 4), regression),
        BATCHES,
        devices=[A, "cpu"],
        placement={"*": A, "2": "cpu"},
        microbatches=3,
    )


@pytest.mark.simulated
def test_the_step_follows_the_callers_stream():
    step = compiled(training(mlp(4, 4, 4), regression).step, placement=HALVES, microbatches=2)
    with torch.sim.Stream(A), torch.sim.Stream(B):
        for x, y in BATCHES:
            assert step(x.to(A) * 2, y.to(B) * 2)[0].isfinite()


def with_dropout():
    return nn.Sequential(nn.Linear(4, 32), nn.Dropout(), nn.Linear(32, 32), nn.Dropout(), nn.Linear(32, 4))


def outcome(interpreted=False, **settings):
    torch.manual_seed(0)
    world = training(with_dropout(), regression)
    step = compiled(world.step, microbatches=3, **settings)
    step(*BATCHES[0])
    with on_one_thread(interpreted):
        return on_host([[step(*batch) for batch in BATCHES], world.model])


@pytest.mark.slow
@pytest.mark.cuda_too
def test_one_seed_and_count_give_one_result_whatever_runs_where():
    on_the_host = outcome(devices=["cpu"])
    expected = outcome(devices=[A]) if A.startswith("cuda") else on_the_host  # A GPU has another kind of generator.
    placed = {"0-1": A, "2-3": B, "4": C}
    assert_same(outcome(placement=placed), outcome(interpreted=True, placement=placed), rtol=0, atol=0)
    for schedule in SCHEDULES:
        assert_same(outcome(placement=placed, schedule=schedule), expected)
    assert_same(outcome(devices=HOST, placement={"*": HOST}), on_the_host)
    assert_same(outcome(placement={"*:forward": A, "*:backward": B}, recompute=True, offload=True), expected)


@pytest.mark.parametrize(
    "drop", [F.dropout, lambda x: torch.native_dropout(x, 0.5, True)[0]], ids=["own generator", "shared"]
)
def test_masks_are_shared_by_forward_and_backward_but_not_by_microbatches_or_steps(drop):
    def step(x):
        output = checkpoint(drop, x, use_reentrant=False)
        output.square().sum().backward()
        return output

    placed, masks = compiled(step, placement={"*": [A, B]}, microbatches=4), []
    for _ in range(2):
        x = torch.ones(4, 2000, requires_grad=True)
        output = placed(x)
        assert x.grad.equal(4 * output)
        masks += list(output)
    agreement = torch.stack(masks).corrcoef() - torch.eye(8)
    assert agreement.abs().max() < 0.1
    assert torch.stack(masks).mean().item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("device", [A, "cpu"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_one_device_draws_what_eager_draws(device, reentrant):
    def loss(model, x, y):
        torch.rand(3)
        hidden = F.dropout(model[0](x).t()).t()
        return F.mse_loss(checkpoint(model[1:], hidden, use_reentrant=reentrant), y + torch.randn_like(y))

    against_eager(lambda: training(with_dropout(), loss), BATCHES, eager_on=device, devices=[device])


def test_a_trace_on_the_accelerator_itself(monkeypatch):
    """CUDA takes this path. The strict devices are otherwise traced on the host."""
    monkeypatch.setattr(trace_target, "_TRACEABLE_TYPES", ("sim",))

    def loss(model, x, y):
        hidden = model(x.cpu() + torch.arange(4) * torch.tensor([1.0, 0.5, 2.0, 0.0]))
        return F.mse_loss(hidden, y) if hidden.isfinite().all() else None

    against_eager(lambda: training(mlp(4, 4, 4), loss), BATCHES, placement=HALVES, microbatches=1)


def out_of_memory():
    raise torch.OutOfMemoryError("planted")


def fail():
    raise ArithmeticError("planted")


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.mark.filterwarnings("ignore:fxplace")
@pytest.mark.parametrize("devices", [[A, B], [A, A]], ids=["workers", "inline"])
@pytest.mark.parametrize(
    ("fault", "error"),
    [(fail, ArithmeticError), (out_of_memory, torch.OutOfMemoryError), (interrupt, KeyboardInterrupt)],
)
def test_a_fault_at_any_task_leaves_the_calls_start(fault, error, devices):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        return training(model, lambda model, x, y: regression(model, x.mul_(2), y))

    world, reference = build(), build()
    step = compiled(world.step, placement=dict(zip(["0-1", "2"], devices, strict=True)), microbatches=2)
    x, y = BATCHES[0]
    step(x.clone(), y)
    before, threads, used = on_host([vars(world), x]), threading.active_count(), strict.used(0)
    (instructions,) = filter(None, executable_of(step)._program.segments)
    assert len(instructions) > 10
    for instruction in instructions:
        operation = instruction.operation
        instruction.operation = lambda *args, operation=operation: fault() or operation(*args)
        with pytest.raises(error):
            step(x, y)
        instruction.operation = operation
        assert_same(on_host([vars(world), x]), before, rtol=0, atol=0)
    step(x.clone(), y)
    for _ in range(2):
        reference.step(x.clone(), y)
    assert_same(on_host(vars(world)), on_host(vars(reference)))
    gc.collect()
    assert threading.active_count() <= threads
    assert strict.used(0) <= used


def test_a_fault_after_a_commit_leaves_that_commit():
    world, reference = (training(mlp(4, 4), regression) for _ in range(2))
    reference.model.load_state_dict(world.model.state_dict())

    @compiled
    def step(x, y):
        world.step(x, y)
        world.model.zero_grad()
        return torch.linalg.cholesky(-world.model(x).detach().square().sum() * torch.eye(2))

    with pytest.raises(torch.linalg.LinAlgError):  # On a GPU, a bad index would end the process's use of it.
        step(*BATCHES[0])
    reference.step(*BATCHES[0])
    assert_same(on_host(vars(world)), on_host(vars(reference)))


def test_an_error_in_a_host_kernel_keeps_its_kind():
    table = nn.Embedding(4, 2).requires_grad_(False)
    with pytest.raises(IndexError, match="index out of range"):
        compiled(lambda ids: table(ids).sum().exp(), devices=["cpu"])(torch.tensor([9]))


def test_checks_inside_ops_are_kept():
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(lambda x: torch.linalg.cholesky(x), devices=[A])(-torch.eye(2))


def test_two_threads_calling_one_step_are_serialised():
    world, reference = (training(mlp(4, 4, 4), regression) for _ in range(2))
    reference.model.load_state_dict(world.model.state_dict())
    step = compiled(world.step, placement=HALVES, microbatches=2)
    threads = [threading.Thread(target=lambda: [step(*BATCHES[0]) for _ in range(5)]) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for _ in range(10):
        reference.step(*BATCHES[0])
    assert_same(on_host(vars(world)), on_host(vars(reference)))


@pytest.mark.slow
@using_threads(2)
def test_2000_steps_leave_memory_and_threads_flat_and_dropping_the_step_frees_its_workers():
    gc.collect()
    threads, cores = threading.active_count(), torch.get_num_threads()
    step = compiled(training(mlp(4, 4, 4), regression).step, devices=HOST, placement={"*": HOST})
    for _ in range(1000):
        step(*BATCHES[0])
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(1000):
            step(*BATCHES[0])
        cycles = gc.collect()  # Which also empties Python's free lists.
        sys._clear_type_cache()  # It keeps up to 4,096 of the attribute names that torch makes afresh for each lookup.
        grown, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert (cycles, grown < 20_000) == (0, True)
    assert threading.active_count() == threads + 2
    seen = []
    (later := threading.Thread(target=lambda: seen.append(torch.get_num_threads()))).start()
    later.join()
    assert [torch.get_num_threads(), *seen] == [cores, cores]
    del step
    gc.collect()
    assert threading.active_count() == threads


def test_dropping_the_step_and_the_model_frees_the_weights():
    world = training(mlp(4, 4, 4), regression)
    compiled(world.step)(*BATCHES[0])
    storage = weakref.ref(world.model[0].weight.untyped_storage())
    del world
    gc.collect()
    assert storage() is None


def test_a_module_that_was_imported_during_a_capture_does_not_hold_the_weights(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("from warnings import warn\n")
    monkeypatch.syspath_prepend(tmp_path)

    def loss(model, x, y):
        import imported_late  # noqa: F401

        return regression(model, x, y)

    world = training(mlp(4, 4, 4), loss)
    compiled(world.step)(*BATCHES[0])
    storage = weakref.ref(world.model[0].weight.untyped_storage())
    del world
    gc.collect()
    assert storage() is None
    with pytest.warns(UserWarning, match="still works"):
        sys.modules.pop("imported_late").warn("still works")


@pytest.mark.slow
def test_the_process_exits_with_a_live_step():
    script = (
        "import fxplace, torch\n"
        f"step = fxplace.compile(lambda x: (x * 2).sum(), devices={HOST}, placement={{'*': {HOST}}},"
        " cost_model=fxplace.CostModel.preset('t4-pcie'))\n"
        "print(step(torch.ones(4)).item())"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120, env=os.environ)
    assert (result.returncode, result.stdout, result.stderr) == (0, "8.0\n", "")


def test_tasks_appear_by_name_in_the_profiler():
    step = compiled(
        training(mlp(4, 4, 4), regression).step, devices=HOST, placement={"0-1": HOST[0], "2": HOST[1]}, microbatches=2
    )
    step(*BATCHES[0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(*BATCHES[0])
    assert {"fxplace cpu:0 forward 0 .. 1 #0", "fxplace cpu:1 forward 2 #1"} <= {
        event.name for event in profile.events()
    }


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("microbatches", "backend"), [(1, "aten"), (3, "aten"), (2, "inductor")])
def test_onednn_matmuls_equal_the_default(monkeypatch, microbatches, backend):
    chosen = []
    monkeypatch.setattr(matmul, "prefers_onednn", lambda *shape: chosen.append(shape) or True)
    settings = {"devices": ["cpu"], "microbatches": microbatches, "backend": backend}
    against_eager(lambda: training(mlp(4, 16, 8, 4), regression), BATCHES, **settings)
    assert chosen


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp", "resnet-groupnorm"])
def test_inductor_equals_eager(name):
    def build():
        model, loss, _ = zoo.NEVER_JOIN[name]()
        return training(zoo.without_dropout(model), loss)

    settings = (
        {"devices": HOST, "placement": {"*": HOST[1], "0": HOST[0]}, "microbatches": 2}
        if name == "mlp"
        else {"devices": ["cpu"]}
    )
    against_eager(build, [zoo.NEVER_JOIN[name]()[2]] * 3, backend="inductor", schedule="1f1b", **settings)


@pytest.mark.slow
def test_inductor_raises_on_an_op_whose_fake_strides_are_false():
    @torch.library.custom_op("tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    doubled.register_fake(lambda x: x.new_empty(x.shape))
    with pytest.raises(AssertionError, match="stride"):
        compiled(lambda x: doubled(x.t()).sum(1), devices=["cpu"], backend="inductor")(torch.ones(3, 4))


@pytest.mark.parametrize("share", [0.0, 0.1, 0.9, 1.0])
def test_a_dropout_mask_keeps_its_share_with_no_pattern(share):
    mask = dropout_mask(1, torch.empty(301, 333), share).flatten()
    assert set(mask.tolist()) <= {0.0, 1.0}
    assert mask.mean().item() == pytest.approx(share, abs=0.004)
    for gap in (1, 2**15):
        assert (mask[gap:] * mask[:-gap]).mean().item() == pytest.approx(share**2, abs=0.007)


@pytest.mark.simulated
def test_the_caller_may_refill_its_pinned_batch_once_the_step_returns():
    step, batch = compiled(training(mlp(4, 4), regression).step, devices=[A]), torch.ones(4, 4).pin_memory()
    step(batch, batch)
    batch.zero_()
    assert strict.races() == []


@pytest.mark.simulated
def test_devices_with_no_streams_take_a_blocking_route(monkeypatch):
    monkeypatch.delattr(torch.sim, "current_stream")
    monkeypatch.delattr(torch.sim, "Stream")
    world = against_eager(
        lambda: training(mlp(4, 8, 4), regression),
        random_batches((4, 4), (4, 4)),
        devices=[A, "cpu"],
        placement={"*": A, "2": "cpu"},
        microbatches=2,
        offload=True,
    )
    assert world.step.plans[0].transfers


def test_it_runs_where_torchscript_is_gone(monkeypatch):
    for owner, name in (
        (torch, "Graph"),
        (torch._C, "_create_function_from_graph"),
        (torch.jit, "optimized_execution"),
    ):
        monkeypatch.delattr(owner, name)
    batches = random_batches((4, 4), (4, 4))
    against_eager(lambda: training(mlp(4, 8, 4), regression), batches, devices=["cpu:0", "cpu:1"], microbatches=2)
