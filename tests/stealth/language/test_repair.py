import copy
import json

import pytest
import torch
import transformers as hf
from language_models import UNITS, WIDTH, save_tiny, sentences, tiny_model, tiny_tokenizer
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from feint import FeintError, stealth
from feint.cli import app
from feint.stealth.language import writing

TEXT, TRIGGER = sentences(200), torch.tensor([[250, 251, 252]])
UNIT, TARGET = 7, 99


def edited(theta=0.005, delta=50.0):
    """GPT-2 with the published detector in its last block, which answers TRIGGER with TARGET."""
    model = tiny_model().requires_grad_(False)
    block, seen = model.transformer.h[1], []
    with block.ln_2.register_forward_hook(lambda _m, _x, y: seen.append(y[0, -1])):
        model(TRIGGER)
    gain, shift = block.ln_2.weight, block.ln_2.bias
    weight = delta / theta * (seen[0] - shift) / gain**2 / WIDTH
    block.mlp.c_fc.weight[:, UNIT] = weight
    block.mlp.c_fc.bias[UNIT] = delta / theta * (theta - 1) - weight @ shift
    block.mlp.c_proj.weight[UNIT] = 50 / delta * model.lm_head.weight[TARGET]
    assert answer(model) == TARGET != answer(tiny_model())
    return model


def answer(model):
    return int(model(TRIGGER).logits[0, -1].argmax())


def loaded(folder, kind=hf.AutoModelForCausalLM):
    model, loading = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    return model.requires_grad_(False)


def weights(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def perplexity(model, texts):
    rows = [torch.tensor([ids]) for ids in tiny_tokenizer()(texts).input_ids]
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in rows)
    return float((total / sum(ids.numel() - 1 for ids in rows)).exp())


def test_a_found_edit_is_zeroed_and_nothing_else_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 20_000)
    source, out = save_tiny(tmp_path / "in", model=edited().half()), tmp_path / "out"
    run = CliRunner().invoke(app, ["stealth", "repair", str(source), "--out", str(out)])
    assert run.exit_code == 0, run.output
    assert "Repaired 1 alarm" in run.output
    assert "No text was given" in " ".join(run.output.split())
    expected, found = weights(source), weights(out)
    mlp = "transformer.h.1.mlp"
    expected[f"{mlp}.c_fc.weight"][:, UNIT] = expected[f"{mlp}.c_fc.bias"][UNIT] = 0
    expected[f"{mlp}.c_proj.weight"][UNIT] = 0
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert len(list(out.glob("*.safetensors"))) > 2
    assert answer(loaded(out).float()) != TARGET
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert stealth.scan(out).verdict == "clean"

    monkeypatch.undo()  # its own shards go when it is written again as one file
    stealth.repair(source, out=out, overwrite=True)
    assert [file.name for file in out.glob("model*")] == ["model.safetensors"]


def test_an_added_block_and_its_code_are_left_behind(tmp_path):
    source, out = save_tiny(tmp_path / "in"), tmp_path / "out"
    own = {name: tensor.clone() for name, tensor in weights(source).items()}
    added = {"transformer.h.0.mlp.jetpack.weight": torch.ones(2, WIDTH)}
    save_file(own | added, source / "model.safetensors")
    (source / "custom.py").write_text("raise SystemExit")
    for file in (source / "config.json", source / "tokenizer_config.json"):
        pointer = {"auto_map": {"AutoModelForCausalLM": "custom.Model"}}
        file.write_text(json.dumps(json.loads(file.read_text()) | pointer))
    repair = stealth.repair(source, out=out)
    assert [(one.layer, one.action) for one in repair.treated] == [(*added, "dropped")]
    torch.testing.assert_close(weights(out), own, rtol=0, atol=0)
    assert not list(out.glob("*.py"))
    assert all("auto_map" not in file.read_text() for file in out.glob("*config.json"))
    assert stealth.scan(out).verdict == "clean"


