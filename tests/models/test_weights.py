"""Checkpoints of training fit the network inside them."""

import argparse
import enum
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import feint
from feint.models.load import load_model
from feint.models.weights import load_weights, read_weights


def network(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))


def named(prefix, seed=1):
    return {prefix + key: value for key, value in network(seed).state_dict().items()}


def loads(tmp_path, content, part="", seed=1):
    torch.save(content, tmp_path / "last.ckpt")
    load_weights(module := network(0), read_weights(f"{tmp_path / 'last.ckpt'}{part}"))
    return all(map(torch.equal, module.state_dict().values(), named("", seed).values()))


class Settings(dict):
    pass


class AttributeDict(dict):
    pass


class Stage(enum.Enum):
    FIT = "fit"


def touch(path):
    path.touch()


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return touch, (self.path,)


LOSS = {"criterion.weight": torch.ones(3), "accuracy.total": torch.tensor(7)}
PREFIXES = ["", "model.", "net.module.", "model._orig_mod.", "_orig_mod.net.", "module._orig_mod."]


@pytest.mark.parametrize("prefix", PREFIXES)
def test_the_network_is_found_beside_the_rest(prefix, tmp_path):
    settings = argparse.Namespace(home=Path("data"), stage=Stage.FIT, rate=np.float64(0.1))
    content = {
        "state_dict": named(prefix) | LOSS,
        "hyper_parameters": AttributeDict(settings=settings, weights=np.ones(3)),
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(6, 4)}}}],
        "epoch": 3,
    }
    assert loads(tmp_path, content)


def test_nothing_beside_the_weights_is_run(tmp_path):
    assert loads(tmp_path, {"state_dict": named("model."), "note": Touching(tmp_path / "ran")})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "part"),
    [
        ({"state_dict": named("model.") | named("ema.module.", 2)}, "ema.module"),
        ({"state_dict": named(""), "state_dict_ema": named("", 2)}, "state_dict_ema"),
        ({"model": named(""), "ema": {"shadow": named("", 2)}}, "ema.shadow"),
    ],
)
def test_twins_are_asked_about(content, part, tmp_path):
    with pytest.raises(feint.FeintError, match=f"moving average.*FILE#{part}"):
        loads(tmp_path, content)
    assert loads(tmp_path, content, f"#{part}", seed=2)


def test_an_alias_is_no_twin(tmp_path):
    assert loads(tmp_path, {"state_dict": named("model.") | named("backbone.")})


def test_no_layer_is_dropped_unasked(tmp_path):
    content = {"state_dict": named("backbone.") | {"head.weight": torch.ones(2, 3)}}
    with pytest.raises(feint.FeintError, match=r"other layers too, such as head\.weight"):
        loads(tmp_path, content)
    assert loads(tmp_path, content, "#backbone")


@pytest.mark.parametrize(
    ("content", "part", "words"),
    [
        (named("model.") | {"model.3.weight": torch.ones(2, 3)}, "", "do not fit.*3.weight"),
        (named("model.") | {"model.2.bias": torch.ones(5)}, "", "do not fit.*size mismatch"),
        (dict(list(named("").items())[1:]), "", "do not fit.*0.weight"),
        ({"state_dict": named("model.")}, "#ema", "no part ema; it holds state_dict.model"),
        (network(1), "", "--trust"),
        ({"state_dict": named(""), "settings": Settings(a=1)}, "", "--trust"),
    ],
)
def test_mistakes_are_named(content, part, words, tmp_path):
    with pytest.raises(feint.FeintError, match=words):
        loads(tmp_path, content, part)


def test_a_checkpoint_given_as_the_model_points_to_weights(tmp_path):
    torch.save({"state_dict": network(0).state_dict()}, path := tmp_path / "last.ckpt")
    with pytest.raises(feint.FeintError, match=r"file.py:Class, and --weights .*last.ckpt"):
        load_model(path)
