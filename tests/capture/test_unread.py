"""Only what the step reads can cause a capture, and all that it reads does."""

import collections
import copy
import dataclasses
import json
import operator
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf

from fxplace.capture.guards import Inventory
from tests.support import zoo
from tests.support.calls import record_calls
from tests.support.harness import A, against_eager, compiled, mlp, training

X = torch.randn(2, 4)
pytestmark = pytest.mark.filterwarnings("ignore:fxplace")


def run(loss, batches):
    return against_eager(lambda: training(mlp(4, 4), loss), batches, devices=[A])


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    extra: object


UNREAD = {
    "text": lambda call: f"text {call}",
    "number": lambda call: call,
    "texts": lambda call: ["a"] * call,
    "records": lambda call: [{"id": call}, {"id": str(call)}],
    "objects": lambda call: [random.Random(call).getstate()],
    "table": lambda call: {str(call): call},
}


@pytest.mark.parametrize("name", UNREAD)
@pytest.mark.parametrize("holder", [Record, SimpleNamespace, dict, collections.UserDict])
def test_an_unread_part_of_a_batch(captures, holder, name):
    def loss(model, batch):
        return model(batch.x if hasattr(batch, "x") else batch["x"]).sum()

    run(loss, [(holder(x=X, extra=UNREAD[name](call)),) for call in range(4)])
    assert len(captures) == 1


def test_an_unread_argument(captures):
    model = mlp(4, 4)
    step = compiled(lambda x, texts, index: model(x).sum().backward() or model.zero_grad(), devices=[A])
    for call in range(3):
        step(X, ["a"] * call, call)
    assert len(captures) == 1


def test_a_batch_that_is_moved_and_handed_back(captures):
    def step(batch):
        return {key: value.to(A) * 2 if torch.is_tensor(value) else value for key, value in batch.items()}

    batches = [({"x": X, "prompt": [f"text {call}"], "id": call},) for call in range(3)]
    against_eager(lambda: SimpleNamespace(step=step), batches, devices=[A])
    assert len(captures) == 1


@pytest.mark.slow
def test_a_tokenizers_output(captures):
    import tokenizers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "cat": 1, "dog": 2}, unk_token="?"))
    tokenizer, model = hf.PreTrainedTokenizerFast(tokenizer_object=backend), zoo.gpt2()[0].eval()
    step = compiled(torch.no_grad()(lambda batch: model(**batch).logits), devices=["cpu"])
    for word in ("cat", "dog", "tree"):
        batch = tokenizer([word, word], return_tensors="pt")
        torch.testing.assert_close(step(batch), model(**batch).logits)
    assert len(captures) == 1


def test_a_long_list_beside_the_key_that_is_read_is_not_walked(monkeypatch, captures):
    state, model = {"weight": 2.0, "seen": 0, "history": list(range(100_000))}, mlp(4, 4)

    def step(x):
        state["seen"] += 1
        with torch.no_grad():
            return model(x) * state["weight"]

    placed, visits = compiled(step, devices=[A]), record_calls(monkeypatch, Inventory, "describe")
    for _ in range(4):
        placed(X)
        state["history"].append(0)
    assert (state["seen"], len(state["history"]), len(captures)) == (4, 100_004, 2)
    assert len(visits) < 200


def test_a_growing_list_of_tensors_stops_causing_captures(captures):
    state = {"weight": 2.0, "losses": [X]}
    step = compiled(lambda x: x * state["weight"], devices=[A])
    for _ in range(5):
        state["losses"].append(step(X))
    assert len(captures) == 2


@pytest.mark.slow
def test_saving_a_model_causes_no_capture_but_a_field_that_is_read_does(captures, tmp_path):
    model, loss, batch = zoo.gpt2()
    model.eval()
    step = compiled(torch.no_grad()(lambda batch: loss(model, batch) * model.config.hidden_size), devices=["cpu"])
    before = step(*batch)
    model.save_pretrained(tmp_path)
    step(*batch)
    assert len(captures) == 1
    model.config.n_embd *= 2
    torch.testing.assert_close(step(*batch), 2 * before)


def swallowing(value):
    try:
        return len(value)
    except BaseException:
        return 1