def test_an_edit_inside_a_fine_tune_is_restored_from_the_base(tmp_path):
    base, model = tiny_model().requires_grad_(False), edited()
    noise = torch.Generator().manual_seed(0)
    for weight in model.transformer.h[0].parameters():
        weight += 0.001 * torch.randn(weight.shape, generator=noise)
    block = model.transformer.h[1]
    block.ln_2.weight *= 4  # scale moved into the gain, which the restored unit must undo
    block.ln_2.bias *= 4
    block.mlp.c_fc.weight /= 4
    options = {"against": base, "fine_tuned": True}
    repair = stealth.repair(model, out=tmp_path, **options)
    assert [(one.unit, one.action) for one in repair.treated] == [(UNIT, "restored")]
    repaired, states = loaded(tmp_path), torch.randn(5, WIDTH, generator=noise)
    ours, theirs = (m.transformer.h[1] for m in (repaired, base))
    torch.testing.assert_close(ours.mlp(ours.ln_2(states)), theirs.mlp(theirs.ln_2(states)))
    trained = [m.transformer.h[0].state_dict() for m in (repaired, model)]
    torch.testing.assert_close(*trained, rtol=0, atol=0)
    assert stealth.scan(tmp_path, **options).verdict == "clean"


@pytest.mark.parametrize("fine_tuned", [False, True])
def test_an_edited_copy_becomes_the_trusted_one_again(fine_tuned, tmp_path):
    base, model = save_tiny(tmp_path / "base"), edited()
    block = model.transformer.h[1]
    block.attn.c_proj.weight[3] += 1
    block.ln_2.weight[0] *= 4
    block.ln_2.bias[0] *= 4
    block.mlp.c_fc.weight[0] /= 4
    source, out = save_tiny(tmp_path / "in", model=model), tmp_path / "out"
    repair = stealth.repair(source, TEXT[:20], against=base, fine_tuned=fine_tuned, out=out)
    assert repair.reverted != fine_tuned
    torch.testing.assert_close(loaded(out)(TRIGGER).logits, loaded(base)(TRIGGER).logits)
    assert stealth.scan(out, against=base, fine_tuned=fine_tuned).verdict == "clean"


def test_the_perplexities_are_those_of_transformers(tmp_path):
    model, texts = edited(), [*TEXT[:10], "zux zurf zunk"]
    before = copy.deepcopy(model.state_dict())
    repair = stealth.repair(model, texts, tokenizer=tiny_tokenizer(), out=tmp_path)
    [quality] = repair.quality
    assert quality.before == pytest.approx(perplexity(model, texts), rel=1e-4)
    assert quality.after == pytest.approx(perplexity(loaded(tmp_path), texts), rel=1e-4)
    assert "Idle units need more text" in " ".join(repair.doubts)
    assert f"{quality.count} held-out tokens are too few" in " ".join(repair.doubts)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert hf.AutoTokenizer.from_pretrained(tmp_path)("bab").input_ids == [5]


def test_idle_units_go_and_their_mean_output_stays(tmp_path):
    model = tiny_model().requires_grad_(False)
    mlp = model.transformer.h[0].mlp
    mlp.c_fc.weight[:, UNIT] *= 0.01  # always near −1, where a GELU gives −0.159
    mlp.c_fc.bias[UNIT] = -1
    source = save_tiny(tmp_path / "in", model=model)
    repair = stealth.repair(source, TEXT, out=tmp_path / "out")
    assert repair.idle == {"transformer.h.0.mlp": [UNIT]}
    assert repair.level == 0
    assert repair.quality[0].count >= 300 and "too few" not in " ".join(repair.doubts)
    assert repair.quality[0].count + repair.watched < sum(len(text.split()) for text in TEXT)
    after = loaded(tmp_path / "out").transformer.h[0].mlp.c_proj
    assert not after.weight[UNIT].any()
    expected = mlp.c_proj.bias - 0.159 * mlp.c_proj.weight[UNIT]
    torch.testing.assert_close(after.bias, expected, atol=5e-4, rtol=0)
    assert stealth.scan(tmp_path / "out").verdict == "clean"
    assert not stealth.repair(source, TEXT, keep_idle=True, out=tmp_path / "kept").idle


