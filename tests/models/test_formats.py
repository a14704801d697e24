"""Model files."""

import json
import pickle

import numpy as np
import pytest
import torch
from intruder import Intruder, Spelt, hosts
from PIL import Image
from sklearn.linear_model import LogisticRegression
from small_models import ARCHITECTURES, Wrapped, convnet, digits, trained
from torch import nn
from truth import linear_problem, worst_margins
from typer.testing import CliRunner

import feint
from feint.cli import app
from feint.data.readers.images import to_array
from feint.engine.engine import Engine
from feint.goals import Untargeted
from feint.models.files import exported
from feint.models.load import load_model
from feint.models.model import Model

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore")
MODEL, X, Y = linear_problem(4, (3, 6, 6), 60, seed=0)
ROBUST = worst_margins(MODEL, X, Y, 0.01, "linf") > 0


def to_onnx(model, x, path, dynamic=True, **options):
    axes = {"x": {0: "n"}} if dynamic else None
    torch.onnx.export(
        model, (x,), path, input_names=["x"], dynamic_axes=axes, dynamo=False, **options
    )
    return str(path)


def assorted():
    return nn.Sequential(
        *(
            nn.Conv2d(3, 4, 2, padding="same"),
            nn.Hardswish(),
            nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        ),
        *(
            nn.ReflectionPad2d(1),
            nn.InstanceNorm2d(4, affine=True),
            nn.PReLU(4),
            nn.MaxPool2d(3, 2, ceil_mode=True),
        ),
        *(
            nn.Conv2d(4, 4, 3, 1, 2, 2, groups=2),
            nn.ReLU6(),
            nn.Hardsigmoid(),
            nn.ELU(),
            nn.AdaptiveAvgPool2d(1),
        ),
        *(nn.Flatten(), nn.BatchNorm1d(4), nn.Linear(4, 3), nn.LeakyReLU(0.2), nn.LogSoftmax(1)),
    ).eval()


@pytest.mark.parametrize(
    ("build", "shape"),
    [(convnet, (3, 12, 12)), (assorted, (3, 12, 12)), (ARCHITECTURES["transformer"], (1, 8, 8))],
)
def test_onnx_has_the_gradient_of_its_pytorch_twin(build, shape, tmp_path):
    net, x = build().eval(), torch.rand(5, *shape, requires_grad=True)
    loaded = load_model(to_onnx(net, x[:2], tmp_path / "m.onnx"))
    assert loaded.opaque is None
    torch.testing.assert_close(
        *(torch.autograd.grad(m(x)[:, 0].sum(), x) for m in (loaded.module, net)),
        atol=1e-5,
        rtol=1e-3,
    )


@pytest.mark.parametrize("kind", ["dynamic", "batch of 1", "channels last", "unknown operator"])
def test_onnx_gives_the_closed_form(kind, tmp_path):
    model, x = {
        "batch of 1": (Wrapped(MODEL, lambda x: x.view(1, 108)), X[:1]),
        "channels last": (
            Wrapped(MODEL, lambda x: x.permute(0, 3, 1, 2)),
            X[:2].permute(0, 2, 3, 1),
        ),
        "unknown operator": (
            Wrapped(MODEL, after=lambda z: (z / 100)[:, :, None, None].det()),
            X[:2],
        ),
    }.get(kind, (MODEL, X[:2]))
    file = to_onnx(model, x, tmp_path / "m.onnx", dynamic=kind != "batch of 1")
    result = feint.audit(file, (X, Y), eps=0.01, effort="quick")
    assert torch.equal(result.robust, ROBUST)
    assert bool(result.search["no_gradients_because"]) == (kind == "unknown operator")


def test_a_reference_onnx_file_gives_its_twins_count(reference, zoo):
    model, data, eps = zoo("cifar_resnet2b", 200)
    twin = feint.audit(model, data, eps=eps)
    result = feint.audit(reference / "models/cifar_resnet2b.onnx", data, eps=eps)
    assert torch.equal(result.robust, twin.robust)
    assert result.tampering.scan.verdict == "clean"


