"""JAX functions, against JAX's own outputs and derivatives and against PyTorch twins."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import feint
from feint.models.load import load_model
from feint.runs.fingerprints import of_model

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

RNG = np.random.default_rng(0)
EPS = 0.04


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


KERNEL, DEPTHWISE, FIRST, SECOND = (
    normal(3, 3, 2, 4),
    normal(3, 3, 1, 4),
    normal(6, 8),
    normal(8, 3),
)
X = RNG.random((48, 6), np.float32)


def network(x, first=FIRST):
    return jax.nn.relu(jnp.dot(x - 0.5, first)) @ SECOND


DATA = X, (np.maximum((X - 0.5) @ FIRST, 0) @ SECOND).argmax(1)


def convolutions(x):
    conv = partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))
    x = jax.nn.leaky_relu(conv(x, KERNEL, (2, 2), "SAME"), 0.2)
    x = jax.nn.relu6(conv(x, DEPTHWISE, (1, 1), ((2, 1), (0, 2)), (2, 2), feature_group_count=4))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME")
    x = lax.reduce_window(jax.nn.elu(x - 3), 0.0, lax.add, (1, 2, 2, 1), (1, 1, 1, 1), "VALID")
    return jnp.pad(x, ((0, 0), (1, 0), (0, 1), (0, 0)))[:, ::-1, ::2].reshape(len(x), -1)


def attention(x):
    x = jax.nn.standardize(x.reshape(len(x), 8, 16))
    query, key = jnp.split(jax.nn.gelu(x), 2, -1)
    mixed = jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", query, key)) @ jax.nn.silu(x)
    parts = jnp.stack([mixed.mean(1), jnp.clip(x, 0, 1).cumsum(1).max(1)], 1)
    return jax.nn.log_softmax(jax.nn.softplus(parts[:, :, jnp.array([3, -1])]).sum(1))


def loop(x, step=jnp.tanh):
    state, _ = lax.scan(lambda h, _: (step(h + x @ FIRST), None), x @ FIRST, length=2)
    return jax.nn.softmax(state @ SECOND)


def called(function, x):
    loaded = load_model(function)
    loaded.module(torch.tensor(x[:2]))
    return loaded


@pytest.mark.parametrize(
    ("function", "shape", "rebuilt"),
    [(convolutions, (8, 8, 2), True), (attention, (8, 8, 2), True), (loop, (6,), False)],
)
def test_outputs_and_gradients_are_those_of_jax(function, shape, rebuilt):
    x = RNG.random((19, *shape), np.float32)
    module = called(jax.jit(function), x).module
    assert bool(module.replays()) == rebuilt
    points = torch.tensor(x, requires_grad=True)
    out = module(points)
    out.sin().sum().backward()

    def expected(x):
        out, backward = jax.vjp(function, x)
        return out, backward(jnp.cos(out))[0]

    for ours, theirs in zip((out.detach(), points.grad), jax.jit(expected)(x), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


def audit(model, **options):
    return feint.audit(model, DATA, eps=EPS, skip=["tampering"], device="cpu", **options)


class Twin(nn.Module):
    def forward(self, x):
        return ((x - 0.5) @ torch.tensor(FIRST)).relu() @ torch.tensor(SECOND)


@pytest.fixture(scope="module")
def twin():
    result = audit(Twin())
    assert 0.2 < result.robust_accuracy < 0.9
    return result


@jax.custom_vjp
def reversing(x):
    return x


reversing.defvjp(lambda x: (x, None), lambda _, gradient: (-gradient,))


@pytest.mark.parametrize(
    "function",
    [
        jax.jit(lambda x: jax.nn.softmax(1000 * network(x))),
        lambda x: {"logits": network(lax.stop_gradient(x).at[...].get()), "count": jnp.int32(1)},
        jax.jit(lambda x: network(reversing(x))),
    ],
    ids=["saturated softmax", "stop_gradient", "custom_vjp"],
)
def test_a_function_has_its_twins_survivors_whatever_its_derivative(function, twin):
    result = audit(function)
    assert result.verdict == "measured"
    assert torch.equal(result.robust, twin.robust)


def test_a_linear_function_behind_a_softmax_is_proved():
    weights = FIRST[:, :3]
    scores, labels = X @ weights, (X @ weights).argmax(1)
    lead = scores[np.arange(len(X)), labels, None] - scores
    reach = EPS * np.abs(weights.T[labels, None] - weights.T).sum(2)
    model = jax.jit(lambda x: jax.nn.softmax(x @ weights))
    result = feint.audit(model, (X, labels), eps=EPS, input_range=(-1, 2))
    assert result.proved.tolist() == (lead >= reach).all(1).tolist()


def test_many_steps_inside_a_rebuilt_function_leave_survivors_unsettled():
    wide, out = normal(6, 64), normal(64, 3)
    model = jax.jit(lambda x: jnp.sign((x - 0.5) @ wide) @ out)
    result = feint.audit(model, X[:8], eps=0.005, effort="quick")
    assert result.robust.any() and torch.equal(result.unsettled, result.robust)


@pytest.mark.parametrize(
    ("step", "hidden"),
    [
        (jax.nn.leaky_relu, set()),
        (jax.nn.log_softmax, set()),
        (jnp.round, {"round"}),
        (lambda h: jnp.where(h > 0, h, -1.0), {"gt"}),
        (lambda h: h * h.argmax(1, keepdims=True), {"argmax"}),
        (lambda h: h.astype(int) * 1.0, {"a cast to whole numbers"}),
        (lambda h: reversing(lax.stop_gradient(h)), {"custom_vjp", "stop_gradient"}),
    ],
)
def test_steps_that_hide_a_gradient_are_found_inside_a_loop(step, hidden):
    assert called(jax.jit(partial(loop, step=step)), X).module.hidden_steps() == hidden


@pytest.mark.parametrize("jumps", [False, True])
def test_jaxs_own_derivative_settles_survivors_unless_a_step_hides(jumps):
    # This jump is too far away for any test of the scores to meet it.
    step = (lambda h: jnp.tanh(h) + (h > 50)) if jumps else jnp.tanh
    result = feint.audit(jax.jit(partial(loop, step=step)), X[:8], eps=0.01, effort="quick")
    assert result.robust.any()
    assert torch.equal(result.unsettled, result.robust & jumps)


def test_a_function_is_traced_a_few_times_whatever_the_batch_sizes():
    sizes = []

    @jax.jit
    def counted(x):
        sizes.append(len(x))
        return loop(x)

    module = called(counted, X).module
    before = list(sizes)
    for size in range(1, 40):
        module(torch.tensor(X[:size], requires_grad=True)).sum().backward()
    assert sizes == before


def test_a_function_that_mixes_a_batch_gets_no_padding():
    module = called(jax.jit(lambda x: x / x.sum(0)), X).module
    found = module(torch.tensor(X[:3]), original=True)
    np.testing.assert_allclose(found, X[:3] / X[:3].sum(0), rtol=1e-5)


def test_a_random_function_stays_random():
    def noisy(x):
        return jnp.asarray(x) + RNG.random()

    module = called(noisy, X).module
    assert not torch.equal(module(torch.tensor(X[:2])), module(torch.tensor(X[:2])))


def test_jax_itself_judges_the_examples(monkeypatch):
    from feint.graph.replay import Replay

    true = Replay.__call__
    monkeypatch.setattr(Replay, "agrees", lambda *_: True)
    monkeypatch.setattr(Replay, "__call__", lambda self, x: [-true(self, x)[0]])
    assert feint.audit(jax.jit(network), DATA, eps=0).clean_accuracy == 1


def test_a_run_is_verified_and_its_fingerprint_follows_the_parameters(tmp_path):
    audit(jax.jit(network), out=tmp_path)
    assert feint.verify(tmp_path, model=partial(network, first=jnp.asarray(FIRST)), data=DATA)
    same, other = (called(partial(network, first=w), X) for w in (FIRST, FIRST + 1e-6))
    assert of_model(same)["code"] == of_model(other)["code"]
    assert of_model(same)["weights"] != of_model(other)["weights"]
