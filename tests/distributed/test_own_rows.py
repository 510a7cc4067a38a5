"""`batch="per_rank"`: each rank passes its own rows, and gets eager's result on them all."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fxplace
from fxplace.driver import compile as driver
from tests.support import harness, varying
from tests.support.calls import record_calls
from tests.support.harness import assert_same, mlp, on_host, training
from tests.support.ranks.launch import on_ranks
from tests.support.ranks.parity import (
    R0,
    R1,
    R2,
    R3,
    RANKS,
    assert_whole_state_same,
    between_ranks,
    compiled,
    small,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:fxplace")


def own(value, rows, dim=0):
    return value.split(list(rows), dim)[dist.get_rank()]


def train_on_own_rows(build, make_batch, counts, **settings):
    """The step must return its loss, and the model's output with a row for each sample."""
    eager, placed = twins(build, batch="per_rank", **settings)
    for rows in counts:
        batch = make_batch(sum(rows))
        loss, output = placed.step(*(own(each, rows).clone() for each in batch))
        expected_loss, expected_output = eager.step(*batch)
        assert_same(on_host([loss, output]), on_host([expected_loss, own(expected_output, rows)]), f"rows {rows}")
    placed.step.gather()
    assert_whole_state_same(placed, eager)
    return placed.step


def with_output(model, loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(x, y):
        optimizer.zero_grad()
        (value := loss(output := model(x), y)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return value, output

    return SimpleNamespace(model=model, optimizer=optimizer, step=step)


def classifier():
    return with_output(mlp(6, 10, 12, 4), lambda scores, labels: F.cross_entropy(scores, labels, ignore_index=0))


def labelled(rows):
    return torch.randn(rows, 6), torch.arange(1, rows + 1).square() % 4


def paired(rows):
    return torch.randn(rows, 6), torch.randn(rows, 4)


@on_ranks(3)
def test_replicas_weigh_every_label_alike_and_no_row_travels():
    counts = [(4, 4, 4), (5, 1, 3), (2, 0, 7), (1, 1, 1), (4, 4, 4)]
    with pytest.MonkeyPatch.context() as monkeypatch:
        captures = record_calls(monkeypatch, driver, "load_or_capture")
        step = train_on_own_rows(classifier, labelled, counts, placement={"*": RANKS[:3]}, microbatches=6)
    assert len(captures) == 1
    moved = [transfer for transfer in between_ranks(step.plans[0]) if transfer.microbatch is not None]
    assert moved == []


@pytest.mark.slow
@pytest.mark.cuda_too
@pytest.mark.parametrize(
    "placement", [{"*": [R2, R3], "0-1": [R0, R1]}, {"*": R3, "0-1": R1}, None], ids=["two-by-two", "pipeline", "free"]
)
@on_ranks(4)
def test_own_rows_mix_with_pipelines(placement):
    train_on_own_rows(classifier, labelled, [(3, 2, 4, 1), (2, 2, 2, 2)], placement=placement, microbatches=7)


@pytest.mark.slow
@pytest.mark.cuda_too
@on_ranks(2)
def test_batch_norm_and_a_contrastive_loss_see_every_ranks_rows():
    def contrastive(output, y):
        return F.cross_entropy(output @ y.T, torch.arange(len(y)))

    def build():
        return with_output(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)), contrastive)

    train_on_own_rows(build, paired, [(3, 5), (4, 2)], devices=[R1, R0], placement={"*": [R1, R0]}, microbatches=4)


@pytest.mark.slow
@on_ranks(2)
def test_the_batch_is_written_to_and_gets_its_gradient_and_whole_arguments_stay_whole():
    model, rows = nn.Linear(3, 3), (2, 3)

    def step(batch, table):
        batch["seen"].add_(1)
        (loss := (model(batch.pop("x")) @ table).square().mean()).backward()
        return loss

    placed = compiled(step, batch="per_rank", batch_dim={"batch": 1, "table": None}, placement={"*": [R0, R1]})
    x, seen, table = torch.randn(4, 5, 3, requires_grad=True), torch.zeros(1, 5), torch.randn(3, 2)
    expected = step({"x": x, "seen": seen.clone()}, table)
    batch = {"x": (mine := own(x.detach(), rows, 1).requires_grad_()), "seen": own(seen, rows, 1).clone()}
    assert_same(on_host([placed(batch, table), mine.grad]), on_host([expected, own(x.grad, rows, 1)]))
    assert (list(batch), batch["seen"].tolist()) == (["seen"], [[1] * rows[dist.get_rank()]])


@pytest.mark.parametrize(
    ("name", "placement"), [("gpt2", {"*": [R0, R1]}), ("bert", {"*": R1, "bert.embeddings": R0})], ids=["gpt2", "bert"]
)
@pytest.mark.slow
@on_ranks(2)
def test_each_rank_pads_to_its_own_longest(name, placement):
    def build():
        return training(varying.world(name).model, lambda model, batch: model(**batch).loss)

    eager, placed = twins(build, batch="per_rank", placement=placement, microbatches=4)
    for rows, lengths in [((3, 2), (7, 4)), ((2, 4), (5, 9)), ((2, 2), (6, 6))]:
        mask = torch.cat(
            [
                torch.arange(max(lengths)) < torch.arange(n, n - r, -1)[:, None]
                for r, n in zip(rows, lengths, strict=True)
            ]
        )
        tokens = torch.randint(1, 20, mask.shape) * mask
        whole = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
        mine = {key: own(value, rows)[:, : lengths[dist.get_rank()]].clone() for key, value in whole.items()}
        assert_same(on_host(placed.step(mine)[0]), on_host(eager.step(whole)[0]))
    placed.step.gather()
    assert_whole_state_same(placed, eager)


class Positioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.layer = nn.Parameter(torch.randn(9, 3)), nn.Linear(3, 3)

    def forward(self, x):
        return self.layer(x + self.positions[: x.shape[1]])


@pytest.mark.slow
@on_ranks(2)
def test_lengths_may_differ_where_no_op_mixes_the_rows():
    def masked(model, x, mask):
        return (model(x).square().sum(2) * mask).sum() / mask.sum()

    eager, placed = twins(lambda: training(Positioned(), masked), batch="per_rank", placement={"*": [R0, R1]})
    for lengths in [(4, 4), (3, 6), (8, 5), (1, 5), (1, 1)]:
        x = torch.randn(4, max(lengths), 3)
        mask = torch.arange(max(lengths)) < torch.tensor(lengths).repeat_interleave(2)[:, None]
        mine = (own(each, (2, 2))[:, : lengths[dist.get_rank()]] for each in (x, mask))
        assert_same(on_host(placed.step(*mine)[0]), on_host(eager.step(x, mask)[0]))
    placed.step.gather()
    assert_whole_state_same(placed, eager)


MIXING = {
    "mean": (torch.mean, r"test_own_rows.py:\d+: `\w+` mixes the samples of all ranks, and `\S+.shape\[1\]` differs"),
    "sort": (lambda y: y.sort(0).values.sum(), "`sort` mixes the samples"),
    "branch": (lambda y: y.sum() if y.shape[1] > 4 else -y.sum(), r"the ops that the step runs: .*own_rows.py:\d+"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", MIXING)
@on_ranks(2)
def test_lengths_that_differ_are_refused_by_name_where_they_matter(case):
    loss, words = MIXING[case]
    model = Positioned()
    before = copy.deepcopy(model.state_dict())
    step = compiled(training(model, lambda model, x: loss(model(x))).step, batch="per_rank")
    with pytest.raises(fxplace.FxplaceError, match=words):
        step(torch.ones(2, 3 + 3 * dist.get_rank(), 3))
    assert_same(dict(model.state_dict()), dict(before))


@pytest.mark.slow
@on_ranks(2)
def test_check_runs_eager_on_the_joined_rows():
    step = compiled(classifier().step, batch="per_rank", placement={"*": [R0, R1]})
    fxplace.check(step, [own(each, (3, 5)) for each in labelled(8)])
    assert step.plans[0].microbatches == 2


@pytest.mark.slow
@on_ranks(2)
def test_real_batches_have_images_beside_text_and_lists_of_boxes():
    def build():
        norm = nn.BatchNorm1d(4).eval()
        model = nn.ModuleDict({"words": nn.Embedding(4, 4), "norm": norm, "tower": nn.Linear(5, 4)})

        def loss(model, batch):
            ids = batch["ids"]
            text = model.norm(model.words(ids).transpose(1, 2)).transpose(1, 2)
            text = text.masked_scatter((ids == 3)[..., None], model.tower(batch["images"]))
            areas = torch.stack([each["boxes"].sum() for each in batch["targets"]]) if "targets" in batch else 1
            return (text.square().mean((1, 2)) * areas).mean()

        return training(model, loss)

    def batch_of(rows, has_boxes=False):
        batch = {"ids": torch.tensor([ids for ids, _ in rows], dtype=torch.int64).view(-1, 2)}
        batch["images"] = torch.cat([torch.empty(0, 5), *(torch.ones(ids.count(3), 5) * boxes for ids, boxes in rows)])
        batch["targets"] = [{"boxes": torch.full((boxes, 4), 0.1)} for _, boxes in rows]
        return {key: batch[key] for key in ["ids"] + ["images"] * bool(len(batch["images"])) + ["targets"] * has_boxes}

    eager, placed = twins(build, batch="per_rank", placement={"*": [R0, R1]})
    a, b, c, d = ([3, 3], 1), ([0, 1], 2), ([2, 3], 3), ([1, 1], 0)
    for by_rank, has_boxes in ([[b, d], [a, c, b]], True), ([[c, b, a], []], False):
        expected = eager.step(batch_of([row for rows in by_rank for row in rows], has_boxes))
        assert_same(on_host(placed.step(batch_of(by_rank[dist.get_rank()], has_boxes))), on_host(expected))
        assert_whole_state_same(placed, eager)
    with pytest.raises(fxplace.FxplaceError, match="no samples on any rank"):
        placed.step(batch_of([]))
    with pytest.raises(fxplace.PeerError, match=r"'images'\]`.*other sizes differ"):
        placed.step(batch_of([a]) | {"images": torch.ones(2, 5 + dist.get_rank())})


def test_a_list_that_could_be_rows_or_have_them_is_refused():
    step = fxplace.compile(lambda x, boxes: x, devices=[R0, R1], batch="per_rank", cost_model=harness.COSTS)
    with pytest.raises(fxplace.FxplaceError, match="`boxes` has as many items as there are samples"):
        step.plan(torch.ones(2, 3), [torch.ones(2, 4), torch.ones(2, 4)])


def test_in_one_process_the_two_ways_are_the_same():
    harness.against_eager(small, harness.random_batches((8, 6), (8, 3)), batch="per_rank", microbatches=3)
