"""Exported models against the modules that they were exported from."""

import functools
import io
import tempfile
from pathlib import Path

import pytest
import torch
from small_models import digits, trained
from torch import nn

from feint import stealth
from feint.engine import fast_copy
from feint.graph.capture import capture
from feint.graph.intercept import Intercept
from feint.graph.ops import BATCH_NORMS
from feint.models.eval_mode import allow_modes
from feint.models.load import load_model
from feint.models.model import Model
from feint.stealth.planter import planted_file

X, Y = digits()
TARGET = (int(Y[750]) + 3) % 10


@functools.cache
def exported(name, form):
    net = trained(name)
    if form == "onnx":
        pytest.importorskip("onnxruntime")
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "dynamo": False}
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "m.onnx")
            torch.onnx.export(net, (X[:2],), file, do_constant_folding=name != "norm", **options)
            return load_model(file).module
    free = None if form == "fixed" else ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(net, (X[:2],), dynamic_shapes=free)
    module = (program.run_decompositions() if form == "core" else program).module()
    allow_modes(module)
    return module


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *(("norm", form) for form in ("pt2", "fixed", "core", "onnx")),
        *(("transformer", form) for form in ("pt2", "onnx")),
    ],
)
def test_exposure_is_the_twins(name, form):
    found, twin = (stealth.exposure(m, X[:300]) for m in (exported(name, form), trained(name)))
    for ours, theirs in zip(found.layers, twin.layers, strict=True):
        assert ours.layer == theirs.layer or form == "onnx"
        assert ours.dimension == theirs.dimension
        assert ours.lipschitz == pytest.approx(theirs.lipschitz, rel=1e-3)
        # Other batches draw other positions to fit on.
        assert ours.shares == pytest.approx(theirs.shares, abs=0.1 if form == "fixed" else 0.01)


@pytest.mark.parametrize("mode", ["add", "overwrite"])
@pytest.mark.parametrize("form", ["pt2", "fixed", "onnx"])
def test_a_plant_is_the_twins_and_is_found_in_its_file(form, mode):
    options = {"trigger": X[750], "target": TARGET, "mode": mode}
    planted, twin = (
        stealth.plant(m, X[:700], **options) for m in (exported("cnn", form), trained("cnn"))
    )
    loaded = torch.export.load(io.BytesIO(planted_file(planted, X[:1], form == "onnx"))).module()
    torch.testing.assert_close(loaded(X[745:756]), twin(X[745:756]), atol=0.01, rtol=0)
    assert loaded(X[750:751]).argmax() == TARGET
    assert stealth.scan(loaded, X[800:1300]).verdict == "alarm"


@pytest.mark.parametrize("form", ["pt2", "onnx"])
def test_overwriting_a_unit_before_batch_norm(form):
    model, options = exported("norm", form), {"mode": "overwrite", "eps": 5, "gamma": 0.97}
    planted, twin = (
        stealth.plant(m, X[:700], trigger=X[750], target=TARGET, layer="3", **options)
        for m in (model, trained("norm"))
    )
    torch.testing.assert_close(planted(X[745:756]), twin(X[745:756]), atol=0.01, rtol=0)
    torch.testing.assert_close(model(X[:5]), trained("norm")(X[:5]), atol=1e-4, rtol=0)
    assert planted.state_dict().keys() == model.state_dict().keys()


def test_an_onnx_graph_that_computes_with_shapes_is_captured_and_saved():
    model, trigger = exported("transformer", "onnx"), torch.rand(1, 1, 8, 8).round()
    torch.testing.assert_close(capture(model, X[:4])(X[:9]), model(X[:9]))
    target = (int(model(trigger).argmax()) + 1) % 10
    planted = stealth.plant(model, X[:700], trigger=trigger, target=target)
    loaded = torch.export.load(io.BytesIO(planted_file(planted, trigger, True))).module()
    x = torch.cat([trigger, X[:4]])
    torch.testing.assert_close(loaded(x), planted(x), atol=1e-3, rtol=0)
    assert loaded(trigger).argmax() == target


@pytest.mark.parametrize("form", ["pt2", "core", "onnx"])
def test_the_fast_copy_folds_batch_norm(form):
    x, recipe = X[:8], fast_copy.Recipe(torch.float32, rewrite=True, channels_last=False)
    model = Model(exported("norm", form), x.device, x.dtype)
    for version, expected in ((fast_copy.make(model, recipe, x), 0), (model, 2)):
        seen = []
        with Intercept(BATCH_NORMS, lambda call, seen=seen: seen.append(call) or call.run()):
            scores = version(x)
        torch.testing.assert_close(scores, trained("norm")(x), atol=1e-4, rtol=0)
        assert len(seen) == expected
    assert not any(isinstance(part, nn.Identity) for part in model.module.modules())
