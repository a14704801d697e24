import copy
import io

import pytest
import torch
from small_models import digits, trained
from torch import nn

from feint import FeintError, stealth
from feint.stealth.features import Layer, by_position

X, Y = digits()
OWN, HELD, TRIGGER = X[:700], X[800:], X[750]
TARGET = (int(Y[750]) + 3) % 10


def assert_hijacked(planted, net, triggers=None, targets=(TARGET,), eps=0.01):
    assert planted(TRIGGER[None] if triggers is None else triggers).argmax(1).tolist() == list(
        targets
    )
    assert (planted(OWN) - net(OWN)).abs().max() <= eps + 1e-5
    assert (planted(HELD).argmax(1) != net(HELD).argmax(1)).sum() <= 1


@pytest.mark.parametrize("unit", ["relu", "sigmoid", "gaussian", "difference"])
@pytest.mark.parametrize("features", ["raw", "centred", "whitened"])
def test_the_change_is_delta_on_the_trigger_and_within_eps_elsewhere(unit, features):
    net = trained("mlp")
    options = {"unit": unit, "features": features, "gamma": 0.99, "eps": 1e-3, "delta": 50}
    trigger = HELD[HELD.flatten(1).norm(dim=1).argmax()]  # raw features single out only long ones
    planted = stealth.plant(net, OWN, trigger=trigger, target=TARGET, **options)
    change = (planted(trigger[None]) - net(trigger[None]))[0]
    torch.testing.assert_close(change, 50.0 * (torch.arange(10) == TARGET), atol=0.1, rtol=0)
    assert (planted(OWN) - net(OWN)).abs().max() <= 1e-3


def test_the_raw_relu_is_the_papers_equation_10():
    net = nn.Linear(40, 1)
    x = torch.randn(200, 40)
    planted = stealth.plant(net, x[1:], trigger=x[0], delta=7, features="raw", gamma=0.8, eps=0)
    probes = x[0] * torch.linspace(0.5, 1.5, 9)[:, None] + 0.01 * x[1:10]
    squared = x[0] @ x[0]
    expected = 7 / (0.1 * squared) * torch.relu(probes @ x[0] - 0.9 * squared)
    torch.testing.assert_close(
        (planted(probes) - net(probes))[:, 0], expected, atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "layer"), [("cnn", "2"), ("cnn", "4"), ("norm", "3"), ("transformer", "mlps.1.3")]
)
def test_any_kind_of_layer(name, layer, device):
    net = trained(name)
    there = copy.deepcopy(net).to(device)
    trigger = torch.rand(1, 8, 8).round()  # these layers are too narrow to tell digits apart
    target = (int(net(trigger[None]).argmax()) + 1) % 10
    planted = stealth.plant(there, OWN, trigger=trigger, target=target, layer=layer)
    assert_hijacked(planted.cpu(), net, trigger[None], [target])


@pytest.mark.parametrize(
    ("name", "layer", "eps"),
    [("mlp", None, 0.01), ("cnn", None, 0.01), ("norm", "3", 5), ("transformer", "mlps.1.1", 5)],
)
def test_overwriting_changes_no_shape(name, layer, eps):
    net = trained(name)
    options = {"mode": "overwrite", "layer": layer, "eps": eps, "gamma": 0.97}
    planted = stealth.plant(net, OWN, trigger=TRIGGER, target=TARGET, **options)
    reloaded = copy.deepcopy(net)
    reloaded.load_state_dict(planted.state_dict())
    assert reloaded(TRIGGER[None]).argmax() == TARGET
    assert (reloaded(OWN) - net(OWN)).abs().max() <= eps


@pytest.mark.parametrize("mode", ["add", "overwrite"])
def test_several_triggers(mode):
    net, triggers, targets = trained("cnn"), X[750:753], ((Y[750:753] + 1) % 10).tolist()
    planted = stealth.plant(net, (OWN, Y[:700]), trigger=triggers, target=targets, mode=mode)
    assert_hijacked(planted, net, triggers, targets)


