import copy
import gc
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.support import strict

pytestmark = pytest.mark.simulated

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def fresh_devices():
    strict.install()
    strict.reset()
    yield
    strict.reset()


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    strict.reset()
    yield
    gc.enable()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def test_importing_registers_nothing():
    script = "import torch, tests.support.strict; print(hasattr(torch, 'sim'))"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True)
    assert output.strip() == "False"


@pytest.mark.parametrize("other", ["cpu", "sim:0"])
def test_mixed_devices_raise(other):
    with pytest.raises(RuntimeError, match=f"same device.*{other} and sim:1"):
        torch.ones(2, device="sim:1") + torch.ones(2, device=other)


def test_unknown_device_raises():
    with pytest.raises(RuntimeError, match="invalid device ordinal 4"):
        torch.ones(2, device="sim:4")


OPS = {
    "host scalar": lambda x: x * torch.tensor(2.0),
    "host indices": lambda x: x[torch.tensor([1, 0])],
    "python scalars": lambda x: (x % 0.3, 2**x, torch.xlogy(x, 2), x.long() & 1, torch.where(x > 0, x, 0), 1 - x),
    "mask": lambda x: x[x > 0],
    "empty": lambda x: torch.cat([x[:0], x.new_empty(0, 4)]).sum(0),
    "half": lambda x: (x.half() @ x.half().T, x.bfloat16().softmax(0)),
    "conjugate": lambda x: torch.complex(x, x) @ torch.complex(x, x).mH,
    "out": lambda x: torch.add(x, 1, out=x.new_empty(0)),
    "dropout": lambda x: aten.native_dropout(x, 0.5, True),
    "flash": lambda x: aten._scaled_dot_product_flash_attention_for_cpu(*[x[None, None]] * 3),
    "foreach": lambda x: torch._foreach_norm(torch._foreach_mul([x, x + 1], 2)),
    "item": lambda x: (x.sum().item(), x.tolist()),
    "literal": lambda x: torch.tensor([1, 2], device=x.device),
}


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_ops_match_the_cpu(op):
    def run(device):
        torch.manual_seed(0)
        return op(torch.randn(3, 4, device=device))

    assert_same(run("sim:2"), run("cpu"))


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.AdamW])
def test_training_matches_the_cpu(optimizer_class, options):
    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 2)).to(device)
        optimizer = optimizer_class(model.parameters(), lr=0.1, **options)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(4, 2, 4, 4).to(device)).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    assert_same(train("sim:3"), train("cpu"))
    assert strict.races() == []


def test_autocast_and_loss_scaling():
    model = nn.Linear(2, 2, device="sim:0")
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("sim", init_scale=2.0**30)
    with torch.autocast("sim", dtype=torch.float16):
        output = model(torch.ones(1, 2, device="sim:0")).tanh()
        loss = output.sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (output.dtype, loss.dtype, scaler.get_scale()) == (torch.float16, torch.float32, 2.0**29)


def test_moving_a_module_keeps_weights_tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    model.to("sim:1")
    assert model[0].weight is model[1].weight is weight
    assert "device='sim:1'" in repr(weight)


def test_deepcopy_and_save_keep_device_and_values():
    tensor, file = torch.arange(4.0, device="sim:2"), io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    for twin in (copy.deepcopy(tensor), torch.load(file)):
        assert twin.device == tensor.device and twin.data_ptr() != tensor.data_ptr()
        assert_same(twin, tensor)


def test_copies_keep_dense_strides_and_are_logged():
    assert torch.ones(2, 3).T.to("sim:0").to("sim:1").clone().cpu().stride() == (1, 3)
    assert strict.copies() == [("cpu", "sim:0", 24), ("sim:0", "sim:1", 24), ("sim:1", "cpu", 24)]


def test_bytes_are_counted_per_storage(no_collector):
    before = strict.used(1)
    view = (torch.ones(100, device="sim:1") + 1)[:1]
    assert (strict.used(1) - before, strict.peak(1) - before) == (400, 800)
    del view
    assert strict.used(1) == before


@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="torch 2.11 cannot swap storages")
def test_views_follow_a_resize(no_collector):
    before = strict.used(1)
    tensor = torch.ones(2, device="sim:1")
    view = tensor[:1]
    tensor.resize_(1000).fill_(3)
    assert (view.item(), view.data_ptr(), strict.used(1) - before) == (3, tensor.data_ptr(), 4000)


def test_cap_holds_until_reset(no_collector):
    total = strict.used(1) + 100
    strict.cap(1, total)
    with pytest.raises(torch.OutOfMemoryError, match="sim:1 is out of memory"):
        torch.ones(26, device="sim:1")
    assert torch.sim.mem_get_info(1) == (100, total)
    strict.reset()
    assert torch.sim.mem_get_info(1)[1] == 16 * 2**30


def transfer_on_side_streams(source_device=0, target_device=1, omit=None):
    sender, receiver = torch.sim.Stream(source_device), torch.sim.Stream(target_device)
    consumer = torch.sim.current_stream(target_device)
    source = torch.ones(4, device=f"sim:{source_device}")
    if omit != "producer wait":
        sender.wait_stream(torch.sim.current_stream(source_device))
    with sender, receiver:
        target = source.to(f"sim:{target_device}", non_blocking=True)
    if omit != "source record":
        source.record_stream(sender)
    if omit != "consumer wait":
        consumer.wait_stream(receiver)
    if omit != "target record":
        target.record_stream(consumer)
    return target + 1


