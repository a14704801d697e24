"""Every command and code block in the docs runs, on small stand-ins for the files that it names."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn.datasets
import skops.io
import soundfile
import torch
import xgboost
import yaml
from language_models import save_tiny, sentences
from PIL import Image
from sklearn.linear_model import LogisticRegression
from small_models import digits, trained
from torch import nn
from typer.main import get_command
from typer.testing import CliRunner

import feint
from feint.attacks import METHODS
from feint.cli import app
from feint.data.classes import Classes
from feint.data.readers.images import InputSpec, centre_crop
from feint.data.readers.sounds import AudioSpec
from feint.defences import api
from feint.models import load, timm
from feint.tasks import TASKS
from feint.threats.threat import THREATS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: The docs' commands exit with 0, but for those that begin so.
EXIT_STATUS = {
    "feint stealth scan planted/": 1,  # an alarm, for the neuron that was just planted
    "feint audit hf:facebook/dinov2": 3,  # inconclusive, since no two pictures of noise match
}
X, Y = digits()
MODEL = """
from torch import nn

class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(nn.functional.adaptive_avg_pool1d(x.flatten(1), 64))

def build():
    hidden = nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 64), nn.ReLU()
    return Net(nn.Flatten(), *hidden, nn.Linear(64, 10))

def segmenter():
    bright = nn.Conv2d(1, 1, 1).requires_grad_(False)
    bright.weight.fill_(1), bright.bias.fill_(-0.5)
    return bright
