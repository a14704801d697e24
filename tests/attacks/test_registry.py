"""An attack is added in one place, and is then known everywhere."""

import inspect
import re

import pytest
import torch
from truth import linear_problem
from typer.main import get_command

import feint
from feint import FeintError, attacks
from feint.cli import app


def test_an_attack_from_outside_works_as_a_function_and_in_an_audit(request):
    request.addfinalizer(lambda: attacks.METHODS.pop("brighten"))

    @attacks.attack("within_radius", "labels", ("linf",), aliases=("lighter",))
    def brighten(problem, *, share=1.0):
        return problem.each_batch(lambda batch: batch.project(batch.x + share * problem.threat.eps))

    model, x, _ = linear_problem(3, (6,), 40, seed=0)
    y, brighter = model(x).argmax(1), (x + 0.2).clamp(max=1)
    torch.testing.assert_close(brighten(model, x, y, 0.4, share=0.5), brighter)
    assert list(inspect.signature(brighten).parameters)[:6] == [
        "model",
        "x",
        "y",
        "eps",
        "norm",
        "share",
    ]
    result = feint.audit(model, (x, y), eps=0.2, method="lighter", skip=["tampering"])
    assert torch.equal(result.robust, model(brighter).argmax(1) == y)
    with pytest.raises(FeintError, match="choose linf"):
        brighten(model, x, y, 0.4, norm="l2")


def test_a_name_cannot_be_taken_twice():
    def pgd(problem):
        return problem.x

    with pytest.raises(FeintError, match="called pgd already"):
        attacks.attack("within_radius")(pgd)


def test_the_help_lists_the_registered_methods():
    options = get_command(app).commands["attack"].params
    listed = next(one.help for one in options if one.name == "method").partition(".")[0]
    assert set(re.split(", | or ", listed.replace("-", "_"))) == attacks.METHODS.keys()
