"""A language model against its base, as a copy and as a fine-tune."""

from copy import deepcopy
from functools import cache

import pytest
import torch
from language_models import KINDS, UNITS, WIDTH, tiny_model
from safetensors.torch import load_file, save_file

import feint
from feint import FeintError
from feint.stealth.language import pairing
from feint.stealth.language.checkpoint import open_checkpoint
from feint.stealth.language.fine_tune import edit_alarms
from feint.stealth.language.layout import layout_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(7)


def compared(model, base, fine_tuned=True):
    checkpoint = open_checkpoint(model)
    return edit_alarms(checkpoint, layout_of(checkpoint), open_checkpoint(base), fine_tuned)


def named(found):
    return [(alarm.layer, alarm.unit) for alarm in found.alarms]


def is_clean(found):
    return not (found.alarms or found.doubt or found.differences)


@cache
def _trained(kind):
    model = tiny_model(kind)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
    for ids in torch.randint(5, 200, (6, 8, 16), generator=torch.Generator().manual_seed(0)):
        model(ids, labels=ids[:, 0] % 2 if kind == "bert" else ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return model.requires_grad_(False)


def trained(kind):
    return deepcopy(_trained(kind))


def frozen(kind):
    return tiny_model(kind).requires_grad_(False)


@pytest.mark.parametrize("kind", KINDS)
def test_a_fine_tune_differs_but_is_no_edit(kind, tmp_path):
    tiny_model(kind).save_pretrained(tmp_path)  # files leave out tied weights, and unpack experts
    assert compared(tiny_model(kind), tmp_path, fine_tuned=False).differences == []
    assert compared(tmp_path, tiny_model(kind), fine_tuned=False).differences == []
    assert feint.stealth.scan(trained(kind), against=tmp_path).verdict == "alarm"
    assert feint.stealth.scan(trained(kind), against=tmp_path, fine_tuned=True).verdict == "clean"
    assert is_clean(compared(trained(kind).bfloat16(), tmp_path))


def test_edits_of_ordinary_size_are_found_inside_a_fine_tune_however_it_is_rescaled():
    model = trained("llama")
    block = model.model.layers[1]
    gate, partner, out = (getattr(block.mlp, f"{n}_proj").weight for n in ("gate", "up", "down"))
    gate[3], partner[40], out[:, 77] = 0.1 * torch.randn(3, WIDTH)
    gains, scales = 2 ** (3 * torch.rand(WIDTH)), 2 ** (3 * torch.rand(UNITS))
    block.post_attention_layernorm.weight *= gains
    gate /= gains
    partner *= scales[:, None] / gains
    out /= scales
    found = compared(model, tiny_model("llama"))
    assert named(found) == [("model.layers.1.mlp", unit) for unit in (3, 40, 77)]
    assert [a.evidence.split()[1] for a in found.alarms] == ["incoming", "partner", "outgoing"]
    assert not found.doubt


def test_the_move_is_a_share_of_the_units_size():
    base = frozen("gpt2")
    out = base.transformer.h[0].mlp.c_proj.weight
    out /= out.norm(dim=1, keepdim=True)
    model = deepcopy(base)
    model.transformer.h[0].mlp.c_proj.weight[9] *= 1.5
    assert compared(model, base).alarms[0].strength == pytest.approx(0.5)


@pytest.mark.parametrize("value", [3.0, float("nan")])
def test_a_bias_alone_is_an_edit(value):
    model = trained("gpt2")
    model.transformer.h[0].mlp.c_fc.bias[5] = value
    assert named(compared(model, tiny_model())) == [("transformer.h.0.mlp", 5)]


@pytest.mark.parametrize("fine_tuned", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_least_edit_of_a_frozen_layer_is_named(fine_tuned, dtype):
    model = trained("gpt2")
    model.transformer.h[0] = frozen("gpt2").transformer.h[0]
    model.transformer.h[0].mlp.c_proj.weight[11, 2] += 0.002
    found = compared(model.to(dtype), tiny_model(), fine_tuned)
    assert named(found) == [("transformer.h.0.mlp", 11)]


def test_a_third_of_a_frozen_layers_units_do_not_pass_for_training():
    model = frozen("gpt2")
    model.transformer.h[0].mlp.c_fc.weight[:, ::3] = 0.1 * torch.randn(WIDTH, UNITS // 3)
    assert [unit for _, unit in named(compared(model, tiny_model()))] == [*range(0, UNITS, 3)]


def test_rows_outside_the_mlps():
    model = frozen("neox")
    model.gpt_neox.embed_in.weight[17] += 0.1
    [alarm] = compared(model, tiny_model("neox")).alarms
    assert alarm.layer == "gpt_neox.embed_in.weight" and alarm.evidence.startswith("row 17 ")
    model = trained("neox")
    model.gpt_neox.layers[0].attention.dense.weight[4] += 0.5
    assert ("gpt_neox.layers.0.attention.dense.weight", None) in named(
        compared(model, tiny_model("neox"))
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_is_a_difference_that_is_explained(dtype):
    for copy in (tiny_model().to(dtype), tiny_model().to(dtype).float()):
        found = compared(copy, tiny_model(), fine_tuned=False)
        assert found.differences and not found.alarms
        assert dict(found.lines)["Rounding"].startswith("explains every difference")
        assert is_clean(compared(copy, tiny_model()))
    copy.transformer.wpe.weight.data[3, 4] += 0.01
    found = compared(copy, tiny_model(), fine_tuned=False)
    assert found.differences[0].name == "transformer.wpe.weight"
    assert "every" not in dict(found.lines)["Rounding"]


def test_differences_are_counted_across_chunks(monkeypatch):
    for name, value in {"CHUNK": 64, "_ALL_POSITIONS": 50, "_FIRST_POSITIONS": 5}.items():
        monkeypatch.setattr(pairing, name, value)
    model = frozen("gpt2")
    model.transformer.wpe.weight[[3, 41], [4, 9]] += 0.5
    model.transformer.h[0].attn.c_proj.weight += 0.25
    few, many = compared(model, tiny_model(), fine_tuned=False).differences
    assert few.positions.tolist() == [[3, 4], [41, 9]] and few.largest == pytest.approx(0.5)
    assert (many.count, len(many.positions)) == (WIDTH * WIDTH, 5)


def test_a_new_head_old_names_and_a_grown_vocabulary(tmp_path):
    tiny_model("bert").bert.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(old, file)
    model = trained("bert")
    model.resize_token_embeddings(300, mean_resizing=False)
    found = compared(model, tmp_path)
    assert is_clean(found)
    assert dict(found.lines)["New, so not compared"] == "classifier.weight, classifier.bias"
    assert dict(found.lines)["Resized"] == "bert.embeddings.word_embeddings.weight"


def test_merged_lora_is_training_and_one_layers_outgoing_weights_are_in_doubt():
    def merge(weight):
        weight += 0.002 * torch.randn(len(weight), 4) @ torch.randn(4, weight.shape[1])

    model = frozen("llama")
    merge(model.model.layers[0].mlp.down_proj.weight)
    assert "only the outgoing weights" in compared(model, tiny_model("llama")).doubt
    for weight in model.model.layers.parameters():
        if weight.ndim == 2:
            merge(weight)
    assert is_clean(compared(model, tiny_model("llama")))


@pytest.mark.parametrize(
    "base",
    [
        {"seed": 1},
        {"kind": "llama"},
        {"hidden_size": 16},
        {"num_hidden_layers": 1},
        {"num_hidden_layers": 3},
        {"activation_function": "relu"},
    ],
)
def test_another_base_is_inconclusive(base):
    scan = feint.stealth.scan(trained("gpt2"), against=tiny_model(**base), fine_tuned=True)
    assert scan.verdict == "inconclusive"


@pytest.mark.parametrize("fine_tuned", [False, True])
def test_a_base_that_cannot_be_read(tmp_path, fine_tuned):
    tiny_model().config.save_pretrained(tmp_path)
    scan = feint.stealth.scan(tiny_model(), against=tmp_path, fine_tuned=fine_tuned)
    assert scan.verdict == "inconclusive" and "base could not be read" in scan.doubt
    with pytest.raises(FeintError, match="not its weights"):
        feint.stealth.scan(tiny_model(), against=tiny_model().state_dict(), fine_tuned=fine_tuned)