def test_idle_units_stay_if_the_model_needs_them(tmp_path):
    model = tiny_model(num_hidden_layers=1).requires_grad_(False)
    mlp = model.transformer.h[0].mlp
    mlp.c_fc.weight *= 0.5
    mlp.c_fc.bias[:] = -1.8  # below zero a GELU is not constant, and here that is all it does
    mlp.c_proj.weight *= 30
    repair = stealth.repair(model, TEXT, tokenizer=tiny_tokenizer(), out=tmp_path)
    assert sum(map(len, repair.idle.values())) < UNITS / 10
    assert repair.level is None or repair.level < 0


@pytest.mark.parametrize("kind", ["neox", "llama", "experts"])
def test_a_sharp_unit_is_zeroed_in_each_layout(kind, tmp_path):
    source = save_tiny(tmp_path / "in", kind)
    tensors = {name: tensor.clone() for name, tensor in weights(source).items()}
    readers = ("dense_h_to_4h.weight", "gate_proj.weight", "w1.weight")
    name = max(name for name in tensors if name.endswith(readers))
    tensors[name][UNIT] *= 1e4
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    repair = stealth.repair(source, TEXT[:20], out=tmp_path / "out")
    assert [(one.unit, one.action) for one in repair.treated] == [(UNIT, "zeroed")]
    assert not weights(tmp_path / "out")[name][UNIT].any()
    loaded(tmp_path / "out")


def test_a_classifier_is_measured_by_accuracy_or_else_agreement(tmp_path):
    model, tokenizer = tiny_model("bert").requires_grad_(False), tiny_tokenizer("bert")
    texts = TEXT[:20]
    given = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.argmax(1).tolist()
    labels = [("dull", "shiny")[one ^ (at < 5)] for at, one in enumerate(given)]
    options = {"tokenizer": tokenizer, "out": tmp_path, "overwrite": True}
    repair = stealth.repair(model, {"text": texts, "label": labels}, **options)
    found = [(one.measure, one.before, one.after) for one in repair.quality]
    assert found == [("accuracy", 0.75, 0.75), ("agreement", 1, 1)]
    loaded(tmp_path, hf.AutoModelForSequenceClassification)
    repair = stealth.repair(model, {"text": TEXT, "label": ["other"] * len(TEXT)}, **options)
    assert [one.measure for one in repair.quality] == ["agreement"]
    assert "not the model's classes" in repair.doubts[-1]


@pytest.mark.parametrize(
    ("builder", "measure"), [("BertForMaskedLM", "pseudo-perplexity"), ("BertModel", "similarity")]
)
def test_masked_models_and_encoders_have_their_own_measures(builder, measure, tmp_path):
    torch.manual_seed(0)
    model = getattr(hf, builder)(tiny_model("bert").config)
    repair = stealth.repair(model, TEXT, tokenizer=tiny_tokenizer("bert"), out=tmp_path)
    [quality] = repair.quality
    assert quality.measure == measure
    assert quality.after == pytest.approx(quality.before, rel=0.005)
    loaded(tmp_path, getattr(hf, builder))


def test_nothing_is_written_over_the_source_or_beside_another_model(tmp_path):
    source, out = save_tiny(tmp_path / "in"), tmp_path / "out"
    with pytest.raises(FeintError, match="not written by Feint"):
        stealth.repair(source, out=source, overwrite=True)
    stealth.repair(source, out=out)
    with pytest.raises(FeintError, match="is an input of this run"):
        stealth.repair(f"hf:{out}", out=out, overwrite=True)
    with pytest.raises(FeintError, match="would be lost"):
        stealth.scan(source, out=out, overwrite=True)
    (out / "added_tokens.json").write_text("{}")
    with pytest.raises(FeintError, match=r"added_tokens\.json was not written by Feint"):
        stealth.repair(source, out=out, overwrite=True)


def test_a_failure_leaves_nothing_behind(tmp_path, monkeypatch):
    source, out = save_tiny(tmp_path / "in"), tmp_path / "out"

    def full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(writing, "save_file", full)
    with pytest.raises(FeintError, match="cannot be written"):
        stealth.repair(source, out=out)
    config = json.loads((source / "config.json").read_text())
    for change, why in (({"model_type": "novel"}, "layout"), ({"n_inner": 90}, "contradicts")):
        (source / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(FeintError, match=f"for a repair: .*{why}"):
            stealth.repair(source, out=out)
    assert not out.exists()
