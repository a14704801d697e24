"""The one pass that an audit, its scan and its exposure share, and what they gather from it."""

import numpy as np
import pytest
import torch
from intruder import Intruder, hosts
from PIL import Image
from small_models import Watched, digits, trained

import feint
from feint import stealth
from feint.data import shards
from feint.data.readers import images
from feint.stealth import audit_check, repeats
from feint.stealth.activity import Activity

X, Y = digits()


def findings(result):
    scan, exposure = result.tampering.scan, result.tampering.exposure
    alarms = [(alarm.layer, alarm.unit, alarm.strength) for alarm in scan.alarms]
    return alarms, scan.units, scan.idle, exposure.layers, exposure.concentration


@pytest.mark.parametrize("limit", [None, 250])
@pytest.mark.parametrize("watched_shards", [0, 1])
def test_shards_that_were_not_watched_give_the_same_findings(limit, watched_shards, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_INPUTS", 110)
    net = trained("cnn")
    planted = Intruder(net, hosts(net)[3], X[:700]).plant(X[700], 3, "relu", "whitened")
    given = {"eps": 0.3, "effort": "quick", "limit": limit}
    shared = feint.audit(planted, (X[800:1100], Y[800:1100]), **given)
    watch, calls = audit_check.Check.clean_pass, []

    def only_the_first(*arguments):
        calls.append(None)
        return watch(*arguments) if len(calls) <= watched_shards else None

    monkeypatch.setattr(audit_check.Check, "clean_pass", only_the_first)
    apart = feint.audit(planted, (X[800:1100], Y[800:1100]), **given)
    assert findings(shared) == findings(apart) and shared.tampering.scan.alarms
    assert torch.equal(shared.sizes, apart.sizes) and shared.cost.passes == apart.cost.passes
    saved = apart.tampering.cost.passes - shared.tampering.cost.passes
    assert saved == len(shared) - 110 * watched_shards


def test_the_audit_finds_what_the_commands_find_in_half_a_pass_more():
    watched = Watched(trained("mlp"))
    passes = []
    for skip in (["tampering"], []):
        watched.forwards = 0
        result = feint.audit(watched, (X[:1000], Y[:1000]), eps=0.5, skip=skip, fast=False)
        passes.append(watched.forwards)
    assert passes[1] - passes[0] < 700
    scan, exposure = stealth.scan(watched, X[:1000]), stealth.exposure(watched, X[:1000])
    assert (result.tampering.scan.units, result.tampering.scan.idle) == (scan.units, scan.idle)
    assert result.tampering.exposure.share == pytest.approx(exposure.share, abs=0.005)


@pytest.mark.parametrize("positions", [1, 5])
def test_activity_in_parts_is_that_of_the_whole(positions, device):
    rows = torch.randn(90, positions, 7, generator=torch.Generator().manual_seed(0)).to(device)
    first, *others = map(Activity.of, rows.split([4, 30, 40, 16]))
    total = sum(others, first)
    assert torch.equal(total.highs, rows.amax(1).topk(11, 0).values)
    assert torch.equal(total.lows, rows.amin(1).topk(11, 0, largest=False).values)
    assert torch.equal(total.above, (rows > 0).any(1).sum(0))
    assert torch.equal(total.below, (rows < 0).any(1).sum(0))
    torch.testing.assert_close(total.variance, rows.double().var((0, 1), correction=0))


def test_copies_are_found_among_more_inputs_than_anchors():
    points = torch.randn(3000, 32, generator=torch.Generator().manual_seed(0))
    points[100:130] = points[5] + 0.01 * points[100:130]
    found = repeats.originals(points)
    assert len(found[[5, *range(100, 130)]].unique()) == 1 and len(found.unique()) == 2970


def test_each_photo_is_decoded_once(tmp_path, monkeypatch):
    for at in range(120):
        (folder := tmp_path / str(int(Y[at]))).mkdir(exist_ok=True)
        Image.fromarray((X[at, 0] * 255).numpy().astype(np.uint8)).save(folder / f"{at}.png")
    decode, calls = images.to_array, []
    monkeypatch.setattr(images, "to_array", lambda *a, **k: calls.append(0) or decode(*a, **k))
    assert feint.audit(trained("mlp"), tmp_path, eps=0.5).tampering.scan.inputs == len(calls) == 120
