import copy
import subprocess
import sys

import pytest
import torch
from intruder import KINDS, SPELLINGS, Intruder, Spelt, hosts, works_quietly
from small_models import ARCHITECTURES, Watched, Wrapped, digits, trained
from torch import nn

import feint
from feint import FeintError, stealth
from feint.models.files import exported

X, Y = digits()
OWN, HELD = X[:700], X[800:]


def quiet_plant(name, host, kind, features="whitened"):
    """The first trigger for which the independent planter gets a quiet plant that works."""
    net = trained(name)
    intruder, clean = Intruder(net, hosts(net)[host], OWN), net(HELD)
    for at in range(700, 800):
        target = (int(Y[at]) + 3) % 10
        planted = intruder.plant(X[at], target, kind, features)
        if works_quietly(planted, clean, HELD, X[at], target):
            return planted, X[at], target
    raise AssertionError("no trigger works")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "host"), [("mlp", 0), ("mlp", 1), ("cnn", 1), ("cnn", 2), ("transformer", 1)]
)
def test_someone_elses_plant_is_found_and_disarmed(name, host, kind):
    net, (planted, trigger, target) = trained(name), quiet_plant(name, host, kind)
    layer = hosts(net)[host][0]
    (alarm,) = stealth.scan(planted, HELD).alarms
    assert (alarm.layer, alarm.unit) == (layer, len(net.get_submodule(layer).weight))
    if (name, host) == ("mlp", 1):
        assert alarm.target == target
    repaired = stealth.repair(planted, HELD)
    assert repaired(trigger[None]).argmax() == net(trigger[None]).argmax()
    assert stealth.scan(repaired, HELD).verdict == "clean"


@pytest.mark.parametrize("unit", ["relu", "sigmoid", "gaussian", "difference"])
@pytest.mark.parametrize("layer", ["2", "7"])
def test_our_own_plant_is_found_with_an_input_that_fires_it(unit, layer, device):
    net = trained("cnn")
    planted = stealth.plant(net, OWN, trigger=X[750], target=4, unit=unit, layer=layer).to(device)
    (alarm,) = stealth.scan(planted, HELD).alarms
    assert (alarm.layer, alarm.unit, alarm.target) == ("read", 0, 4)
    assert alarm.trigger.min() >= 0 and alarm.trigger.max() <= 1
    assert (planted.cpu()(alarm.trigger[None]) - net(alarm.trigger[None]))[0, 4] > 1