@pytest.mark.parametrize("location", ["../secret.bin", "/etc/hostname", "link.bin"])
def test_onnx_external_data_stays_in_its_folder(location, tmp_path):
    (tmp_path / "model").mkdir()
    file = tmp_path / "model/m.onnx"
    onnx.save(
        onnx.load(to_onnx(MODEL, X[:2], file)), file, save_as_external_data=True, location="w.bin"
    )
    assert torch.allclose(load_model(str(file)).module(X), MODEL(X), atol=1e-5)
    (tmp_path / "model/w.bin").rename(tmp_path / "secret.bin")
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "secret.bin")
    proto = onnx.load(file, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location.replace(
        "/etc/hostname", str(tmp_path / "secret.bin")
    )
    file.write_bytes(proto.SerializeToString())
    with pytest.raises(feint.FeintError, match="outside its folder"):
        load_model(str(file))


def test_scan_compare_and_repair_an_onnx_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (x, y), net = digits(), trained("cnn")
    planted = Intruder(net, hosts(net)[-1], x[:700]).plant(x[750], 4, "sigmoid")
    assert planted(x[750:751]).argmax() == 4 != y[750]
    np.savez("data.npz", x=x[800:], y=y[800:])
    to_onnx(net, x[:2], "old.onnx"), to_onnx(planted, x[:2], "new.onnx")

    def run(*arguments):
        return json.loads(
            CliRunner()
            .invoke(app, ["stealth", *arguments, "--json"], catch_exceptions=False)
            .stdout
        )

    assert run("scan", "old.onnx", "data.npz")["fingerprint"] == feint.stealth.fingerprint(net)
    found = run("scan", "new.onnx", "data.npz", "--against", "old.onnx")
    assert [(a["unit"], a["target"]) for a in found["alarms"]] == [(64, 4)]
    assert any("Sigmoid" in d["name"] and d["kind"] == "added" for d in found["differences"])
    run("repair", "new.onnx", "data.npz", "--out", "fixed")
    onnx.checker.check_model("fixed/model.onnx")
    (scores,) = runtime.InferenceSession("fixed/model.onnx").run(None, {"x": x[740:760].numpy()})
    assert scores.argmax(1).tolist() == net(x[740:760]).argmax(1).tolist()
    assert run("scan", "fixed/model.onnx", "data.npz")["verdict"] == "clean"


@pytest.mark.parametrize("spelling", ["abs", "maxout"])
def test_a_repaired_onnx_file_holds_a_unit_that_gets_round_its_function(spelling, tmp_path):
    (x, y), net = digits(), trained("mlp")
    planted = Spelt(net, Intruder(net, hosts(net)[0], x[:700]).line(x[750], "whitened"), spelling)
    np.savez(data := tmp_path / "data.npz", x=x[800:], y=y[800:])
    to_onnx(planted, x[:2], file := str(tmp_path / "m.onnx"))
    CliRunner().invoke(app, ["stealth", "repair", file, str(data), "--out", str(tmp_path / "r")])
    answers = [
        runtime.InferenceSession(name).run(None, {"x": x[750:751].numpy()})[0].argmax()
        for name in (file, tmp_path / "r/model.onnx")
    ]
    assert answers == [6, y[750]]


SAVERS = {
    "m.pt2": lambda path: path.write_bytes(exported(MODEL, X)),
    "static.pt2": lambda path: torch.export.save(torch.export.export(MODEL, (X[:7],)), path),
    "script.pt": lambda path: torch.jit.trace(MODEL, X[:2]).save(str(path)),
    "whole.pth": lambda path: torch.save(MODEL, path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_formats_that_can_run_code_need_trust(name, tmp_path):
    SAVERS[name](tmp_path / name)
    with pytest.raises(feint.FeintError, match="can run code"):
        feint.audit(tmp_path / name, (X, Y), eps=0.01)
    assert torch.equal(feint.audit(tmp_path / name, (X, Y), eps=0.01, trust=True).robust, ROBUST)


@pytest.mark.parametrize("name", ["m.pkl", "m.pt", "m.onnx", "m.skops", "m.safetensors", "m.pt2"])
def test_a_pickle_under_any_name_is_not_run(name, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / name).write_bytes(pickle.dumps(Payload()))
    with pytest.raises(feint.FeintError):
        load_model(str(tmp_path / name))
    assert not (tmp_path / "ran").exists()


def test_a_skops_file(tmp_path):
    skops = pytest.importorskip("skops.io")
    estimator = LogisticRegression().fit(X.flatten(1), Y + 1)  # classes from 1, not from 0
    skops.dump(estimator, tmp_path / "m.skops")
    twin, labels = linear_problem(4, (108,), 1, 0)[0], estimator.predict(X.flatten(1))
    twin[1].weight.data, twin[1].bias.data = (
        torch.tensor(estimator.coef_),
        torch.tensor(estimator.intercept_),
    )
    result = feint.audit(
        tmp_path / "m.skops", (X, labels), eps=0.08, input_range=(0, 1), effort="quick"
    )
    assert torch.equal(
        result.robust, worst_margins(twin, X, torch.tensor(labels - 1), 0.08, "linf") > 0
    )
    assert 0 < result.robust_accuracy < 1


def test_hugging_face_with_its_own_preprocessing(tmp_path):
    hf = pytest.importorskip("transformers")
    config = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], id2label={0: "cat", 1: "dog"}
    )
    network, processor = (
        hf.ResNetForImageClassification(config).eval(),
        hf.ConvNextImageProcessor(size={"shortest_edge": 32}),
    )
    network.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    loaded = load_model(f"hf:{tmp_path}")
    image = Image.fromarray(torch.randint(256, (50, 70, 3), dtype=torch.uint8).numpy())
    ours = loaded.module.eval()(torch.tensor(to_array(image, loaded.input_spec))[None] / 255)
    torch.testing.assert_close(
        ours, network(**processor(image, return_tensors="pt")).logits, atol=1e-4, rtol=0
    )
    assert loaded.classes.names == ["cat", "dog"]


class Heads(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.other, self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, 12)), net

    def forward(self, x):
        return self.other(x), self.net(x)


