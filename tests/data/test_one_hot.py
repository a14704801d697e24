"""One-hot columns, against every valid row of a linear model."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feint
from feint.data.readers.one_hot import find_groups
from feint.threats.tabular import Columns

pd = pytest.importorskip("pandas")
RNG = np.random.default_rng(0)
PLAIN = pd.DataFrame(
    {
        "amount": RNG.normal(size=120),
        "town": RNG.choice(["Ayr", "New York", "New Haven", "Bath"], 120),
        "job": RNG.choice(list("pqr"), 120),
    }
)


def problem(frame):
    weights = np.r_[3, np.random.default_rng(1).normal(size=frame.shape[1] - 1)]

    def model(rows):
        score = np.asarray(rows, float) @ weights
        return np.stack([-score, score], 1)

    return model, (frame, model(frame).argmax(1))


def truth(model, data, groups, fixed=()):
    """Each row against all rows made of the values that the table has, at both ends of 0.1."""
    frame, y = data[0].astype(float), data[1]
    robust = np.ones(len(frame), bool)
    values = [frame[group].drop_duplicates().to_numpy() for group in groups]
    for step, *chosen in itertools.product((-0.1, 0.1), *values):
        moved = frame.assign(amount=frame.amount + step)
        for group, row in zip(groups, chosen, strict=True):
            moved[group] = row
        allowed = (moved[list(fixed)] == frame[list(fixed)]).all(axis=1).to_numpy()
        robust &= ~allowed | (model(moved).argmax(1) == y)
    return robust.tolist()


@pytest.mark.parametrize("fixed", [(), ("town_Bath",), ("job_q", "job_r")])
@pytest.mark.parametrize("drop_first", [False, True])
def test_unlisted_groups_take_every_valid_value_and_no_other(drop_first, fixed, tmp_path):
    model, data = problem(frame := pd.get_dummies(PLAIN, drop_first=drop_first))
    groups = [[name for name in frame if name.startswith(stem)] for stem in ("town", "job")]
    result = feint.audit(model, data, eps=0.1, fixed=fixed, effort="quick", out=tmp_path)
    assert result.robust.tolist() == truth(model, data, groups, fixed)
    examples = pd.DataFrame([row.tolist() for row in result.examples.values()], columns=list(frame))
    for group in groups:
        assert {*map(tuple, examples[group].to_numpy())} <= {*map(tuple, frame[group].to_numpy())}
    assert feint.load_run(tmp_path).threat == result.threat and feint.verify(tmp_path, model, data)


def test_a_radius_of_zero_holds_a_group_and_named_radii_move_it_as_numbers():
    model, data = problem(frame := pd.get_dummies(PLAIN[["amount", "job"]]))
    held = feint.audit(model, data, eps="amount=0.1,*=0", effort="quick")
    assert held.robust.tolist() == truth(model, data, [])
    moved = feint.audit(model, data, eps=dict.fromkeys(frame, 0.1), effort="quick")
    corners = [frame + np.array(signs) for signs in itertools.product((-0.1, 0.1), repeat=4)]
    exact = np.all([model(corner).argmax(1) == data[1] for corner in corners], 0)
    assert moved.robust.tolist() == exact.tolist()
    with pytest.raises(feint.FeintError, match="none of them a radius"):
        feint.audit(model, data, eps="job_p=0.2,*=0.1")


def test_a_curve_keeps_groups_valid():
    model, data = problem(frame := pd.get_dummies(PLAIN[["amount", "job"]], drop_first=True))
    result = feint.audit(model, data, eps=[0.1, 0.3], effort="quick")
    assert result.withstood(0.1).tolist() == truth(model, data, [list(frame)[1:]])


def test_other_norms_need_the_groups_fixed():
    model, data = problem(pd.get_dummies(PLAIN[["amount", "job"]]))
    with pytest.raises(feint.FeintError, match="job_q,job_r are one-hot"):
        feint.audit(model, data, eps=0.1, norm="l2", fixed="job_p")
    result = feint.audit(model, data, eps=0.1, norm="l2", fixed="job_p,job_q,job_r", effort="quick")
    assert result.robust.tolist() == truth(model, data, [])


def test_rare_flags_are_asked_about_and_may_then_switch_together():
    rows = np.arange(120)
    model, data = problem(PLAIN[["amount"]].assign(has_boat=rows < 3, has_plane=rows > 117))
    with pytest.raises(feint.FeintError, match="has_boat,has_plane may encode a category"):
        feint.audit(model, data, eps=0.1)
    result = feint.audit(model, data, eps=0.1, categorical="has_boat,has_plane", effort="quick")
    assert result.robust.tolist() == truth(model, data, [["has_boat"], ["has_plane"]])


def found(frame, listed=()):
    columns = range(frame.shape[1])
    return find_groups([*map(str, frame)], frame.to_numpy(float), columns, listed)


def test_groups_without_telling_names():
    full, dropped = (pd.get_dummies(PLAIN, drop_first=d).T.reset_index(drop=True).T for d in (0, 1))
    assert found(full) == [((1, 2, 3, 4), False, True), ((5, 6, 7), False, True)]
    assert found(dropped) == [((1, 2, 3), True, False), ((4, 5), True, False)]
    assert all(group.sure for group in found(dropped, range(1, 6)))


def test_scattered_columns_an_absent_value_and_a_category_of_two():
    frame = pd.get_dummies(PLAIN).assign(job_s=0).add_prefix("cat__")
    assert found(frame.iloc[:, [1, 5, 2, 6, 3, 7, 4, 8]]) == [
        ((0, 2, 4, 6), False, True),
        ((1, 3, 5, 7), False, True),
    ]
    two = pd.get_dummies(PLAIN[["job"]].assign(sex=RNG.choice(["f", "m"], 120)), drop_first=True)
    assert found(two) == [((0, 1), True, True), ((2,), True, False)]


@pytest.mark.parametrize("seed", range(20))
def test_independent_flags_are_no_group(seed):
    rng = np.random.default_rng(seed)
    flags = rng.random((200, 40)) < rng.choice([0.003, 0.02, 0.1, 0.5], 40)
    assert not found(pd.DataFrame(flags).add_prefix("has_"))


@given(
    seed=st.integers(0, 2**31), dropped=st.booleans(), fixed=st.sets(st.integers(0, 3), max_size=3)
)
def test_choices_reach_each_valid_row_and_projections_no_other(seed, dropped, fixed):
    limits = {str(at): float(at not in fixed) for at in range(4)}
    kinds = dict.fromkeys(range(4), (0.0, 1.0))
    threat = Columns(1.0, -2, 3, limits, (), kinds, groups=((0, 1, 2, 3),), dropped=(0,) * dropped)
    valid, ((columns, rows),) = torch.eye(4 + dropped, 4), threat.choices()
    for row in valid:
        allowed = {tuple(v.tolist()) for v in valid if all(v[at] == row[at] for at in fixed)}
        x = row.repeat(len(rows), 1)
        tried = x.index_copy(1, torch.tensor(columns), rows.float())
        assert {*map(tuple, threat.projection(x)(tried).tolist())} == allowed
        drawn = threat.round_inside(x, threat.sample(x, torch.Generator().manual_seed(seed)))
        assert {*map(tuple, drawn.tolist())} <= allowed
        inside = threat.contains(row.repeat(len(valid), 1), valid)
        assert {*map(tuple, valid[inside].tolist())} == allowed
