"""Each option is declared once, and everything else follows from that."""

import inspect
import json
from dataclasses import MISSING, dataclass, fields

import pytest
from small_models import digits, trained
from truth import linear_problem
from typer.main import get_command

import feint
from feint import options
from feint.cli import app
from feint.cli.commands import COMMANDS
from feint.evaluation import request

MODEL, X, Y = linear_problem(3, (1, 5, 5), 120, seed=0)
FUNCTIONS = {
    "audit": feint.audit,
    "patch": feint.patch,
    "harden": feint.harden,
    "verify": feint.verify,
    "compare": feint.compare,
    "report": feint.review,
    **{f"stealth {n}": getattr(feint.stealth, n) for n in ("exposure", "plant", "scan", "repair")},
    **{f"poison {name}": getattr(feint.poisoning, name) for name in ("drill", "screen")},
}


@pytest.mark.parametrize("words", FUNCTIONS)
def test_each_function_takes_what_its_command_takes_with_the_same_defaults(words):
    command = get_command(app)
    for word in words.split():
        command = command.commands[word]
    taken = inspect.signature(FUNCTIONS[words]).parameters
    typed = {one.name for one in command.params} - {"json", "markdown", "junit"}
    assert typed <= taken.keys()
    assert all(one.kind is not one.VAR_KEYWORD for one in taken.values())
    for group in reversed(COMMANDS[words].groups):  # the first group that has an option counts
        taken = {**taken, **{f"={one.name}": one.default for one in fields(group)}}
    for name in typed:
        declared = inspect.Parameter.empty if taken[f"={name}"] is MISSING else taken[f"={name}"]
        assert taken[name].default == declared, name


def test_every_argument_of_audit_is_in_a_group():
    groups = inspect.get_annotations(request.Request, eval_str=True).values()
    declared = {name for group in groups for name in group.specs()}
    assert declared == set(inspect.signature(feint.audit).parameters) - {"model", "data"}


def test_a_new_option_cannot_be_forgotten_by_resume_or_verify(tmp_path, monkeypatch):
    @dataclass(frozen=True)
    class More(options.SearchOptions):
        patience: int = options.option(3, "A new option.")

    monkeypatch.setattr(request, "SearchOptions", More)
    feint.audit(MODEL, (X, Y), eps=0.01, out=tmp_path)
    key = json.loads((tmp_path / "report.json").read_text())["key"]
    assert More.stored_in(key)["patience"] == 3
    monkeypatch.setattr(More, "of", classmethod(lambda cls, given: cls(patience=4)))
    with pytest.raises(feint.FeintError, match="another patience"):
        feint.audit(MODEL, (X, Y), eps=0.01, out=tmp_path)


@pytest.mark.parametrize("name", ["scan", "exposure", "repair", "plant"])
def test_the_stealth_functions_write_what_their_commands_write(name, tmp_path):
    more = {"trigger": 7, "target": 3} if name == "plant" else {}
    model, data = trained("mlp"), tuple(part[:300] for part in digits())
    getattr(feint.stealth, name)(model, data, out=tmp_path, **more)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["command"] == f"stealth {name}"
    assert report["repeat"].startswith(f"feint.stealth.{name}(model, data, ")
    assert (tmp_path / "model.pt2").exists() == (name in ("repair", "plant"))
    assert name != "scan" or feint.verify(tmp_path, model, data)


@pytest.mark.parametrize(
    ("words", "given", "message"),
    [
        ("stealth scan", {"out": True}, "--out cannot be of type bool; give a path"),
        ("stealth scan", {"out": __file__}, "is a file, not a folder"),
        ("stealth scan", {"weights": {}}, "--weights cannot be of type dict; give a path"),
        ("stealth scan", {"against": 3}, "--against cannot be of type int"),
        ("stealth plant", {"trigger": -1, "target": 0}, "give one from 0 to 119"),
        ("poison drill", {"attacks": []}, "at least one attack and one share"),
        ("poison drill", {"shares": []}, "at least one attack and one share"),
        ("poison drill", {"attacks": 3}, "3 is unknown"),
        ("harden", {"eps": 0.1, "progress": True}, "progress=True cannot be called"),
        ("harden", {"eps": 0.1, "bottleneck": 2.5}, "--bottleneck 2.5 cannot be used"),
    ],
)
def test_a_bad_argument_is_refused_in_a_sentence(words, given, message):
    with pytest.raises(feint.FeintError, match=message):
        FUNCTIONS[words](MODEL, (X, Y), **given)


def test_none_stands_for_the_default():
    assert options.PlantOptions.of({"gamma": None, "eps": None}) == options.PlantOptions()