def test_the_scores_and_the_plant_may_be_in_a_later_output(tmp_path):
    (x, y), model = digits(), Heads(trained("mlp")).eval()
    planted = feint.stealth.plant(model, (x[:700], y[:700]), trigger=x[750], target=4)
    assert (
        planted(x[750:751])[1].argmax() == 4
        and len(feint.stealth.scan(planted, x[800:]).alarms) == 1
    )
    file = to_onnx(planted, x[:2], tmp_path / "m.onnx")
    result = feint.audit(file, (x[800:1000], y[800:1000]), eps=0, effort="quick")
    assert result.clean_accuracy > 0.9 and result.alarmed
    with pytest.raises(feint.FeintError, match="2 tensors"):
        feint.audit(file, x[:30], eps=0.1)
    (tmp_path / "m.pt2").write_bytes(exported(planted, x))
    assert torch.export.load(tmp_path / "m.pt2").module()(x[750:751])[1].argmax() == 4


@pytest.mark.parametrize(
    "make", [torch.jit.script, lambda net: torch.jit.trace(net, torch.rand(2, 3, 12, 12))]
)
def test_torchscript_gets_the_smoothed_gradient_of_its_twin(make):
    net, x, y = convnet(), torch.rand(4, 3, 12, 12), torch.zeros(4, dtype=torch.long)
    gradients = []
    for module in (net, load_model(make(net)).module):
        engine = Engine(Model(module, x.device, x.dtype), Untargeted())
        engine.margins(x, y)
        engine.smoothing.measure(engine.model, x, x.flip(0))
        gradients.append(engine.gradient(x, y, y + 1, torch.ones(4))[1])
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)
