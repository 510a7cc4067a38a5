"""Every example runs. Each checks its own result against eager, and says so."""

import gc
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxplace
from tests.support import strict
from tests.support.harness import A

EXAMPLES = Path(__file__).parents[2] / "examples"
EQUALS_EAGER = ["autoregressive", "backward_elsewhere", "one_module_two_devices", "two_optimizers"]
FRAMEWORKS = ["with_trainer", "with_lightning", "with_accelerate"]
WITH_THEIR_OWN_TEST = [*FRAMEWORKS, "quickstart", "finetune", "whole_data_set", "two_hosts", "from_ddp", "cut_the_link"]
WITH_THEIR_OWN_TEST += ["stream", "with_trl", "qlora"]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        scope = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return scope, capsys.readouterr().out

    return run


def download(name):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


@pytest.fixture
def distilgpt2():
    download("distilbert/distilgpt2")


def losses_in(text):
    return [float(loss) for loss in re.findall(r"step +\d+ +loss (\S+)", text)]


def test_no_example_is_left_out():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*EQUALS_EAGER, *WITH_THEIR_OWN_TEST, "hardware"}


@pytest.mark.slow
@pytest.mark.cuda_too
@pytest.mark.parametrize("name", EQUALS_EAGER)
def test_a_small_example_uses_two_devices_and_equals_eager(run, name):
    scope, text = run(name)
    assert "The compiled step equals eager." in text
    assert len(scope["step"].plans[0]._compiled_plan.busy_devices) == 2


@pytest.mark.slow
@pytest.mark.cuda_too
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_frameworks_loss_falls(run, name, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)  # The simulated devices have no cache.
    losses = run(name)[0]["losses"]
    assert losses[-1] < losses[0]


@pytest.mark.slow
def test_quickstart(run, tmp_path):
    scope, text = run("quickstart", "--steps=4", f"--dump={tmp_path}")
    assert losses_in(text)[-1] < losses_in(text)[0]
    assert "Speedup" in text
    assert "sizes vary" in text
    assert len({transfer.source for transfer in scope["plan"].transfers}) >= 2
    assert (tmp_path / "report.html").exists()


@pytest.mark.slow
def test_stream(run, tmp_path):
    scope, _ = run("stream", "--steps=6", f"--plot={tmp_path / 'losses.png'}")
    exact, delayed = (losses for _, losses in scope["curves"].values())
    assert exact[0] == pytest.approx(delayed[0])
    assert exact[1] != delayed[1]
    assert delayed[-1] < delayed[0]
    assert (tmp_path / "losses.png").exists()


@pytest.mark.slow
@pytest.mark.cuda_too
def test_finetune(run, distilgpt2):
    scope, text = run("finetune", "--steps=2")
    assert "The losses follow eager's." in text
    if torch.cuda.device_count() > 1:
        assert {str(each.device) for each in scope["model"].parameters()} == {"cuda:0", "cuda:1"}


@pytest.mark.slow
@pytest.mark.long
def test_qlora(run):
    download("google-t5/t5-small")
    scope, text = run("qlora", "--steps=2")
    assert "The losses follow eager's." in text
    assert max(scope["placed"].plans[0].peak_memory.values()) <= scope["BUDGET"] < scope["unquantized"]


@pytest.mark.slow
@pytest.mark.simulated
def test_whole_data_set_needs_a_quarter_of_what_eager_does(run):
    fxplace.CostModel.measure([A])  # Its probes are no part of the step.
    gc.collect()
    strict.reset()
    held = strict.used(0)
    scope, text = run("whole_data_set", f"--device={A}")
    assert "The input gradients equal eager's." in text
    lean = strict.peak(0) - held
    scope["step"](scope["data"].detach().to(A).requires_grad_())
    assert lean <= (strict.peak(0) - held) / 4


@pytest.mark.slow
def test_whole_data_set_on_a_host_worker_recomputes(run):
    assert "backward recomputes" in run("whole_data_set", "--device=cpu")[1]


def losses_under_torchrun(name, *arguments):
    rendezvous = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *rendezvous, EXAMPLES / f"{name}.py", *arguments]
    return losses_in(subprocess.run(command, capture_output=True, text=True, check=True, timeout=400).stdout)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["two_hosts", "from_ddp"])
def test_under_torchrun(name):
    losses = losses_under_torchrun(name)
    assert len(losses) == 20
    assert losses[-1] < losses[0]


@pytest.mark.slow
@pytest.mark.long
def test_trl_under_torchrun(distilgpt2, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    losses = losses_under_torchrun("with_trl", "--steps=2")
    assert len(losses) == 2
    assert max(losses) < 7, "an untrained model has 10.8"


@pytest.mark.slow
@pytest.mark.long
def test_cutting_the_link_and_resuming():
    done = subprocess.run([sys.executable, EXAMPLES / "cut_the_link.py"], capture_output=True, text=True, timeout=400)
    if done.returncode == 77:
        pytest.skip(done.stdout)
    assert "The losses equal those of the unbroken run." in done.stdout, done.stderr
