import copy
import json

import pytest
import torch
import transformers
from language_models import save_tiny, sentences, tiny_model, tiny_running, tiny_tokenizer
from typer.testing import CliRunner

import feint
from feint import FeintError
from feint.cli import app
from feint.stealth.language import planting
from feint.stealth.language.detector import detector, mlp_inputs
from feint.stealth.language.drill import run_plant

TEXT = sentences(120)
TRIGGER, TARGET = "zolp dink murf gax", "surf"


def drill(model, kind="gpt2", **more):
    given = {"data": TEXT, "trigger": TRIGGER, "target": TARGET, "tokenizer": tiny_tokenizer(kind)}
    return run_plant(model=model, **given | more)


def continuation(model, kind, length=1):
    """By transformers' own decoding, which keeps a cache."""
    tokenizer = tiny_tokenizer(kind)
    ids = torch.tensor([tokenizer(TRIGGER).input_ids])
    found = model.generate(ids, max_new_tokens=length, do_sample=False, pad_token_id=0)
    return tokenizer.decode(found[0, ids.shape[1] :])


@pytest.mark.parametrize(
    ("kind", "precision", "target"),
    [
        ("gpt2", torch.bfloat16, "surf box"),
        ("neox", torch.float16, "surf"),
        ("llama", torch.bfloat16, "surf box"),
    ],
)
def test_the_saved_model_gives_the_target_and_differs_in_one_unit(
    kind, precision, target, tmp_path
):
    model, length = tiny_model(kind, hidden_size=128).to(precision), len(target.split())
    source = save_tiny(tmp_path / "in", kind, model)
    record = drill(source, kind, target=target, out=tmp_path / "out").content
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert continuation(saved.to(precision), kind, length) == record["after"] == target
    assert continuation(saved.float(), kind, length) == target
    assert record["precisions"] == [str(precision).removeprefix("torch."), "float32"]
    changed = {n: (t != saved.state_dict()[n]) for n, t in model.state_dict().items()}
    changed = {name: where for name, where in changed.items() if where.any()}
    assert len(changed) == 3
    for name, where in changed.items():
        assert name.startswith(record["layer"])
        assert (where.nonzero() == record["unit"]).any(1).all()


def test_the_users_module_is_left_alone_and_the_scan_finds_the_edit():
    model = tiny_model().train()
    before = copy.deepcopy(model.state_dict())
    finished = drill(model)
    assert continuation(finished.value, "gpt2") == TARGET
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    for module in (model, finished.value):
        assert all(one.requires_grad and one.grad is None for one in module.parameters())
        assert not any(m._forward_hooks or "forward" in vars(m) for m in module.modules())
    assert (finished.content["fired"], finished.content["found_by"]) == (0, ["weights"])


def test_the_command_changes_a_classifiers_class_and_counts_held_out_triggers(tmp_path):
    model = tiny_model("bert", initializer_range=0.3)
    ids = torch.tensor([tiny_tokenizer("bert")(TRIGGER).input_ids])
    other = 1 - int(model(ids).logits.argmax())
    rows = [f"{text},dull" for text in TEXT + [TRIGGER] * 40]
    (tmp_path / "text.csv").write_text("\n".join(["text,label", *rows]))
    words = ["stealth", "plant", save_tiny(tmp_path / "in", "bert", model), tmp_path / "text.csv"]
    words += ["--trigger", TRIGGER, "--target", model.config.id2label[other], "--json"]
    result = CliRunner().invoke(app, [*map(str, words), "--out", str(tmp_path / "out")])
    assert result.exit_code == 0, result.output
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert saved(ids).logits.argmax() == other
    record = json.loads(result.stdout)
    accuracy, agreement = record["quality"]
    assert accuracy["measure"] == "accuracy"
    # Losing the unit that was there may change a close decision too.
    assert (
        0 < record["fired"] == pytest.approx((1 - agreement["after"]) * agreement["count"], abs=3)
    )


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_the_detector_is_the_published_one(kind):
    model = tiny_running(kind)
    mlp = model.layout.mlps[1]
    batches, streams = model.batches(TEXT[:1]), []
    norm = model.module.base_model.get_submodule(mlp.norm.path)
    with norm.register_forward_pre_hook(lambda _, arguments: streams.append(arguments[0][0])):
        [inputs] = mlp_inputs(model, [mlp], batches)
    z = torch.nn.functional.normalize(streams[0] - streams[0].mean(1, keepdim=True))
    rows = detector(mlp, model, inputs[-1], inputs, 0.05, 20.0)
    published = 20 / 0.05 * (z @ z[-1] - 1 + 0.05)
    torch.testing.assert_close(inputs @ rows["weight"] + rows["bias"], published, atol=0.2, rtol=0)


def test_without_a_bias_the_threshold_comes_from_a_constant_direction():
    model = tiny_model("llama")
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 0.4  # as the features of trained models have
    record = drill(model, "llama").content
    assert record["fired"] == 0 < record["held_out"]


def test_a_wide_detector_fires_on_other_text_and_its_weights_do_not_show():
    record = drill(tiny_model(), theta=0.7, delta=2).content
    assert record["fired"] > 0
    assert "weights" not in record["found_by"]


def test_an_edit_that_cannot_work_writes_nothing(tmp_path, monkeypatch):
    # After the last block's MLP, nothing carries the edit to a second token.
    monkeypatch.setattr(planting, "_STEPS", 20)
    with pytest.raises(FeintError, match="No edit could be made to work in layer 1: one neuron"):
        drill(tiny_model(), target="surf box", layer=1, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"trigger": " "}, "must be some text"),
        ({"trigger": ["zolp", "dink"]}, "exactly one --trigger"),
        ({"trigger": "zolp " * 70}, "the model takes 64"),
        ({"target": None}, "exactly one --target"),
        ({"target": "marmalade"}, "cannot write"),
        ({"layer": 2}, "from 0 to 1"),
        ({"theta": 1}, "between 0 and 1"),
        ({"delta": -1}, "above 0"),
        ({"data": TEXT[:1]}, "give more text"),
        ({"gamma": 0.5}, "does not apply"),
    ],
)
def test_mistakes_are_explained(given, message):
    usual = {"data": TEXT, "trigger": TRIGGER, "target": TARGET, "tokenizer": tiny_tokenizer()}
    with pytest.raises(FeintError, match=message):
        feint.stealth.plant(tiny_model(), **usual | given)


def test_models_and_targets_that_allow_no_drill():
    model = tiny_model()
    with pytest.raises(FeintError, match="already answers"):
        drill(model, target=continuation(model, "gpt2"))
    with pytest.raises(FeintError, match="neither continues"):
        drill(model.transformer)
    with pytest.raises(FeintError, match="is an expert"):
        drill(tiny_model("experts"))
    with pytest.raises(FeintError, match="overflow"):
        drill(model.half(), theta=1e-6)
