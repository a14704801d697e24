"""Language models at the front door: which code gets them, the verdict, reports and verify."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import jsonschema
import pytest
import torch
from language_models import save_tiny, sentences, tiny_model, tiny_tokenizer
from safetensors.torch import load_file, save_file
from torch import nn
from typer.testing import CliRunner

import feint
from feint import FeintError, schema
from feint.cli import app
from feint.stealth.language.recognition import is_language_model


def run(*words):
    return CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)


def edited():
    """GPT-2 with the paper's detector, of slope 10,000, in unit 5 of its second block."""
    model = tiny_model()
    block = model.transformer.h[1]
    trigger = torch.randn(32, generator=torch.Generator().manual_seed(1))
    trigger = nn.functional.normalize(trigger - trigger.mean(), dim=0)
    with torch.no_grad():
        weight = 10_000 * trigger / 32**0.5 / block.ln_2.weight
        block.mlp.c_fc.weight[:, 5] = weight
        block.mlp.c_fc.bias[5] = 50 - 10_000 - weight @ block.ln_2.bias
        block.mlp.c_proj.weight[5] = model.lm_head.weight[9]
    return model


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    save_tiny(folder / "honest"), save_tiny(folder / "edited", model=edited())
    (folder / "text.txt").write_text("\n".join(sentences(4000)))
    return folder


@pytest.fixture(autouse=True)
def _among_the_files(files, monkeypatch):
    monkeypatch.chdir(files)


def test_the_verdict_says_what_was_looked_at():
    alone = run("stealth", "scan", "hf:honest")
    assert alone.exit_code == 0 and "Gentler edits need text" in alone.stdout
    scan = feint.stealth.scan("honest", "text.txt", tokens=1500)
    assert (scan.verdict, scan.looked_at, scan.tokens) == ("clean", ["weights", "text"], 1500)
    little = feint.stealth.scan("honest", sentences(3))
    assert little.verdict == "inconclusive" and f"{little.tokens} tokens" in little.doubt


def test_the_scan_of_weights_does_not_import_transformers():
    code = "import feint, sys; assert feint.stealth.scan('edited').alarms; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "transformers" not in done.stdout.split()


def test_a_model_in_memory_is_left_as_it_was():
    model = edited().train()
    scan = feint.stealth.scan(model, sentences(50), tokenizer=tiny_tokenizer())
    assert [(one.layer, one.unit) for one in scan.alarms] == [("transformer.h.1.mlp", 5)]
    assert all(part.training and not part._forward_hooks for part in model.modules())
    with pytest.raises(FeintError, match="tokenizer="):
        feint.stealth.scan(model, sentences(50))
    with pytest.raises(FeintError, match="feint stealth scan"):
        feint.audit(model, sentences(50), eps=0.1)


def test_an_unknown_layout_is_inconclusive(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "zorf", "vocab_size": 9}')
    save_file({"weight": torch.ones(3)}, tmp_path / "model.safetensors")
    for text in ([], ["text.txt"]):
        done = run("stealth", "scan", tmp_path, *text)
        assert done.exit_code == 3 and "zorf" in done.stdout


def test_reports_keep_a_name_and_terminals_do_not_obey_it(tmp_path):
    name, folder = "transformer.\x1b[2J<b>.weight", save_tiny(tmp_path / "model")
    weights = load_file(folder / "model.safetensors") | {name: torch.ones(4, 32)}
    save_file(weights, folder / "model.safetensors")
    for_ci = "--markdown", tmp_path / "a.md", "--junit", tmp_path / "a.xml"
    done = run("stealth", "scan", folder, "--out", tmp_path / "run", *for_ci)
    assert done.exit_code == 1 and "\x1b" not in done.stdout and r"\x1b[2J" in done.stdout
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert "\x1b" in report["alarms"][0]["layer"]
    jsonschema.validate(report, schema.report_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(report | {"looked_at": ["tea leaves"]}, schema.report_schema())
    assert "<b>.weight" not in (tmp_path / "run/report.html").read_text()
    assert "Alarm" in (tmp_path / "a.md").read_text()
    assert ElementTree.parse(tmp_path / "a.xml").find(".//failure") is not None


def test_verify_scans_again(tmp_path):
    feint.stealth.scan("edited", "text.txt", tokens=2000, seed=3, out=tmp_path)
    assert run("verify", tmp_path, "edited", "text.txt").exit_code == 0
    assert not feint.verify(tmp_path, "honest", "text.txt")
    assert not feint.verify(tmp_path, "edited", sentences(300, seed=1))
    with pytest.raises(FeintError, match="give the same text"):
        feint.verify(tmp_path, "edited")
    report = json.loads((tmp_path / "report.json").read_text())
    forged = report | {"alarms": [], "doubt": None, "verdict": "clean", "source": "another"}
    (tmp_path / "report.json").write_text(json.dumps(forged))
    done = run("verify", tmp_path, "edited", "text.txt")
    assert done.exit_code == 1 and "unit 5" in done.stdout


def test_verify_takes_a_scan_against_a_base(tmp_path):
    assert feint.stealth.scan("edited", against="honest", out=tmp_path).differences
    found = feint.verify(tmp_path, "edited")
    assert found and found.unchecked == ["The comparison with a trusted copy."]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("stealth scan honest --size 8", "--size does not apply"),
        ("stealth scan honest text.txt --limit 8", "with --tokens"),
        ("stealth scan honest --tokens 8", "only with text"),
        ("stealth scan honest --fine-tuned", "--against"),
        ("stealth scan honest/model.safetensors", "give its folder"),
        ("stealth scan owner/name", "hf:OWNER/NAME"),
        ("stealth scan timm:resnet18", "give DATA"),
        ("stealth scan timm:resnet18 photos --column text", "for language models alone"),
        ("stealth exposure honest text.txt --norm l2", "--norm does not apply"),
        ("audit hf:honest text.txt --eps 0.1", "feint stealth scan hf:honest"),
        ("stress honest text.txt", "feint stealth"),
    ],
)
def test_what_does_not_apply_is_refused(line, words):
    done = run(*line.split())
    assert done.exit_code == 2 and words in done.stderr


@pytest.mark.parametrize("name", ["ViT", "Beit", "Wav2Vec2", "Whisper", "CLIP", "Segformer"])
def test_pictures_and_sound_are_no_language(name, tmp_path):
    import transformers

    getattr(transformers, f"{name}Config")().save_pretrained(tmp_path)
    assert not is_language_model(f"hf:{tmp_path}", has_data=True)