@pytest.mark.parametrize(
    ("omit", "report"),
    [
        ("producer wait", "missing wait: a copy"),
        ("consumer wait", "missing wait: aten.add"),
        ("source record", "missing record_stream"),
        ("target record", "missing record_stream"),
    ],
)
def test_each_omitted_step_is_one_race(omit, report):
    transfer_on_side_streams(omit=omit)
    (race,) = strict.races()
    assert race.startswith(report)


def test_overwriting_in_flight_is_a_race():
    source, side = torch.ones(4, device="sim:0"), torch.sim.Stream(0)
    side.wait_stream(torch.sim.current_stream(0))
    with side:
        source.to("sim:1")
    source.zero_()
    (race,) = strict.races()
    assert "overwrites" in race


def test_download_is_poison_until_the_host_waits_for_it():
    host = torch.ones(2, device="sim:1").to("cpu", non_blocking=True)
    torch.sim.synchronize(0)
    assert host.isnan().all()
    torch.sim.synchronize(1)
    assert host.tolist() == [1, 1]


@pytest.mark.parametrize("ordered", [True, False])
def test_uploading_a_pending_download_needs_a_wait(ordered):
    host = torch.ones(4, device="sim:0").to("cpu", non_blocking=True)
    if ordered:
        torch.sim.current_stream(1).wait_stream(torch.sim.current_stream(0))
    uploaded = host[1:].to("sim:1", non_blocking=True)
    assert host.isnan().all()
    assert (uploaded.tolist() == [1, 1, 1]) == ordered
    assert len(strict.races()) == (0 if ordered else 1)


def test_current_stream_and_device_belong_to_the_thread():
    def selection():
        return torch.sim.current_device(), torch.sim.current_stream(2)

    with torch.sim.Stream(2) as side, ThreadPoolExecutor(1) as pool:
        assert selection() == (2, side)
        assert pool.submit(selection).result() == (0, torch.sim.default_stream(2))
    assert selection() == (0, torch.sim.default_stream(2))


def test_threads_leave_no_races_and_no_bytes(no_collector):
    def work(device):
        for _ in range(30):
            transfer_on_side_streams(device, (device + 1) % 4)
        weight = torch.ones(2, device=f"sim:{device}", requires_grad=True)
        return torch.autograd.grad(weight.square().sum(), weight)[0].tolist()

    before = [strict.used(device) for device in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[2, 2]] * 4
    for device in range(4):
        torch.sim.synchronize(device)
    assert [strict.used(device) for device in range(4)] == before
    assert strict.races() == []


@pytest.mark.parametrize("device", ["cpu", "sim:1"])
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpoint_replays_dropout(device, use_reentrant):
    tensor = torch.ones(32, device=device, requires_grad=True)
    output = checkpoint(nn.functional.dropout, tensor, use_reentrant=use_reentrant)
    output.sum().backward()
    assert_same(tensor.grad, output)


def test_data_loader_may_ask_for_pinning():
    assert [batch.tolist() for batch in DataLoader(range(4), batch_size=2, pin_memory=True)] == [[0, 1], [2, 3]]


def test_fake_tensors_take_no_memory(no_collector):
    with FakeTensorMode():
        assert (torch.ones(1000, device="sim:1") + 1).to("sim:2").device == torch.device("sim:2")
    assert strict.peak(1) == strict.used(1)


def test_disowned_storages_count_neither_while_they_live_nor_when_they_are_freed():
    old = torch.ones(100, device="sim:1")
    strict.disown_storages()
    new = old[:10].clone()
    assert (strict.used(1), strict.peak(1)) == (new.nbytes, new.nbytes)
    del old
    assert strict.used(1) == new.nbytes


def test_conjugated_and_negated_views_can_be_copied():
    z = torch.randn(4, dtype=torch.complex128)
    moved = z.to("sim:0")
    assert_same(moved.conj() * moved, z.conj() * z)
    assert_same(torch.empty_like(moved, device="sim:1").copy_(moved.conj()), z.conj().resolve_conj())
    assert_same(moved.conj().imag.cpu(), -z.imag)


def test_memory_with_a_recorded_stream_is_free_only_once_the_host_has_waited(no_collector):
    before, side, value = strict.used(0), torch.sim.Stream(0), torch.ones(256, device="sim:0")
    side.wait_stream(torch.sim.current_stream(0))
    with side:
        value.add_(1)
    value.record_stream(side)
    del value
    assert strict.used(0) == before + 1024
    side.synchronize()
    assert strict.used(0) == before


@pytest.mark.parametrize("waits", [True, False])
def test_pinned_memory_must_not_change_under_an_upload(waits):
    pinned = torch.ones(4).pin_memory()
    pinned.to("sim:0", non_blocking=True)
    if waits:
        torch.sim.synchronize(0)
    pinned.zero_()
    assert len(strict.races()) == (not waits)