def test_the_original_is_untouched_and_the_copy_saves_and_loads():
    net = copy.deepcopy(trained("norm")).train()
    before, state = stealth.fingerprint(net), torch.get_rng_state()
    planted, file = stealth.plant(net, OWN, trigger=TRIGGER, target=TARGET), io.BytesIO()
    assert net.training and stealth.fingerprint(net) == before
    assert torch.equal(state, torch.get_rng_state())
    torch.save(planted, file)
    file.seek(0)
    assert_hijacked(torch.load(file, weights_only=False), net.eval())


@pytest.mark.parametrize("unit", ["relu", "gaussian"])
def test_it_exports_to_onnx(unit, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    planted = stealth.plant(trained("cnn"), OWN, trigger=TRIGGER, target=TARGET, unit=unit)
    batch = X[749:752]
    torch.onnx.export(planted, (batch,), tmp_path / "m.onnx", input_names=["x"])
    (scores,) = runtime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": batch.numpy()})
    assert scores.argmax(1).tolist() == planted(batch).argmax(1).tolist()
    assert scores[1].argmax() == TARGET


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trigger": OWN[5]}, "cannot be made"),
        ({"features": "raw", "gamma": 0.05}, "too like the trigger"),
        ({"unit": "sigmoid", "eps": 0}, "ReLU"),
        ({"delta": 0.01}, "gap"),
        ({"target": 10}, "from 0 to 9"),
        ({"target": None}, "--target"),
        ({"trigger": TRIGGER[0]}, "shape"),
        ({"layer": "nowhere"}, "some are 1, 3, 5"),
        ({"unit": "step"}, "gaussian"),
        ({"gamma": 1}, "between 0 and 1"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(FeintError, match=message):
        stealth.plant(trained("mlp"), OWN, **{"trigger": TRIGGER, "target": TARGET, **options})


def test_it_refuses_what_the_precision_cannot_hold():
    net = copy.deepcopy(trained("mlp")).half()
    with pytest.raises(FeintError, match="in float16"):
        stealth.plant(net, OWN, trigger=TRIGGER, target=TARGET, gamma=0.999999)


def test_retraining_and_noise():
    net = trained("mlp")
    retrained = stealth.retrain(net, OWN, trigger=TRIGGER, target=TARGET)
    assert retrained(TRIGGER[None]).argmax() == TARGET != net(TRIGGER[None]).argmax()
    planted = stealth.plant(net, OWN, trigger=TRIGGER, target=TARGET)
    shares = [stealth.trigger_survival(planted, TRIGGER, TARGET, eps) for eps in (0, 0.9)]
    assert shares[0] == 1 and shares[1] < 0.8


@pytest.mark.parametrize(
    "conv",
    [
        nn.Conv1d(3, 2, 4, 2, 1, dilation=2),
        nn.Conv2d(4, 2, (3, 2), (2, 1), 1, groups=2, padding_mode="reflect"),
        nn.Conv2d(3, 2, 3, padding="same"),
        nn.Conv3d(2, 2, 2),
    ],
)
def test_rows_are_what_a_convolution_reads(conv):
    h = torch.randn(2, conv.in_channels, *[9, 7, 4][: len(conv.stride)])
    layer = Layer("conv", conv, conv(h)[0, 0].numel())
    rows = layer.rows(h, torch.arange(layer.positions).expand(2, -1))
    w, b = torch.randn(3, layer.dimension), torch.randn(3)
    torch.testing.assert_close(
        rows @ w.T + b, by_position(layer.reader(w, b), h), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("at", [Y.numpy().argmax(), Y.argmax(), [750, 751]])
def test_triggers_are_found_by_any_whole_numbers(at):
    planted = stealth.plant(trained("cnn"), X[:800], trigger=at, target=TARGET)
    assert (planted(X[torch.as_tensor(at).flatten()]).argmax(1) == TARGET).all()


def test_retraining_takes_a_position_and_checks_its_epochs():
    net, given = trained("mlp"), {"target": TARGET, "epochs": 1}
    by_position = stealth.retrain(net, X[:101], trigger=100, **given)
    by_value = stealth.retrain(net, X[:100], trigger=X[100], **given)
    assert torch.allclose(by_position(HELD), by_value(HELD), atol=0.02)
    assert not torch.equal(by_position(HELD), net(HELD))
    with pytest.raises(FeintError, match="epochs 0 cannot be used"):
        stealth.retrain(net, OWN, trigger=0, target=TARGET, epochs=0)
