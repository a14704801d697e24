"""What the reports say of proved and unsettled inputs."""

import csv
import io
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
from truth import linear_problem

import feint
from feint.evaluation.report import record, summary
from feint.report import ci
from feint.report.page import page

CAUSE = "The search could not see past a sort; give the scores."


@cache
def audited():
    model, x, y = linear_problem(3, (1, 5, 5), 50, seed=0)
    return feint.audit(model, (x, y), eps=0.01, skip=["tampering"])


def with_states(proved, withstood, unsettled, **more):
    at, settled = torch.arange(50), proved + withstood
    robust = at < settled + unsettled
    flags = {"robust": robust, "proved": at < proved, "unsettled": robust & (at >= settled)}
    return replace(audited(), clean=at >= 0, **flags, **more)


def test_an_inconclusive_verdict_gives_both_ends_and_the_cause_everywhere():
    result = with_states(5, 10, 25, fail_under=50, doubts=[CAUSE])
    parts = summary.sections(result)
    for text in (page("", parts), ci.markdown(parts), ci.junit("", parts), result._repr_html_()):
        assert "5 proved, 10 withstood, 25 unsettled" in text
        assert "30.0% to 80.0%" in text and "50% is required" in text and CAUSE in text
    expected = {"proved": 5, "withstood": 10, "unsettled": 25}
    assert expected.items() <= result.record().items()
    rows = csv.DictReader(io.StringIO(record.table(result)))
    assert Counter(row["state"] for row in rows) == expected | {"": 10}


def test_a_pass_counts_the_settled_inputs():
    main = summary.sections(with_states(5, 25, 10, fail_under=50, doubts=[CAUSE]))[0]
    assert main.verdict.startswith("Pass: 30 of 50")


def test_one_method_says_why_it_cannot_pass():
    settings = audited().settings | {"command": "attack", "method": {"name": "pgd"}}
    main = summary.sections(with_states(0, 0, 40, fail_under=50, settings=settings))[0]
    assert "0.0% of" in main.context and "run feint audit" in main.context


@pytest.mark.parametrize(("states", "exact"), [((9, 0, 0), True), ((9, 1, 0), 0), ((9, 0, 1), 0)])
def test_the_figure_is_exact_only_if_every_survivor_is_proved(states, exact):
    note = summary.sections(with_states(*states))[0].note
    assert ("exact" in note, "is an upper bound" in note) == (exact, not exact)
