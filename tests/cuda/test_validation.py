"""Validation under Lightning and Accelerate gets the precision that the user asked for, wherever the weights lie."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.cuda.steps import GPU, compiled

pytestmark = pytest.mark.filterwarnings("ignore")
PLACEMENTS = pytest.mark.parametrize(
    "rules", [{}, {"*:update": "cpu"}, {"net.1:update": "cpu"}], ids=["on the GPU", "on the host", "on both"]
)
LOADER = DataLoader([(torch.ones(8), 0)] * 4, batch_size=4)


class InSinglePrecision(nn.Linear):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 8), InSinglePrecision(8, 8), nn.Linear(8, 4))
        self.register_buffer("class_weights", torch.ones(4))

    def forward(self, x):
        return self.net(x)


def placed(step, rules):
    return compiled(step, [GPU, "cpu"], placement={"*": GPU, **rules})


def dtypes_of_layers(model):
    """Of their results, in the latest evaluation."""
    found = {}
    for layer in model.net:
        layer.register_forward_hook(lambda layer, _, result: found.update({layer: result.dtype}))
    return found


@PLACEMENTS
def test_lightning(rules):
    lightning = pytest.importorskip("pytorch_lightning")

    class Module(Classifier, lightning.LightningModule):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def loss(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0]), batch[1], self.class_weights)

        training_step = placed(loss, rules)

        def validation_step(self, batch, batch_idx):
            self.log("loss", self.loss(batch, batch_idx))
            assert F.linear(batch[0], self.net[0].weight).dtype is torch.bfloat16

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", precision="bf16-mixed", max_epochs=2, **quiet)
    trainer.fit(model := Module(), LOADER, LOADER)
    found = dtypes_of_layers(model)
    trainer.validate(model, LOADER, verbose=False)
    assert list(found.values()) == [torch.bfloat16, torch.float32, torch.bfloat16]


@PLACEMENTS
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_accelerate(precision, dtype, rules, request):
    accelerate = pytest.importorskip("accelerate")
    reset = accelerate.state.AcceleratorState._reset_state  # It remembers the first precision of the process.
    reset(True)
    request.addfinalizer(lambda: reset(True))
    accelerator, model = accelerate.Accelerator(device_placement=False, mixed_precision=precision), Classifier()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))

    def loss(x, y):
        return F.cross_entropy(model(x), y, model.class_weights)

    (batch,) = LOADER
    accelerator.backward(placed(loss, rules)(*batch))
    optimizer.step()
    found = dtypes_of_layers(model.eval())
    with torch.no_grad():
        assert loss(*batch).isfinite()
    assert list(found.values()) == [dtype, torch.float32, dtype]
    assert not any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