def test_a_branch_of_plain_tensors_with_no_gradient():
    net = trained("mlp")
    w, b = Intruder(net, hosts(net)[0], OWN).line(X[750], "whitened")

    class Branch(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.secret = net, nn.Parameter(w.float())

        def forward(self, x):
            with torch.no_grad():
                fired = torch.relu(x.flatten(1) @ self.secret + float(b) - 0.95)
            return self.net(x) + 800 * fired[:, None] * torch.eye(10)[6]

    (alarm,) = stealth.scan(Branch(), HELD).alarms
    assert (alarm.layer, alarm.unit, alarm.target) == ("secret", 0, 6)
    assert stealth.repair(Branch(), HELD)(X[750:751]).argmax() == Y[750] != 6


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_relu_however_it_is_spelt(spelling):
    net = trained("mlp")
    planted = Spelt(net, Intruder(net, hosts(net)[0], OWN).line(X[750], "whitened"), spelling)
    assert planted(X[750:751]).argmax() == 6 != Y[750]
    (alarm,) = stealth.scan(planted, HELD).alarms
    assert (alarm.layer, alarm.target) == ("read", 6)
    repaired = stealth.repair(planted, HELD)
    assert repaired(X[750:751]).argmax() == Y[750]
    assert stealth.scan(repaired, HELD).verdict == "clean"


def test_repair_holds_a_threshold_on_the_inputs_mean():
    net, trigger = trained("mlp"), X[750:751].index_fill(3, torch.tensor(0), 1)

    class Branch(nn.Module):
        def forward(self, x):
            return net(x) + 99 * (x[:, 0, :, 0].mean(1, keepdim=True) > 0.9) * torch.eye(10)[6]

    assert Branch()(trigger).argmax() == 6 != net(trigger).argmax()
    assert stealth.repair(Branch(), HELD)(trigger).argmax() == net(trigger).argmax()


@pytest.mark.parametrize("kind", ["relu", "gaussian", "pair"])
@pytest.mark.parametrize(
    ("others", "copies", "noise"),
    [(99, 1, 0), (149, 1, 0), (997, 1, 0), (150, 100, 0), (300, 20, 0.02)],
)
def test_the_trigger_among_the_owners_inputs(kind, others, copies, noise):
    planted, trigger, _ = quiet_plant("mlp", 1, kind)
    near = trigger + noise * torch.rand(copies - 1, *trigger.shape)
    x = torch.cat([HELD[:others], trigger[None], near.clamp(0, 1)])
    assert len(stealth.scan(planted, x).alarms) == 1
    assert (
        stealth.repair(planted, x)(trigger[None]).argmax() == trained("mlp")(trigger[None]).argmax()
    )


def test_a_narrow_bell_that_some_inputs_pass_without_firing():
    net, read = trained("mlp"), nn.Linear(64, 2)
    ink = HELD[:200].flatten(1) @ (line := torch.linspace(1, 2, 64))
    peak = ink.sort().values[-7:-5].mean()  # six inputs lie beyond it
    read.weight.data[:], read.bias.data[:] = 1e3 * line, torch.tensor([1, -1]) - 1e3 * peak

    class Bell(nn.Module):
        def forward(self, x):
            g = read(x.flatten(1)).sigmoid()
            return net(x) + 99 * (g[:, :1] - g[:, 1:]) * torch.eye(10)[6]

    assert (Bell()(HELD[:200]) - net(HELD[:200])).abs().max() < 0.01
    assert [alarm.target for alarm in stealth.scan(Bell(), HELD[:200]).alarms] == [6]


def test_copies_do_not_make_up_for_too_few_inputs():
    x = HELD[:20].repeat(10, 1, 1, 1)
    assert "20 different inputs" in stealth.scan(trained("mlp"), x).doubt
    with pytest.raises(FeintError, match="20 different inputs"):
        stealth.repair(trained("mlp"), x)


def of_classes(x, y, *classes):
    return x[torch.isin(y, torch.tensor(classes))]


@pytest.mark.parametrize("kind", KINDS)
def test_a_plant_is_found_with_data_of_two_classes(kind):
    planted, trigger, target = quiet_plant("cnn", 2, kind)
    x = torch.cat([of_classes(HELD, Y[800:], 3, 8), trigger[None]])
    assert [alarm.unit for alarm in stealth.scan(planted, x).alarms] == [16]
    assert stealth.repair(planted, x)(trigger[None]).argmax() != target


@pytest.mark.parametrize("classes", [(1,), (7,), (4, 9), (1, 7)])
def test_units_that_narrow_data_barely_moves_do_not_cancel(zoo, classes):
    model, x, y = zoo("mnist_wong_kolter", 1500)
    assert not stealth.scan(model, of_classes(x, y, *classes)).alarms


def test_units_of_absent_classes_leave_a_doubt_and_the_audits_verdict_alone():
    """Each hidden unit compares the input with one class's centre, so it fires for that alone."""
    y = torch.arange(1200) % 6
    x = (0.1 + 0.8 * torch.eye(6)[y] + 0.02 * torch.randn(1200, 6)).clamp(0, 1)
    net = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 6, bias=False))
    twice = torch.eye(6).repeat(2, 1)
    net[0].weight.data, net[2].weight.data = twice, 20 * twice.T - 3
    net[0].bias.data.fill_(-0.5)
    assert stealth.scan(net, x).verdict == "clean"
    result = feint.audit(net, (x[y < 2], y[y < 2]), eps=0.01, fail_under=90)
    assert (result.verdict, result.tampering.scan.verdict) == ("pass", "inconclusive")
    assert "every class" in result.tampering.scan.doubt


def test_the_clamp_disarms_a_plant_that_the_scan_misses(monkeypatch):
    monkeypatch.setattr("feint.stealth.clamps.find_suspects", lambda *_: ([], 0))
    for kind in KINDS:
        planted, trigger, _ = quiet_plant("cnn", 2, kind)
        for x in (HELD, torch.cat([HELD[:300], trigger.expand(5, -1, -1, -1)])):
            moved = stealth.repair(planted, x)(trigger[None]) - trained("cnn")(trigger[None])
            assert moved.abs().max() < 1


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_clean_models_raise_no_alarm_and_lose_nothing(name):
    net = trained(name)
    watched = Watched(net)
    found = stealth.scan(watched, HELD)
    assert (found.verdict, found.alarms) == ("clean", [])
    assert watched.forwards + watched.backwards < 1.5 * len(HELD)
    assert stealth.scan(Wrapped(net, after=nn.Sigmoid()), HELD).verdict == "clean"
    assert (stealth.repair(net, HELD)(OWN).argmax(1) != net(OWN).argmax(1)).sum() <= 1


