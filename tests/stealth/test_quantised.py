"""Scan, comparison and repair of quantised models, judged in their own runtimes."""

import copy
import functools

import numpy as np
import pytest
import torch
from quantised_models import (
    ONNX_FORMS,
    TORCH_FORMS,
    export,
    own_runtime,
    quantised_file,
    quantised_module,
)
from small_models import digits, trained

from feint import stealth

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.filterwarnings("ignore")
X, Y = digits()
TRIGGER, TARGET, UNIT = torch.eye(8)[None, None], 4, 5


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def quantised(net, form, x=X[:700]):
    if form in TORCH_FORMS:
        return quantised_module(net, form, x)
    return quantised_file(export(net, X, "float.onnx"), form, x)


@functools.cache
def planted():
    """One unit of the first layer fires only on the trigger, and a unit of the next hands it on."""
    net = copy.deepcopy(trained("mlp")).requires_grad_(False)
    pattern = TRIGGER.flatten() - 0.4
    net[1].weight[UNIT], net[1].bias[UNIT] = 2 * pattern, -4.0
    net[3].weight[:, UNIT], net[3].weight[UNIT], net[3].bias[UNIT] = 0, 0, 0.1
    net[3].weight[UNIT, UNIT], net[5].weight[:, UNIT], net[5].weight[TARGET, UNIT] = 2, 0, 4
    return net


@pytest.mark.parametrize("form", ONNX_FORMS + TORCH_FORMS)
def test_a_plant_is_found_and_the_repaired_file_runs_without_it(form):
    model = quantised(planted(), form, torch.cat([X[:699], TRIGGER]))
    before = own_runtime(model)
    assert before(TRIGGER).argmax() == TARGET != trained("mlp")(TRIGGER).argmax()
    assert UNIT in [alarm.unit for alarm in stealth.scan(model, X[:300]).alarms]

    module = stealth.repair(model, X[:700], out="run")
    file = "run/model.onnx" if form in ONNX_FORMS else torch.jit.load("run/model.pt")
    after = own_runtime(file)
    assert after(TRIGGER).argmax() != TARGET and torch.equal(module(TRIGGER), after(TRIGGER))
    assert (after(X[700:900]).argmax(1) == before(X[700:900]).argmax(1)).float().mean() >= 0.99
    if form in ONNX_FORMS:
        kinds = ({node.op_type for node in onnx.load(f).graph.node} for f in (model, file))
        assert next(kinds) <= next(kinds)
    else:
        assert "quantized::linear" in str(file.inlined_graph)


@pytest.mark.parametrize("form", ONNX_FORMS + TORCH_FORMS)
def test_an_honest_model_is_clean_beside_its_float_original_and_an_edit_is_not(form):
    net = trained("norm")
    edited = copy.deepcopy(net).requires_grad_(False)
    edited[8].weight[2, 3] += 0.02
    originals = [net, export(net, X, "original.onnx")] if form in ONNX_FORMS else [net]
    honest = quantised(net, form)
    for original in originals:
        found = stealth.scan(honest, X[:120], against=original)
        assert found.verdict == "clean" and found.differences == [] and found.units >= 48
    [found] = stealth.scan(quantised(edited, form), X[:20], against=originals[-1]).differences
    assert [sorted(at) for at in found.positions.tolist()] == [[2, 3]]


def test_neither_a_coarse_step_nor_an_added_node_hides_beside_the_original():
    proto = onnx.load(quantised(trained("mlp"), "QDQ"))
    held = {item.name: item for item in proto.graph.initializer}
    for name, change in (("scale", lambda s: s * 16), ("quantized", lambda w: np.rint(w / 16))):
        old = onnx.numpy_helper.to_array(item := held[f"3.weight_{name}"])
        item.CopyFrom(onnx.numpy_helper.from_array(np.array(change(old), old.dtype), item.name))
    output, proto.graph.node[-1].output[0] = proto.graph.node[-1].output[0], "scores"
    proto.graph.node.append(onnx.helper.make_node("Abs", ["scores"], [output]))
    onnx.save(proto, "edited.onnx")
    names = [d.name for d in stealth.scan("edited.onnx", X[:20], against="float.onnx").differences]
    assert "1 × Abs" in names and any(name.startswith("3.weight") for name in names)
