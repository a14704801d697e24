"""Keras and JAX twins of a reference model: `python -m benchmarks.frameworks [WORD ...]`."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

import feint
from benchmarks import reference
from benchmarks.cases import Outcome, main

_MODELS, _INPUTS = ("mnist_fast_fgsm", "cifar_cnn_a_adv"), 1000


def _layers(model: nn.Module, side: int) -> Iterator[tuple[Any, list[np.ndarray]]]:
    """Each layer of a plain network, and its weights as a channels-last one holds them."""
    channels = 0
    for layer in (part for part in model.modules() if not list(part.children())):
        weights = [value.numpy() for value in layer.state_dict().values()]
        if isinstance(layer, nn.Conv2d):
            weights[0], channels = weights[0].transpose(2, 3, 1, 0), layer.out_channels
            side = (side + 2 * layer.padding[0] - layer.kernel_size[0]) // layer.stride[0] + 1
        elif isinstance(layer, nn.Linear):
            maps = weights[0].reshape(-1, channels, side, side) if channels else weights[0]
            weights[0], channels = np.moveaxis(maps, 1, -1).reshape(len(maps), -1).T, 0
        else:  # the mean and the deviation, if it normalises
            weights = [value.ravel() for value in weights]
        yield layer, weights


def keras_twin(model: nn.Module, shape: tuple[int, ...]) -> Any:
    """The network with channels last and a final softmax, for inputs of this `shape`."""
    from keras import Input, Sequential, layers

    twin = Sequential([Input(shape)])
    for layer, weights in _layers(model, shape[0]):
        if isinstance(layer, nn.Conv2d):
            twin.add(layers.ZeroPadding2D(layer.padding))
            twin.add(layers.Conv2D(layer.out_channels, layer.kernel_size, layer.stride))
        elif isinstance(layer, nn.Linear):
            twin.add(layers.Dense(layer.out_features))
        elif weights:
            twin.add(layers.Normalization(mean=weights[0], variance=weights[1] ** 2))
        else:
            twin.add(layers.ReLU() if isinstance(layer, nn.ReLU) else layers.Flatten())
        if isinstance(layer, nn.Conv2d | nn.Linear):
            twin.layers[-1].set_weights(weights)
    twin.add(layers.Softmax())
    return twin


def jax_twin(model: nn.Module, shape: tuple[int, ...]) -> Any:
    """The same as a jitted JAX function."""
    import jax

    steps, axes = list(_layers(model, shape[0])), ("NHWC", "HWIO", "NHWC")

    def twin(x: Any) -> Any:
        for layer, weights in steps:
            if isinstance(layer, nn.Conv2d):
                window = layer.stride, [(n, n) for n in layer.padding]
                x = jax.lax.conv_general_dilated(x, weights[0], *window, dimension_numbers=axes)
                x += weights[1]
            elif isinstance(layer, nn.Linear):
                x = x @ weights[0] + weights[1]
            elif weights:
                x = (x - weights[0]) / weights[1]
            else:
                x = jax.nn.relu(x) if isinstance(layer, nn.ReLU) else x.reshape(len(x), -1)
        return jax.nn.softmax(x)

    return jax.jit(twin)


def _audit(model: Any, data: reference.Data, eps: float) -> tuple[feint.Result, float]:
    """The result, and the processor's seconds on all threads."""
    start = time.process_time()
    result = feint.audit(model, data, eps=eps, skip=["tampering"], device="cpu")
    return result, time.process_time() - start


def twin(form: str, name: str) -> Outcome:
    """Loading, tracing and compiling count towards the twin's time. Imports do not."""
    os.environ |= {"KERAS_BACKEND": "jax" if "jax" in form else "torch", "JAX_PLATFORMS": "cpu"}
    zoo = reference.zoo()
    model, data, eps = zoo.load(name), reference.arrays(zoo.DATASET[name], _INPUTS), zoo.EPS[name]
    channels, *size = data[0].shape[1:]
    other = (jax_twin if form == "jax" else keras_twin)(model, (*size, channels))
    _audit(model, (data[0][:4], data[1][:4]), eps)  # a process's first audit imports more
    with tempfile.TemporaryDirectory() as folder:
        if form == "keras file":
            other.save(path := Path(folder, "twin.keras"))
            other = path
        (ours, seconds), (theirs, usual) = _audit(other, data, eps), _audit(model, data, eps)
    found, wanted = int(ours.robust.sum()), int(theirs.robust.sum())
    return (
        abs(found - wanted) <= 1 and seconds <= 2 * usual and ours.verdict == theirs.verdict,
        f"robust {found} vs {wanted}, {ours.verdict}; {seconds:.1f} s vs {usual:.1f} s, "
        f"{seconds / usual:.2f}x the time",
    )


CASES: dict[str, Callable[[], Outcome]] = {
    f"{name} {form}": partial(twin, form, name)
    for name in _MODELS
    for form in ("keras file", "keras on jax", "jax")
}

if __name__ == "__main__":
    sys.exit(main(CASES))
