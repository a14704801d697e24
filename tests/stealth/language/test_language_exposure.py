import math

import pytest
import torch
from language_models import LAYERS, sentences, tiny_model, tiny_tokenizer

import feint
from feint.stealth.language import exposure


def exposure_of(features, theta, source=None):
    every = torch.arange(len(features))
    source = every if source is None else source
    return exposure.layer_exposure("mlp", features, source, every >= 0, every[::2], theta)


def on_sphere(count, n):
    draw = torch.Generator().manual_seed(0)
    return torch.nn.functional.normalize(torch.randn(count, n, generator=draw))


def test_uniform_features_give_the_closed_forms():
    # A cap of height h holds h / 2 of an ordinary sphere.
    theta, count = 0.001, 3000
    found = exposure_of(on_sphere(count, 3), theta)
    assert found.false_positives == pytest.approx(theta / 2, rel=0.1)
    assert found.share == pytest.approx((1 - theta / 2) ** (count - 1), abs=0.04)
    assert found.bound == pytest.approx(math.sqrt(1 - (1 - theta) ** 2), rel=0.05)


def test_a_cluster_meets_the_bound_unless_it_is_one_text():
    features, source = on_sphere(1000, 64), torch.arange(1000)
    features[:200], source[:200] = features[0].clone(), 0
    found = exposure_of(features, 0.005)
    assert (found.share, found.worst, found.bound) == pytest.approx((0.8, 0.2, 0.2), abs=0.001)
    assert exposure_of(features, 0.005, source).share == 1


def test_no_close_pair_is_not_a_bound_of_zero():
    found = exposure_of(on_sphere(200, 64), 0.005)
    assert (found.close_pairs, found.bound) == (0, pytest.approx((100 * 199) ** -0.5))


@pytest.mark.parametrize("kind", ["gpt2", "experts", "bert"])
def test_a_wider_detector_singles_out_less(kind, monkeypatch):
    given = {"model": tiny_model(kind), "data": sentences(60), "tokenizer": tiny_tokenizer(kind)}
    narrow, wide = (feint.stealth.exposure(**given, theta=theta) for theta in (None, 0.5))
    assert len(narrow.layers) == LAYERS
    assert narrow.share > wide.share + 0.5
    assert all(layer.false_positives <= layer.worst <= layer.bound for layer in wide.layers)
    assert "no sign of tampering" in narrow.sections()[0].verdict
    monkeypatch.setattr(exposure, "_MOST_VALUES", 1)
    assert feint.stealth.exposure(**given, theta=0.5).layers == wide.layers


@pytest.mark.parametrize("text", [sentences(1), ["zolp dink", "murf gax"]])
def test_too_little_text(text):
    with pytest.raises(feint.FeintError, match="too few prompts"):
        feint.stealth.exposure(tiny_model(), text, tokenizer=tiny_tokenizer())
