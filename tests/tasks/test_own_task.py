"""A task that is defined outside the package is audited, stored, reported and verified."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import feint
from feint.goals import Goal
from feint.report.section import Section
from feint.tasks import TASKS, Task


class SignFlips(Goal):
    votes = False

    def margins(self, scores, y):
        return scores * y

    def answers(self, outputs, y):
        return (outputs > 0).sum(1)


@pytest.fixture
def tagging():
    class Tagging(Task):
        name, reads_labels = "tag", False

        def __post_init__(self):
            super().__post_init__()
            self.goal, self.source = SignFlips(), self.source.unlabelled()

        def ground_truth(self, runtime, shard):
            return shard, self.outputs(runtime, shard).sign()

        def describe(self):
            return "a tag is added or dropped, in most of the ways"

        @classmethod
        def totals(cls, result):
            return {"tags": int(result.predictions.sum())}

        @classmethod
        def sections(cls, result):
            return [Section("Tags", "measured", f"It gave {cls.totals(result)['tags']} tags.")]

    yield Tagging
    TASKS.pop("tag", None)


@pytest.fixture
def linear():
    torch.manual_seed(0)
    return nn.Linear(6, 3), torch.rand(40, 6) * 0.6 + 0.2


def test_a_new_task_is_audited_loaded_and_verified(tagging, linear, tmp_path):
    model, x = linear
    found = feint.audit(model, x, task="tag", eps=0.05, effort="quick", out=tmp_path)
    # No sign of a linear model flips if each output exceeds eps times its weights' l1 norm.
    truth = (model(x).abs() > 0.05 * model.weight.abs().sum(1)).all(1)
    assert 0 < truth.sum() < len(x) and found.robust.equal(truth)

    stored, tags = feint.load_run(tmp_path), int((model(x) > 0).sum())
    assert stored.task is tagging and stored.robust.equal(truth)
    assert f"It gave {tags} tags." in [section.verdict for section in stored.sections()]
    assert "Rooms" not in stored.sections()[0].note
    assert feint.verify(tmp_path, model, x)

    report = json.loads((tmp_path / "report.json").read_text())
    assert report["tags"] == tags
    (tmp_path / "report.json").write_text(json.dumps(report | {"tags": tags + 1}))
    checks = feint.verify(tmp_path, model, x).checks
    assert checks["The counts follow from the inputs"] == ["tags in report.json"]

    del TASKS["tag"]
    with pytest.raises(feint.FeintError, match="task tag, which is unknown; import"):
        feint.load_run(tmp_path)


def test_a_task_cannot_take_the_name_of_another():
    with pytest.raises(feint.FeintError, match="called classify already"):

        class Other(Task):
            name = "classify"


def test_options_of_another_type_make_a_run_that_opens(linear, tmp_path):
    model, x = linear
    options = {"name": 7, "threshold": "0.5", "fast": np.True_, "skip": ["tampering"]}
    data = x, torch.arange(40) % 4
    feint.audit(model, data, task="embed", eps=0.01, effort="quick", out=tmp_path, **options)
    stored = feint.load_run(tmp_path)
    assert (stored.settings["model"], stored.goal["threshold"]) == ("7", 0.5)


@pytest.mark.parametrize(
    "bad", [{"threshold": "high"}, {"threshold": [0.5]}, {"fast": "no"}, {"effort": ["quick"]}]
)
def test_an_option_of_the_wrong_type_is_refused_by_its_flag(linear, bad):
    with pytest.raises(feint.FeintError, match=f"--{next(iter(bad))} "):
        feint.audit(*linear, task="embed", eps=0.01, **bad)