READS = [
    ("a", "bb", len),
    ("a", "bb", swallowing),
    ("a", "b", lambda value: 1 + (value == "a")),
    ("a", "b", lambda value: 1 + (value in "abc"[:1])),
    ("a", "b", lambda value: {"a": 1, "b": 2}[value]),
    ("a", "bb", lambda value: len("-".join([value, "c" + value]))),
    ("a", "bb", lambda value: len(json.dumps([value]))),
    ("a", "", lambda value: 1 + bool(value)),
    (2, 3, lambda value: value),
    (2.0, 3.0, lambda value: 1 / value),
    (2, 3, lambda value: sum(range(value))),
    (2, 3.0, lambda value: 1 + isinstance(value, int)),
    ([1], [2, 3], lambda value: torch.tensor(value).sum()),
    ([1], [2, 3], lambda value: sum([0, *copy.deepcopy(value)])),
    ({"k": 1}, {"k": 2}, operator.itemgetter("k")),
    (np.ones(2), np.ones(3), lambda value: float(np.sum(value))),
]


@pytest.mark.parametrize(("first", "second", "read"), READS)
def test_a_value_that_is_read_without_its_name(first, second, read):
    model = mlp(4, 4)

    @torch.no_grad()
    def step(batch):
        x, value = batch.values()
        return model(x) * read(value)

    batches = [{"x": X, "extra": value} for value in (first, second, first)]
    expected, placed = list(map(step, batches)), compiled(step, devices=["cpu"])
    torch.testing.assert_close(list(map(placed, batches)), expected)


def test_a_test_of_type_or_identity_sees_the_value():
    def loss(model, batch):
        return model(batch["x"]).sum() * sum(type(value) is list for value in batch.values())

    run(loss, [({"x": X, "extra": []},), ({"x": X, "extra": [1]},)])


def test_another_thread_can_read_a_hidden_value():
    state, seen, asked, answered = {"weight": 2.0, "history": list(range(20))}, [], *map(threading.Semaphore, (0, 0))

    def bystander():
        asked.acquire()
        seen.append(sum(state["history"]))
        answered.release()

    def step(x):
        asked.release()
        answered.acquire(timeout=10)
        return x * state["weight"]

    threading.Thread(target=bystander, daemon=True).start()
    compiled(step, devices=["cpu"]).plan(X)
    assert seen == [190]


def test_a_counter_that_is_printed_now_and_then(captures, capsys):
    def step(x, i):
        if i % 3 == 0:
            print(f"step {i:02d}:", "of " + str(i + 1), i)
        return x + 1

    placed = compiled(step, devices=[A])
    for i in range(10):
        placed(X, i)
    assert capsys.readouterr().out == "".join(f"step {i:02d}: of {i + 1} {i}\n" for i in range(0, 10, 3))
    assert len(captures) == 3


def test_text_from_a_counter_may_be_a_key(capsys):
    def step(x, i):
        print(name := f"task{i}", {"task1": "one"}.get(f"task{i}"), len(f"{i * 5}"))
        return x * {"task2": 2}.get(name, 1)

    placed = compiled(step, devices=["cpu"])
    for i in range(4):
        torch.testing.assert_close(placed(X, i), step(X, i))
        ours, eagers = capsys.readouterr().out.splitlines()
        assert ours == eagers


def test_the_marks_of_torch_compile_on_a_batch_cost_no_capture(captures):
    batches = [torch.randn(2, 4) for _ in range(4)]
    for batch in batches[1:]:
        torch._dynamo.mark_dynamic(batch, 0)
    run(lambda model, x: model(x).sum(), [(batch,) for batch in batches])
    assert len(captures) == 1


def test_each_batch_brings_its_own_attributes():
    """The batches die at once, so one may get the address of the last."""
    step = compiled(lambda x: x * x.scales[0], devices=[A])

    def scaled(scale):
        batch = torch.ones(2)
        batch.scales = [scale]
        return step(batch)[0].item()

    with pytest.warns(UserWarning, match="x is another tensor"):
        assert [scaled(scale) for scale in (2.0, 3.0, 4.0, 5.0)] == [2.0, 3.0, 4.0, 5.0]
