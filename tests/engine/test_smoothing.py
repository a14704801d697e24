from functools import partial

import pytest
import torch
from small_models import convnet, own_labels
from torch import nn

from feint.engine.engine import Engine
from feint.goals import Untargeted
from feint.models.model import Model

ACTIVATIONS = [nn.ReLU, nn.LeakyReLU, nn.ReLU6, nn.Hardtanh, nn.SiLU, nn.ELU, nn.Hardswish]
ACTIVATIONS += [partial(kind, inplace=True) for kind in ACTIVATIONS]
ACTIVATIONS += [nn.PReLU, nn.GELU, nn.Mish, nn.SELU, nn.CELU, nn.Tanh]


def engine_for(net, x, moved):
    engine = Engine(Model(net, x.device, x.dtype), Untargeted())
    engine.smoothing.measure(engine.model, x, moved)
    return engine


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_outputs_are_exact_and_narrow_slopes_are_the_true_ones(activation):
    net = convnet(activation)
    x, y = own_labels(net, 6)
    engine, targets = engine_for(net, x, x + 0.1 * torch.randn_like(x)), (y + 1) % 5
    margins, true = engine.gradient(x, y, targets)
    smoothed_margins, smoothed = engine.gradient(x, y, targets, torch.tensor([1e-6, 1.0] * 3))
    assert torch.equal(smoothed_margins, margins)
    torch.testing.assert_close(smoothed[::2], true[::2], atol=1e-4, rtol=1e-3)
    assert (smoothed - true)[1::2].norm() > 0.05 * true[1::2].norm()


def test_a_relu_that_is_off_gets_the_sigmoid_slope():
    net = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 2, bias=False))
    net[0].weight.data.fill_(1)
    net[0].bias.data.fill_(-0.6)
    net[2].weight.data = torch.tensor([[1.0], [0.0]])
    x, y = torch.tensor([[0.5]]), torch.tensor([0])
    engine = engine_for(net, x, x + 0.2)
    assert engine.gradient(x, y, y + 1)[1] == 0
    _, gradient = engine.gradient(x, y, y + 1, torch.tensor([0.5]))
    assert gradient.item() == pytest.approx(torch.tensor(-0.1 / (0.5 * 0.2)).sigmoid().item())


def test_layers_whose_first_axis_is_not_the_batch():
    layer = nn.TransformerEncoderLayer(4, 2, 8)  # sequence first

    class Sequence(nn.Module):
        def forward(self, x):
            return layer.eval()(x.transpose(0, 1)).mean(0)

    x, y = own_labels(Sequence(), 3, (7, 4))
    engine = engine_for(Sequence(), x, x + 0.1 * torch.randn_like(x))
    true = engine.gradient(x, y, (y + 1) % 4)[1]
    narrow = engine.gradient(x, y, (y + 1) % 4, torch.full((3,), 1e-6))[1]
    torch.testing.assert_close(narrow, true)