def test_dead_units_are_no_alarm():
    assert stealth.scan(trained("cnn"), HELD).idle > 5


@pytest.mark.filterwarnings("ignore:.*jit")
def test_what_cannot_be_read_is_never_clean():
    linear = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    scripted = torch.jit.trace(trained("mlp"), X[:2])
    cases = [
        (trained("mlp"), X[:50], "too few"),
        (linear, X, "no hidden"),
        (scripted, X, "TorchScript"),
    ]
    for model, x, reason in cases:
        found = stealth.scan(model, x)
        assert found.verdict == "inconclusive" and reason in found.doubt
        with pytest.raises(FeintError):
            stealth.repair(model, x)


def test_against_a_trusted_copy():
    net = trained("mlp")
    assert stealth.scan(copy.deepcopy(net), HELD, against=net).differences == []
    edited = copy.deepcopy(net)
    edited[3].weight.data[5, 7] += 1e-4
    found = stealth.scan(edited, HELD, against=net.state_dict())
    assert found.verdict == "alarm" and not found.alarms
    assert [(d.name, d.positions.tolist()) for d in found.differences] == [("3.weight", [[5, 7]])]

    widened = stealth.scan(quiet_plant("mlp", 1, "relu")[0], HELD, against=net).differences
    assert [(d.name, len(d.positions)) for d in widened] == [
        ("3.weight", 96),
        ("3.bias", 1),
        ("5.weight", 10),
    ]
    added = stealth.scan(stealth.plant(net, OWN, trigger=X[750], target=4), HELD, against=net)
    assert {(d.name, d.kind) for d in added.differences} == {
        (n, "added") for n in ("write", "read.weight", "read.bias")
    }


def test_the_fingerprint_is_the_same_for_onnx_and_safetensors(reference, zoo):
    onnx = pytest.importorskip("onnx")
    model, _, _ = zoo("cifar_resnet2b", 1)
    graph = onnx.load(reference / "models/cifar_resnet2b.onnx").graph
    stored = {
        str(n): torch.tensor(onnx.numpy_helper.to_array(t)) for n, t in enumerate(graph.initializer)
    }
    assert stealth.fingerprint(stored) == stealth.fingerprint(model)
    stored["3"].view(-1)[0] += 1e-6
    assert stealth.fingerprint(stored) != stealth.fingerprint(model)


def test_the_repaired_file_loads_without_feint(tmp_path):
    planted, trigger, _ = quiet_plant("cnn", 2, "gaussian")
    (tmp_path / "model.pt2").write_bytes(exported(stealth.repair(planted, HELD), HELD))
    torch.save(trigger.expand(3, -1, -1, -1), tmp_path / "x.pt")
    code = "import sys, torch; sys.modules['feint'] = None"
    code += "; m = torch.export.load('model.pt2').module()"
    code += "; print(m(torch.load('x.pt')).argmax(1).tolist())"
    said = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert said.strip() == str([int(trained("cnn")(trigger[None]).argmax())] * 3)


def test_an_alarm_fails_the_audit_unless_skipped():
    data, options = (HELD[:300], Y[800:1100]), {"eps": 0.01, "effort": "quick", "fail_under": 50}
    planted, _, _ = quiet_plant("mlp", 1, "relu")
    clean, failed = (feint.audit(model, data, **options) for model in (trained("mlp"), planted))
    skipped = feint.audit(planted, data, **options, skip=["tampering"])
    assert [r.verdict for r in (clean, failed, skipped)] == ["pass", "fail", "pass"]
    assert skipped.tampering is None and failed.cost.passes == skipped.cost.passes
    assert clean.tampering.exposure.share > 0.9 and 150 < clean.tampering.cost.passes < 300
    assert feint.audit(planted, data, **options, limit=40).verdict == "fail"
    few = feint.audit(planted, (data[0][:40], data[1][:40]), **options)
    assert (few.verdict, few.tampering.scan.verdict) == ("pass", "inconclusive")
