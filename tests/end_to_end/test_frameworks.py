"""Trainer, Lightning and Accelerate around a compiled step, against the same script without it."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader, TensorDataset

from fxplace.driver import compile as driver
from fxplace.runtime import state
from tests.support import harness
from tests.support.calls import record_calls
from tests.support.harness import A, B, assert_same, compiled, mlp, on_host

pytestmark = pytest.mark.filterwarnings("ignore")


def placing(first):
    return lambda step: compiled(step, placement={"*": B, first: A}, microbatches=2)


def both_ways(script, place):
    seen = []
    for decorate in (lambda step: step, place):
        torch.manual_seed(0)
        seen.append(on_host(script(decorate)))
    assert_same(seen[1], seen[0], rtol=1e-4, atol=1e-5)


def labelled(batch_size=4):
    """Five batches, so that an epoch ends in the middle of an accumulation."""
    return DataLoader(TensorDataset(torch.randn(20, 6), torch.randint(3, (20,))), batch_size)


@pytest.mark.slow
@pytest.mark.cuda_too
@pytest.mark.parametrize("has_lora", [False, True])
def test_trainer_accumulates_evaluates_saves_and_resumes(has_lora, tmp_path, monkeypatch):
    import peft

    def script(decorate):
        class Trainer(transformers.Trainer):
            compute_loss = decorate(transformers.Trainer.compute_loss)

        rows = torch.randint(32, (24, 8))
        data = [{"input_ids": row, "labels": row.where(row > 8, -100)} for row in rows]
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        schedule = {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "logging_steps": 1}
        sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "gradient_accumulation_steps": 2}
        settings = transformers.TrainingArguments(folder, use_cpu=True, optim="rmsprop", **schedule, **sizes)
        outcomes = []
        for checkpoint in (None, str(folder / "checkpoint-2")):
            torch.manual_seed(0)
            config = transformers.LlamaConfig(
                vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
            )
            model = transformers.LlamaForCausalLM(config)
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if has_lora else model
            model.hf_device_map = {"first": 0, "last": 1}
            trainer = Trainer(model, settings, train_dataset=data[8:], eval_dataset=data[:8])
            trainer.train(checkpoint)
            if hasattr(Trainer.compute_loss, "plans"):
                assert {str(each.device) for each in model.parameters()} == {A, B}
            history = [
                [entry.get(key) for key in ("loss", "eval_loss", "grad_norm")] for entry in trainer.state.log_history
            ]
            outcomes.append([model, history])
        return outcomes

    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)  # The simulated devices have no cache.
    monkeypatch.setattr(peft.peft_model, "infer_device", lambda: "cpu")  # safetensors does not know them.
    captures = record_calls(monkeypatch, driver, "load_or_capture")
    both_ways(script, placing("base_model.model.model.layers" if has_lora else "model.layers"))
    assert len(captures) == 4, "one for training and one for evaluation, in each of two runs"


@pytest.mark.parametrize("is_automatic", [True, False])
def test_lightning_with_logging_and_metrics(is_automatic, monkeypatch):
    lightning, torchmetrics = map(pytest.importorskip, ("pytorch_lightning", "torchmetrics"))

    def script(decorate):
        logged = []

        class Classifier(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net, self.automatic_optimization = mlp(6, 8, 3), is_automatic
                self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
                self.area = torchmetrics.AUROC("multiclass", num_classes=3)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

            @decorate
            def training_step(self, batch, batch_idx):
                loss = F.cross_entropy(scores := self.net(batch[0]), batch[1])
                if not is_automatic:
                    self.optimizers().zero_grad()
                    self.manual_backward(loss)
                    self.optimizers().step()
                self.area.update(scores, batch[1])
                self.log("now", self.accuracy(scores, batch[1]))
                self.log_dict(
                    {"loss": loss, "accuracy": self.accuracy, "area": self.area}, on_step=False, on_epoch=True
                )
                return loss

            def validation_step(self, batch, batch_idx):
                self.log("validation", F.cross_entropy(self.net(batch[0]), batch[1]))

            def on_train_epoch_end(self):
                logged.append(on_host(dict(self.trainer.callback_metrics)))

        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        automatic = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5} if is_automatic else {}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, **quiet, **automatic)
        trainer.fit(model := Classifier(), labelled(), labelled())
        return model, logged, trainer.global_step

    captures = record_calls(monkeypatch, driver, "load_or_capture")
    both_ways(script, placing("net.0"))
    assert len(captures) <= 4, "what the metrics keep must not give each call another path"


@pytest.mark.parametrize("is_whole_step", [False, True])
def test_accelerates_standard_loop(is_whole_step, monkeypatch):
    accelerate = pytest.importorskip("accelerate")

    def script(decorate):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2, device_placement=False)
        optimizer = torch.optim.SGD((model := mlp(6, 8, 3)).parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, labelled(), scheduler)

        def compute_loss(x, y):
            return harness.classification(model, x, y)

        def step(x, y):
            with accelerator.accumulate(model):
                accelerator.backward(loss := compute_loss(x, y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            return loss.detach()

        step, compute_loss = (decorate(step), compute_loss) if is_whole_step else (step, decorate(compute_loss))
        losses = [step(*batch) for _ in range(3) for batch in loader]
        return model, optimizer.optimizer, losses, scheduler.get_last_lr()

    moves, captures = record_calls(monkeypatch, state, "move"), record_calls(monkeypatch, driver, "load_or_capture")
    both_ways(script, placing("0"))
    assert len(captures) <= (4 if is_whole_step else 1)
    assert len(moves) == 4 * len(captures), "each plan looks at each parameter once"


def test_a_scaler_that_is_stepped_outside():
    def script(decorate):
        model, scaler = mlp(6, 8, 3), torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        step = decorate(lambda x, y: scaler.scale(harness.classification(model, x, y)).backward())
        for batch in labelled():
            optimizer.zero_grad()
            step(*batch)
            scaler.step(optimizer)
            scaler.update()
        return model, scaler

    both_ways(script, lambda step: compiled(step, devices=["cpu:0", "cpu:1"], microbatches=2))
