"""However a model reaches its modules, they run in evaluation mode and are left as they were."""

import copy
import functools
import pickle
import types

import pytest
import torch
from disguises import Around
from torch import nn

import feint
from feint.models.discovery import reachable
from feint.models.model import wrap_module

CPU, QUICK = torch.device("cpu"), {"eps": 0.05, "effort": "quick", "skip": ["tampering"]}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.last = nn.BatchNorm1d(6), nn.Linear(6, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return self.last(self.norm(nn.functional.dropout(x - 0.5, 0.5, self.training)))

    def predict(self, x):
        return self.forward(x)


class Service:
    __slots__ = ("parts",)

    def __init__(self, net):
        self.parts = {"nets": [types.SimpleNamespace(net=net)]}

    def __call__(self, x):
        return self.parts["nets"][0].net.predict(x)


def by_global(net):
    serving = types.ModuleType("serving")
    serving.net, names = net, {"__name__": "app", "serving": serving}
    exec("def inner(x): return serving.net.predict(x)\ndef outer(x): return inner(x)", names)
    return names["outer"]


def by_computed_name(net):
    names = {"__name__": "app", "hidden": net}
    exec("def call(x): return globals()['hidden'](x)", names)
    return names["call"]


def in_a_list(net):
    module = Around(None, lambda nets, x: nets[0](x))
    module.model = [net]
    return module


WAYS = {
    "lambda": lambda net: lambda x: net(x),
    "method": lambda net: net.predict,
    "partial": lambda net: functools.partial(Net.predict, net),
    "default": lambda net: lambda x, net=net: net.forward(x),
    "decorated": lambda net: torch.enable_grad()(net.predict),
    "object": Service,
    "global": by_global,
    "computed name": by_computed_name,
    "list": in_a_list,
    "closure": lambda net: Around(None, lambda _, x: net.predict(x)),
    "one branch": lambda net: lambda x: net(x) if len(x) > 3 else copy.deepcopy(net).eval()(x),
}


def state(net):
    buffers = [(id(buffer), buffer.tolist()) for buffer in net.buffers()]
    return [part.training for part in net.modules()], buffers


@pytest.mark.parametrize("way", WAYS)
def test_a_module_behind_anything(way):
    net, x = Net(), torch.rand(24, 6)
    net.last.eval()
    twin, before = copy.deepcopy(net).eval(), state(net)
    y, model = twin(x).argmax(1), WAYS[way](net)
    result = feint.audit(model, (x, y), **QUICK)
    assert result.clean.all() and state(net) == before
    assert torch.equal(result.robust, feint.audit(twin, (x, y), **QUICK).robust)
    points = feint.attacks.fgsm(model, x, y, eps=0.05)
    assert torch.equal(points, feint.attacks.fgsm(twin, x, y, eps=0.05)) and state(net) == before


def test_a_module_that_is_loaded_on_first_use():
    load, x = functools.cache(Net), torch.rand(8, 6)
    assert feint.audit(lambda v: load()(v), x, **QUICK).search["draws"] == 1
    assert load().training and not load().norm.running_mean.any()


def test_dropout_that_a_model_keeps_on_stays_on():
    class MonteCarlo(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].train()
            return self

    net = MonteCarlo(nn.Dropout(), nn.BatchNorm1d(6))
    with wrap_module(Around(None, lambda _, x: net(x)), CPU):
        assert net[0].training and not net[1].training


def test_a_compiled_module_behind_a_function(recwarn):
    net, x = Net(), torch.rand(8, 6)
    before, compiled = state(net), torch.compile(net, backend="eager", fullgraph=True)
    points = feint.attacks.fgsm(lambda v: compiled(v), x, eps=0.05)
    assert torch.equal(points, feint.attacks.fgsm(net, x, eps=0.05)) and state(net) == before
    assert not [warning for warning in recwarn if "hooks" in str(warning.message)]


def test_the_state_is_restored_after_an_error():
    net = Net()
    before = state(net)
    with pytest.raises(feint.FeintError):
        feint.audit(lambda x: net(x) / "0", torch.rand(8, 6), **QUICK)
    assert state(net) == before and not nn.modules.module._global_forward_pre_hooks


def test_only_the_first_pass_is_watched():
    hooks = []

    def call(net, x):
        hooks.append(len(nn.modules.module._global_forward_pre_hooks))
        return net(x)

    with wrap_module(Around(Net(), call), CPU) as model:
        for _ in range(3):
            model(torch.rand(2, 6))
        assert not pickle.loads(pickle.dumps(model.eval_mode)).modules
    assert hooks == [1, 0, 0]


def test_a_large_data_set_hides_no_module_beside_it():
    rows, net = [[[] for _ in range(100)] for _ in range(2000)], Net()
    assert reachable(lambda x: (rows, net)) == list(net.modules())


@pytest.mark.parametrize("batch", [None, {0: torch.export.Dim.AUTO}])
@pytest.mark.parametrize("wrap", [lambda m: m, nn.Sequential, lambda m: lambda x: m(x)])
def test_an_exported_module(batch, wrap):
    net, x = nn.Linear(6, 2), torch.rand(24, 6) * 0.8 + 0.1
    net.bias.data -= net(x).mean(0).detach()
    exported = torch.export.export(net, (x[:7],), dynamic_shapes=(batch,)).module()
    result = feint.audit(wrap(exported), (x, net(x).argmax(1)), eps=0.05, effort="quick")
    truth = net(x).diff()[:, 0].abs() > 0.05 * net.weight.diff(dim=0).abs().sum()
    assert torch.equal(result.robust, truth) and 0 < truth.sum() < len(x)
    with pytest.raises(NotImplementedError):
        exported.eval()
