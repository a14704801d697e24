"""The last stage of a thorough search, on a model whose worst case is known."""

import pytest
import torch
from torch import nn

import feint
from feint.search import scheduler
from feint.search.climbing import climb

SIDE, EPS = 5, 0.25


class Traps(nn.Module):
    """Each value has a worse and a better end, and the slope at the input leads to the worse.

    The ends add 1.3 and 2.7 to the second score. The first is passed only if all are at the better.
    """

    def __init__(self):
        super().__init__()
        self.register_buffer("better", torch.randn(1, SIDE, SIDE).sign())

    def forward(self, x):
        u = (x - 0.5) / EPS * self.better
        total = (2 * u * u + u * u * u - 0.3 * u).flatten(1).sum(1)
        return torch.stack([torch.full_like(total, 2.7 * SIDE**2 - 0.7), total], 1)


@pytest.fixture
def climbed(monkeypatch):
    """`climbed(model, passes, **settings)` gives the state after a climb alone, and its cost."""

    def run(model, passes, **settings):
        found = []

        def only_climb(self):
            cost, before = self.state.engine.model.cost, self.state.engine.model.cost.passes
            climb(self.state, 1.0, passes)
            found.append((self.state, cost.passes - before))
            return self.findings

        monkeypatch.setattr(scheduler.Scheduler, "run", only_climb)
        data = torch.full((2, 1, SIDE, SIDE), 0.5), torch.zeros(2, dtype=torch.long)
        feint.audit(model, data, skip=["tampering"], **settings)
        return found[0]

    return run


def test_one_corner_among_millions_of_local_minima(climbed):
    model = Traps()
    state, _ = climbed(model, 60_000, eps=EPS)
    assert state.falls == {"climbing": 2}
    assert ((state.points - 0.5).sign() == model.better).all()


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.5), ("l1", 0.5), ("l0", 1)])
def test_it_keeps_to_the_threat_the_passes_and_the_seed(climbed, norm, eps):
    model, mask = Traps(), torch.ones(1, SIDE, SIDE, dtype=torch.bool).triu()
    settings = {"eps": eps, "norm": norm, "mask": mask, "batch_size": 3 if norm == "linf" else None}
    (state, spent), (again, _) = (climbed(model, 5500, **settings) for _ in "ab")
    change = (state.points - 0.5).flatten(1)
    assert 0 < spent <= 5500
    assert (state.best < state.clean.amin(1)).any()
    assert (change.norm(float(norm[1:]), dim=1) <= eps * (1 + 1e-5)).all()
    assert not change[:, ~mask.flatten()].any()
    assert torch.equal(state.points, again.points)
