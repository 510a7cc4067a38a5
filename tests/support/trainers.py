"""Training scripts for each framework. Each runs stock, or with its adapter, and returns all that it has produced.

`settings` are None for the stock run. A step takes `ROWS` rows, however many ranks share them.
"""

import contextlib
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import fxplace
from tests.support.harness import classification, mlp, on_host, training
from tests.support.ranks.parity import R0, RANKS

ROWS = 6


def as_under_torchrun():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, GROUP_RANK="0", WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", TORCHELASTIC_RUN_ID="test")


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def is_on_host():
    """The stock runs, in one process, stay there."""
    return ranks() == 1 or "cuda" not in R0


def labelled(shuffles=False):
    """Five batches, so that an epoch ends in the middle of an accumulation."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(5 * ROWS, 6, generator=generator), torch.randint(3, (5 * ROWS,), generator=generator)
    data = TensorDataset(x, y)
    return DataLoader(data, ROWS // ranks(), sampler=DistributedSampler(data, 1, 0) if shuffles else None)


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), *mlp(8, 8, 3))


def with_accelerate(settings, folder, resumes_from=None, scales=False):
    import accelerate

    from fxplace.trainers.accelerate import Accelerator

    kind = accelerate.Accelerator if settings is None else Accelerator
    accelerator = kind(cpu=is_on_host(), gradient_accumulation_steps=2)
    if scales:  # Accelerate offers fp16 only on accelerators.
        accelerator.scaler = torch.amp.GradScaler(accelerator.device.type, growth_interval=2)
        accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(optimizer.optimizer)
        if settings is not None:
            accelerator._take_over()
    optimizer = torch.optim.SGD((model := normed()).parameters(), lr=0.1, momentum=0.9)
    model, optimizer, loader = accelerator.prepare(model, optimizer, labelled())

    def compute_loss(x, y, boost):
        scores = model(x)
        return F.cross_entropy(scores, y) + boost * model[4].bias.sum(), accelerator.gather(scores.argmax(1) == y).sum()

    compute_loss = compute_loss if settings is None else accelerator.compile(**settings)(compute_loss)
    if resumes_from:
        accelerator.load_state(resumes_from)
    seen = []
    for number, (x, y) in enumerate(loader):
        with accelerator.accumulate(model):
            loss, hits = compute_loss(x, y, torch.tensor(1e35 if scales and number == 2 else 0.0))
            accelerator.backward(loss)
            norm = accelerator.clip_grad_norm_(model.parameters(), 0.3) if accelerator.sync_gradients else None
            optimizer.step()
            optimizer.zero_grad()
        seen.append(on_host([loss, hits, norm, accelerator.optimizer_step_was_skipped]))
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    return on_host([model, optimizer.optimizer, seen, accelerator.scaler])


def with_accelerates_optimizer_in_the_step(settings, *_):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=is_on_host(), device_placement=False)
    world = training(normed(), classification, lambda each: accelerator.prepare(torch.optim.SGD(each, 0.1, 0.9)))
    step = world.step if settings is None else fxplace.compile(world.step, **{"devices": RANKS[:2]} | settings)
    generator = torch.Generator().manual_seed(0)
    step(torch.randn(ROWS, 6, generator=generator), torch.arange(ROWS) % 3)
    return on_host([world.model, world.optimizer])


def with_lightning(settings, folder, resumes_from=None):
    import pytorch_lightning as lightning
    import torchmetrics

    from fxplace.trainers.lightning import Strategy

    logged = []

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = (layers := normed())[:2], layers[2:]
            self.hits = torchmetrics.SumMetric(nan_strategy="disable")

        def configure_optimizers(self):
            return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], lr=0.1, momentum=0.9)

        def training_step(self, batch, batch_idx):
            loss = F.cross_entropy(scores := self.head(self.backbone(batch[0])), batch[1])
            self.hits.update((scores.argmax(1) == batch[1]).sum())
            self.log_dict({"loss": loss, "hits": self.hits}, on_step=False, on_epoch=True, sync_dist=True)
            return loss

        def validation_step(self, batch, batch_idx):
            loss = F.cross_entropy(self.head(self.backbone(batch[0])), batch[1], reduction="sum")
            self.log("validation", loss, reduce_fx="sum", sync_dist=True)

        def on_train_epoch_end(self):
            logged.append(on_host(dict(self.trainer.callback_metrics)))

    callbacks = [
        lightning.callbacks.BackboneFinetuning(unfreeze_backbone_at_epoch=1, train_bn=False),
        lightning.callbacks.ModelCheckpoint(folder, "last", enable_version_counter=False),
        lightning.callbacks.EarlyStopping("validation", patience=9),
    ]
    trainer = lightning.Trainer(
        strategy="auto" if settings is None else Strategy(**settings),
        accelerator="cpu" if is_on_host() else "cuda",
        devices=ranks(),
        max_epochs=3 if resumes_from else 2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.3,
        callbacks=callbacks,
        **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False),
    )
    shuffled = labelled(shuffles=ranks() == 1)  # As the sampler does that Lightning adds on ranks.
    trainer.fit(model := Classifier(), shuffled, labelled(), ckpt_path=resumes_from and resumes_from / "last.ckpt")
    saved = torch.load(folder / "last.ckpt", map_location="cpu", weights_only=False)
    return on_host([model.state_dict(), logged, saved["state_dict"], saved["optimizer_states"]])


def with_trainer(settings, folder, resumes_from=None, kind="pairs", bf16=False):
    """`kind` names one of TRL's trainers, or is "pairs" for a subclass of Trainer that ranks TRL's pairs itself."""
    import accelerate
    import datasets
    import huggingface_hub
    import peft
    import safetensors.torch
    import tokenizers
    import transformers
    import trl
    import trl.trainer.dpo_trainer

    from fxplace.trainers.transformers import place

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(each): each for each in range(32)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    torch.manual_seed(0)

    def text(row):
        """Each step has one long row, so the ranks pad to different lengths, and one plan serves every step."""
        length = int(torch.randint(2, 5, ())) if row % ROWS else 5
        return "".join(f"{word} " for word in torch.randint(2, 32, (length,)).tolist())

    def model():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))

    class Ranking(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            scores = (model(inputs["input_ids"]).squeeze(2) * inputs["attention_mask"]).sum(1)
            chosen, rejected = scores.chunk(2)
            return -F.logsigmoid(chosen - rejected).mean() * self.accelerator.num_processes

        def prediction_step(self, model, inputs, *args, **kwargs):
            with torch.no_grad():
                return self.compute_loss(model, self._prepare_inputs(inputs)), None, None

    def reward(completion_ids, **_):
        return [float(sum(each) % 5) for each in completion_ids]

    columns = {"SFT": ("prompt", "completion"), "GRPO": ("prompt",)}.get(kind, ("prompt", "chosen", "rejected"))
    data = datasets.Dataset.from_list([{column: text(row) for column in columns} for row in range(4 * ROWS)])
    arguments = getattr(trl, f"{kind}Config", transformers.TrainingArguments)(
        folder,
        use_cpu=is_on_host(),
        train_sampling_strategy="sequential",
        bf16=bf16,
        optim="sgd",
        optim_args="momentum=0.9",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0.05,
        max_steps=4 if resumes_from else 2,
        gradient_accumulation_steps=2,
        **dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), ROWS // ranks()),
        eval_strategy="epoch" if kind == "pairs" else "no",
        remove_unused_columns=kind != "pairs",
        logging_steps=1,
        disable_tqdm=True,
        **{"num_generations": 3, "max_completion_length": 4} if kind == "GRPO" else {},
    )
    if kind == "pairs":
        rows = [{f"{key}_ids": tokenizer(each).input_ids for key, each in row.items()} for row in data]
        collator = trl.trainer.dpo_trainer.DataCollatorForPreference(pad_token_id=0)
        trainer = Ranking(nn.Sequential(nn.Embedding(32, 4), *mlp(4, 4, 1)), arguments, collator, rows, rows[:ROWS])
    else:
        lora = peft.LoraConfig(task_type="CAUSAL_LM")
        given = {"args": arguments, "train_dataset": data, "processing_class": tokenizer, "peft_config": lora}
        trainer = getattr(trl, f"{kind}Trainer")(model(), **given, **{"reward_funcs": reward} if kind == "GRPO" else {})
    if ranks() > 1:  # On GPUs it takes the group that the tests have started for NCCL's.
        accelerate.PartialState().backend = "gloo"
    if settings is not None:
        place(trainer, **settings)
    with contextlib.redirect_stdout(None):
        trainer.train(resumes_from and str(resumes_from / "checkpoint-2"))
    trainer.accelerator.wait_for_everyone()
    (saved,) = (folder / f"checkpoint-{arguments.max_steps}").glob("*.safetensors")
    varying = ("runtime", "second", "flos", "time")
    logs = [
        {key: value for key, value in entry.items() if not any(word in key for word in varying)}
        for entry in trainer.state.log_history
    ]
    return on_host([trainer.model.state_dict(), logs, safetensors.torch.load_file(saved)])
