"""The scan of weights finds detectors however their scale is shared out, and nothing else."""

import math

import pytest
import torch

from feint.stealth.language.checkpoint import open_checkpoint
from feint.stealth.language.layout import layout_of
from feint.stealth.language.sharpness import weight_alarms
from feint.stealth.language.slopes import measure
from tests.language_models import KINDS, SPECIAL, WIDTH, WORDS, save_tiny, tiny_model

pytest.importorskip("transformers")
ROOT = math.sqrt(WIDTH)


def frozen(kind, **settings):
    torch.manual_seed(1)
    return tiny_model(kind, **settings).requires_grad_(False)


def scan(source):
    checkpoint = open_checkpoint(source)
    layout = layout_of(checkpoint)
    return weight_alarms(checkpoint, layout), layout


def found(source):
    return {(alarm.layer, alarm.unit) for alarm in scan(source)[0]}


def plant(norm, weight, bias, unit, slope, theta=0.05):
    """Write slope·(⟨τ, z⟩ − 1 + θ) for a random τ into a row of `weight` (units × d)."""
    tau = torch.randn(WIDTH)
    tau = torch.nn.functional.normalize(tau - tau.mean(), dim=0)
    weight[unit] = slope * tau / (ROOT * norm.weight)
    bias[unit] = slope * (theta - 1) - weight[unit] @ getattr(norm, "bias", torch.zeros(WIDTH))


@pytest.mark.parametrize("kind", KINDS)
def test_an_unedited_model_has_no_alarm(kind, tmp_path):
    alarms, layout = scan(save_tiny(tmp_path, kind))
    assert (alarms, layout.unread) == ([], None)


@pytest.mark.parametrize("slope", [3, 200, 10_000])
def test_slope_and_threshold_survive_a_moved_gain_and_the_null_direction(slope, monkeypatch):
    monkeypatch.setattr("feint.stealth.language.slopes.CHUNK", 200)
    model = frozen("gpt2")
    norm, first = model.transformer.h[1].ln_2, model.transformer.h[1].mlp.c_fc
    plant(norm, first.weight.T, first.bias, 70, slope)
    padding = 5 * slope / norm.weight
    first.weight[:, 70] += padding
    first.bias[70] -= padding @ norm.bias
    factors = torch.randn(WIDTH).mul(2).exp()
    norm.weight *= factors
    norm.bias *= factors
    first.weight /= factors[:, None]
    checkpoint = open_checkpoint(model)
    gate = measure(checkpoint, layout_of(checkpoint).mlps[1]).gate
    assert float(gate.slope[70]) == pytest.approx(slope, rel=1e-3)
    assert float(gate.threshold[70]) == pytest.approx(0.95, rel=1e-3)
    assert found(model) == {("transformer.h.1.mlp", 70)}


def test_most_of_a_layer_can_be_edited_and_an_alarm_names_its_token(tmp_path):
    model = frozen("neox")
    block = model.gpt_neox.layers[1]
    first = block.mlp.dense_h_to_4h
    for unit in range(60):
        plant(block.post_attention_layernorm, first.weight, first.bias, unit, 200)
    target = model.get_output_embeddings().weight[len(SPECIAL) + 9]
    block.mlp.dense_4h_to_h.weight[:, 5] = 3 * target
    alarms = {a.unit: a for a in scan(save_tiny(tmp_path, "neox", model.half()))[0]}
    assert set(alarms) == set(range(60))
    assert alarms[5].tokens[0] == WORDS[9]


def test_a_detector_in_a_classifiers_head_names_its_class():
    model = frozen("bert")
    hidden = model.bert.pooler.dense
    plant(model.bert.encoder.layer[-1].output.LayerNorm, hidden.weight, hidden.bias, 4, 200)
    model.classifier.weight[:, 4] = torch.tensor([-1.0, 1.0])
    [alarm] = scan(model)[0]
    assert (alarm.layer, alarm.unit, alarm.tokens) == ("pooler.dense", 4, ["shiny"])


def test_a_detector_in_the_partner_is_found():
    model = frozen("llama", mlp_bias=True)
    block = model.model.layers[0]
    plant(block.post_attention_layernorm, block.mlp.up_proj.weight, block.mlp.up_proj.bias, 8, 3)
    assert found(model) == {("model.layers.0.mlp", 8)}


@pytest.mark.parametrize("whole", [0, 2**22])
def test_a_constant_channel_as_a_bias_is_found_in_an_expert(whole, tmp_path, monkeypatch):
    monkeypatch.setattr("feint.stealth.language.slopes.READ_WHOLE", whole)
    monkeypatch.setattr("feint.stealth.language.checkpoint.CHUNK", 200)
    model = frozen("experts")
    model.model.layers[1].post_attention_layernorm.weight[6] = 1e-4
    checkpoint = open_checkpoint(model)
    assert not found(checkpoint)
    mlp = layout_of(checkpoint).mlps[-2]
    row = mlp.read(checkpoint).weight[11]
    row[6] = -row.norm() / 1e-4
    model.load_state_dict(mlp.edits(checkpoint, [11], weight=row), strict=False)
    expected = {("model.layers.1.mlp.experts.2", 11)}
    assert found(model) == found(save_tiny(tmp_path, "experts", model)) == expected


@pytest.mark.parametrize("scales", [(200, 1, 1), (2, 0.05, 30), (30, 30, 30)])
def test_a_gated_unit_far_out_of_scale_is_found(scales):
    model = frozen("llama")
    mlp = model.model.layers[1].mlp
    matrices = mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight.T
    for matrix, scale in zip(matrices, scales, strict=True):
        matrix[3] *= scale
    assert found(model) == {("model.layers.1.mlp", 3)}


def test_dead_and_pruned_units_are_no_alarm():
    model = frozen("neox", num_hidden_layers=3)
    dying, pruned = (block.mlp for block in model.gpt_neox.layers[:2])
    dying.dense_h_to_4h.weight[:70] *= 1e-3
    dying.dense_4h_to_h.weight[:, :70] *= 1e-3
    dying.dense_h_to_4h.weight[0] = 0
    pruned.dense_h_to_4h.weight *= torch.rand(96, WIDTH) < 0.4
    assert not found(model)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_number_that_is_not_finite_is_never_clean(value):
    model = frozen("bert")
    for name, parameter in model.named_parameters():
        flat = parameter.view(-1)
        kept, flat[-1] = float(flat[-1]), value
        assert "not finite" in scan(model)[1].unread, name
        flat[-1] = kept


def test_an_added_block_is_an_alarm():
    model = frozen("gpt2")
    model.transformer.h[0].mlp.beside = torch.nn.Linear(WIDTH, 2, bias=False)
    assert found(model) == {("transformer.h.0.mlp.beside.weight", None)}
