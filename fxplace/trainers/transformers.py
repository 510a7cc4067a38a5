"""Hugging Face's Trainer and its subclasses, with fxplace in place of DDP."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fxplace.errors import FxplaceError
from fxplace.trainers import trl_head
from fxplace.trainers.accelerate import Accelerator
from fxplace.trainers.placed_training import is_on_ranks

__all__ = ["place"]


def place(trainer: Any, **settings: Any) -> None:
    """Compile the `compute_loss` of a trainer that has not yet run. `settings` are those of `fxplace.compile`."""
    if isinstance(trainer.accelerator, Accelerator) or trainer.model_wrapped is not trainer.model:
        raise FxplaceError("this trainer has been placed, or has run. Call `place` once, right after building it.")
    if trainer.args.auto_find_batch_size or trainer.model_init is not None:
        raise FxplaceError(
            "`place` needs one model and one batch size. Leave out `auto_find_batch_size` and `model_init`."
        )
    accelerator = trainer.accelerator
    accelerator.__class__ = Accelerator
    accelerator._take_over()
    # As for a model that is spread over GPUs already, which Trainer neither moves nor wraps.
    trainer.is_model_parallel, trainer.place_model_on_device = True, False
    trainer.args._n_gpu = min(trainer.args.n_gpu, 1)
    trainer._train_batch_size = trainer.args.train_batch_size
    trainer.args.average_tokens_across_devices = True  # The loss is that of all ranks' rows.
    trl_head.replace_within(lambda: accelerator._is_in_step)
    collators = [kind.__name__ for kind in type(trainer.data_collator).__mro__ if kind.__module__.startswith("trl.")]
    if collators and is_on_ranks():
        trainer._prepare_inputs = functools.partial(_padded_alike, trainer, trainer._prepare_inputs)
    if "DataCollatorForPreference" in collators and is_on_ranks():
        trainer.compute_loss = _on_pairs(trainer.compute_loss, accelerator.compile(**settings))
    else:
        trainer.compute_loss = accelerator.compile(trainer.compute_loss, **settings)


def _padded_alike(trainer: Any, prepare: Callable[[Any], Any], inputs: Any) -> Any:
    """TRL's loss needs one length for all rows. Its collators pad on the right, and this goes on where they stop."""
    inputs, collator = prepare(inputs), trainer.data_collator
    if not hasattr(collator, "pad_token_id") or "input_ids" not in inputs:
        return inputs
    fillers = {"input_ids": collator.pad_token_id, "labels": -100, "shift_labels": -100}
    pad, shape = trainer.accelerator.pad_across_processes, inputs["input_ids"].shape
    by_token = [key for key, each in inputs.items() if isinstance(each, Tensor) and each.shape == shape]
    return {**inputs, **{key: pad(inputs[key], 1, fillers.get(key, 0)) for key in by_token}}


def _on_pairs(compute_loss: Callable[..., Any], compile: Callable[..., Any]) -> Callable[..., Any]:
    """TRL puts a batch's chosen answers first and its rejected ones last, so the halves must be joined one by one."""

    @compile
    def step(model: Any, halves: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        inputs = {key: _joined(*each) if type(each) is tuple else each for key, each in halves.items()}
        return compute_loss(model, inputs, *args, **kwargs)

    def on_halves(model: Any, inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        rows = len(inputs["input_ids"])
        is_paired = {key: isinstance(each, Tensor) and each.shape[:1] == (rows,) for key, each in inputs.items()}
        if "pixel_values" in inputs:
            raise FxplaceError("pairs of answers with images cannot be joined across ranks. Train in one process.")
        halves = {
            key: tuple(map(Tensor.clone, each.chunk(2))) if is_paired[key] else each for key, each in inputs.items()
        }
        return step(model, halves, *args, **kwargs)

    return on_halves


def _joined(chosen: Tensor, rejected: Tensor) -> Tensor:
    return torch.stack([chosen, rejected]).flatten(0, 1)
