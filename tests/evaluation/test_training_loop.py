"""An audit for each epoch gives the figure of an audit alone, and leaves training as it was."""

import copy
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from small_models import digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import feint
from feint.models.weights import load_weights, read_weights

X, Y = digits()
TRAINING, VALIDATION = TensorDataset(X[:400], Y[:400]), TensorDataset(X[400:440], Y[400:440])
QUICK = {"eps": 8 / 255, "limit": 256, "effort": "quick", "skip": ["tampering"]}


def network():
    torch.manual_seed(0)
    hidden = nn.Linear(64, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(24, 10))


def same(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


def test_in_a_plain_loop_under_inference_mode_and_autocast():
    def train(audited):
        model, seen = network(), []
        optimiser = torch.optim.Adam(model.parameters(), 0.03)
        for _ in range(2):
            for x, y in DataLoader(TRAINING, 50, shuffle=True):
                F.cross_entropy(model(x), y).backward()
                optimiser.step()
                optimiser.zero_grad(set_to_none=False)
            with torch.inference_mode(), torch.autocast("cpu"):
                data = X[400:440].clone(), Y[400:440].clone()
                if audited:
                    seen.append(
                        (copy.deepcopy(model.state_dict()), feint.audit(model, data, **QUICK))
                    )
                assert torch.is_autocast_enabled("cpu") and torch.is_inference_mode_enabled()
        return model, seen

    (model, seen), (plain, _) = train(True), train(False)
    assert model.training and same(model, plain)
    for state, result in seen:
        plain.load_state_dict(state)
        alone = feint.audit(plain, VALIDATION, **QUICK)
        assert 0 < alone.robust_accuracy < alone.clean_accuracy
        assert torch.equal(result.sizes, alone.sizes)
        assert result.search["gradients"] == alone.search["gradients"]


@pytest.mark.filterwarnings("ignore")
def test_the_manuals_callback_for_lightning(tmp_path):
    lightning, names = pytest.importorskip("lightning"), {}
    page = (Path(__file__).parents[2] / "docs/training.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[1], names)

    class Module(lightning.LightningModule):
        def __init__(self, home):
            super().__init__()
            self.save_hyperparameters()
            self.net, self.criterion = network(), nn.CrossEntropyLoss(torch.ones(10))

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return self.criterion(self(batch[0]), batch[1])

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.03)

    def train(*callbacks):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=2, precision="bf16-mixed", callbacks=[*callbacks],
            default_root_dir=tmp_path, **quiet,
        )  # fmt: skip
        loaders = DataLoader(TRAINING, 50, shuffle=True), DataLoader(VALIDATION, 20)
        trainer.fit(module := Module(tmp_path), *loaders)
        return module, trainer

    (plain, _), (module, trainer) = train(), train(names["RobustAccuracy"]())
    assert same(module, plain)
    load_weights(inner := network(), read_weights(trainer.checkpoint_callback.best_model_path))
    assert same(inner, module.net)
    logged = float(trainer.callback_metrics["val_robust"])
    assert 0 < logged == pytest.approx(feint.audit(inner, VALIDATION, **QUICK).robust_accuracy)