"""


class Finder(nn.Module):
    def forward(self, x):
        box, scores = x.new_tensor([[0, 0, 8, 8]]), (0.5 + (x.mean((1, 2, 3)) - 0.49)).clamp(0, 1)
        return [{"boxes": box, "labels": torch.ones(1).long(), "scores": s[None]} for s in scores]


def small_hub(name, *_):
    """The pretrained models are tried in tests/tasks. Here each is a small one for its task."""
    seen, names = InputSpec(3, centre_crop(16, 16), (16, 16)), Classes(["toaster", "gibbon", "cat"])
    linear = nn.Sequential(nn.Flatten(), nn.Linear(768, 3))
    linear[1].bias.data = torch.tensor([0, -0.1, 0.6]) - linear[1].weight.sum(1).detach() / 2
    if "wav2vec2" in name or "whisper" in name:
        letters = Classes(["<blank>", "|", *"OPENTHDR"])
        frames = nn.Sequential(nn.Unflatten(1, (-1, 100)), nn.Linear(100, 10))
        return (frames, InputSpec(sound=AudioSpec(8000)), letters), "transcribe"
    if "detr" in name:
        return (Finder(), seen, names), "detect"
    return (linear, seen, names), "embed" if "dino" in name else "classify"


@pytest.fixture
def project(tmp_path, monkeypatch, offline):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(load, "from_hugging_face", small_hub)
    monkeypatch.setattr(timm, "from_timm", lambda name, *_: small_hub(name)[0])
    Path("model.py").write_text(MODEL)
    torch.save(trained("mlp").state_dict(), "model.pt")
    torch.save({"state_dict": trained("mlp").state_dict(), "epoch": 3}, "last.ckpt")
    np.savez("test.npz", x=X[1000:1150], y=Y[1000:1150])
    np.savez("findings.npz", x=X[1000:1020], y=trained("mlp")(X[1000:1020]) > 0)
    np.savez("train.npz", x=X[:400], y=Y[:400])
    shutil.copy(Path(sklearn.datasets.__file__).parent / "images/china.jpg", ".")
    rng = np.random.default_rng(0)
    for at in range(60):
        for folder in ("photos", f"things/{at // 2}"):
            Path(folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(
                f"{folder}/{at}.png"
            )
    grey = rng.integers(256, size=(16, 16), dtype=np.uint8)
    for folder, values in (("scenes/images", grey), ("scenes/masks", grey > 127)):
        Path(folder).mkdir(parents=True)
        Image.fromarray(values).save(f"{folder}/a.png")
    Path("clips").mkdir()
    soundfile.write("clips/a.wav", rng.uniform(-0.3, 0.3, 4000), 8000)
    loans = pd.DataFrame({"age": rng.integers(20, 70, 40), "town": rng.integers(3, size=40)})
    skops.io.dump(LogisticRegression().fit(loans, loans.age > 45), "model.skops")
    loans.assign(repaid=(loans.age > 45).astype(int)).to_csv("loans.csv", index=False)
    boosted = xgboost.XGBClassifier(n_estimators=3, n_jobs=1).fit(loans, loans.age > 45)
    boosted.save_model("xgboost.json")
    plan = api.TrainingPlan  # a budget of minutes becomes one epoch
    monkeypatch.setattr(
        api, "TrainingPlan", lambda threat, _, __, *rest: plan(threat, None, 1, *rest)
    )


def add_language_models():
    """A tiny model in the folder of each name on the Hub that the docs use, and text for them."""
    save_tiny(Path("distilbert/distilgpt2"))
    save_tiny(Path("my-fine-tune"))
    Path("prose.txt").write_text("\n".join(sentences(4000)))


def run(line):
    words = shlex.split(line, comments=True)
    earlier = words[1] in ("verify", "compare") or "--warm-start" in words
    if "model.int8.onnx" in words:
        from onnxruntime.quantization import quantize_dynamic

        batch = {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
        torch.onnx.export(trained("mlp"), (X[:2],), "model.onnx", dynamo=False, **batch)
        quantize_dynamic("model.onnx", "model.int8.onnx")
    if "--out" in words:
        shutil.rmtree(words[words.index("--out") + 1], ignore_errors=True)
    if earlier and not Path("run").exists():
        run("feint audit model.py:build test.npz --weights model.pt --eps 8/255 --out run")
    done = CliRunner().invoke(app, words[1:], catch_exceptions=False)
    expected = next((code for start, code in EXIT_STATUS.items() if line.startswith(start)), 0)
    verdicts = (0, 1, 3) if words[1] == "harden" else (expected,)  # one epoch may gain nothing
    assert done.exit_code in verdicts, f"{line}\n{done.stdout}{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, project, request):
    for registry, name in ((THREATS, "darkening"), (TASKS, "tag"), (METHODS, "brighten")):
        request.addfinalizer(partial(registry.pop, name, None))
    names = {"feint": feint, "model": trained("mlp"), "x": X[:400], "y": Y[:400]}
    names |= {"my_training": lambda model, x, y: model, "one_input": X[1500]}
    if "distilgpt2" in page.read_text():
        add_language_models()
    blocks = re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.S)
    assert {kind for kind, _ in blocks} <= {"sh", "python", "toml", "text"}
    for kind, block in blocks:
        if kind == "python":
            if "import lightning" in block:
                continue  # tests/evaluation/test_training_loop.py trains with it
            if "load_run" in block:
                run("feint audit model.py:build test.npz --weights model.pt --eps 8/255 --out run")
            exec(block, names)
            trained("mlp").zero_grad()
        elif kind == "toml":
            Path("pyproject.toml").write_text(block)
            run("feint audit model.py:build test.npz --weights model.pt")
        for line in block.replace("\\\n", " ").splitlines() if kind == "sh" else ():
            if line.startswith("feint "):
                run(line)


def test_the_reference_has_every_option_of_the_audit():
    flags = {one.opts[0] for one in get_command(app).commands["audit"].params}
    listed = set(re.findall(r"`(--[a-z-]+)", (ROOT / "docs/options.md").read_text()))
    assert listed == flags - {"model", "data", "--fast"} | {"--no-fast"}


def test_the_workflow_for_github_actions(project):
    steps = yaml.safe_load((ROOT / "examples/github-actions.yml").read_text())["jobs"]["audit"][
        "steps"
    ]
    run("feint audit model.py:build test.npz --weights model.pt --eps 8/255 --out baseline")
    for line in (step["run"] for step in steps if step.get("run", "").startswith("feint")):
        words = shlex.split(line.replace("$GITHUB_STEP_SUMMARY", "summary.md"))
        assert CliRunner().invoke(app, words[1:]).exit_code == 0
    assert "nothing got worse" in Path("summary.md").read_text() and Path("feint.xml").exists()


def test_the_manual_builds(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=os.environ)
    assert done.returncode == 0, done.stderr
    assert "sigma_zero" in (tmp_path / "api/index.html").read_text()
