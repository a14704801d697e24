"""Each operator's network and bounds, against the model itself at sampled points."""

import pytest
import torch
import torch.nn.functional as F
from small_models import Wrapped
from torch import nn

from feint.certify.bounds import Bounds
from feint.certify.branch import Budget, Tree
from feint.certify.intervals import interval_margins
from feint.certify.lowering import Lowering, NoBound
from feint.certify.reduced import reduce
from feint.certify.region import Region
from feint.certify.rows import Rows
from feint.goals import ScorePairs, Untargeted
from feint.graph.capture import capture

SHAPE, RADIUS = (2, 5, 6), 0.08
RIVALS = ScorePairs(torch.tensor([[0, 0]]), torch.tensor([[1, 2]]), torch.zeros(1, 2))


class Around(nn.Module):
    """The operator between two layers on each side, so that rows are carried through it."""

    def __init__(self, operator):
        super().__init__()
        self.first, self.operator = nn.Conv2d(2, 4, 3, padding=1), operator
        self.first.weight.data *= 4
        self.last = nn.Linear(self.features(torch.rand(2, *SHAPE)).shape[1], 3)

    def features(self, x):
        return (self.operator(self.first(x).relu() - 0.3) + 0.1).relu().reshape(len(x), -1)

    def forward(self, x):
        return self.last(self.features(x))


class Sum(nn.ModuleList):
    def forward(self, z):
        return sum(part(z) for part in self)


def norm():
    layer = nn.BatchNorm2d(4)
    for values in (layer.weight, layer.bias, layer.running_mean):
        values.data.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer


def written(z):
    z = z.clone()
    z[:, 1] += z[:, 0]
    z[:, 2] = z[:, 3] * 2
    z[:, 3] = 0.5
    z[:, :, -3::2] = 3 * z[:, :, :2]
    return z


def wave(*shape):
    return torch.arange(torch.Size(shape).numel()).view(shape).mul(1.7).sin()


MODULES = {
    "conv": lambda: nn.Conv2d(4, 3, 3, 2, 1),
    "uneven conv": lambda: nn.Conv2d(4, 3, (2, 3), (2, 1), (0, 2)),
    "dilated groups": lambda: nn.Conv2d(4, 4, 2, 1, 1, 2, 2),
    "same padding": lambda: nn.Conv2d(4, 3, 2, padding="same"),
    "reflected padding": lambda: nn.Conv2d(4, 3, 3, padding=1, padding_mode="reflect"),
    "circular padding": lambda: nn.Conv2d(4, 3, 3, padding=1, padding_mode="circular"),
    "wide padding": lambda: nn.Conv2d(4, 3, 1, 3, 2),
    "transposed conv": lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
    "conv1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 4, 2, 1), nn.MaxPool1d(2)),
    "conv3d": lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 2, 2), nn.AvgPool3d(1)),
    "residual": lambda: Sum([nn.Identity(), nn.Sequential(nn.Conv2d(4, 4, 3, 1, 1), nn.ReLU())]),
    "strided residual": lambda: Sum([nn.Conv2d(4, 3, 1, 2), nn.Conv2d(4, 3, 3, 2, 1)]),
    "linear": lambda: nn.Linear(6, 3),
    "batch norm": norm,
    "prelu": lambda: nn.PReLU(4, -0.3),
    "global pool": lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.AdaptiveAvgPool2d(1)).to(
        memory_format=torch.channels_last
    ),
}
FUNCTIONS = {
    "max pool": lambda z: F.max_pool2d(z, 2),
    "padded max pool": lambda z: F.max_pool2d(z - 2, 3, 2, 1, ceil_mode=True) + 2,
    "dilated max pool": lambda z: F.max_pool2d(z, (2, 3), 1, dilation=(2, 1)),
    "adaptive max pool": lambda z: F.adaptive_max_pool2d(z, (1, 3)),
    "average pool": lambda z: F.avg_pool2d(z, 3, 2, 1, True, False),
    "divided pool": lambda z: F.avg_pool2d(z, 2, divisor_override=-3),
    "divided 3-d pool": lambda z: F.avg_pool3d(z[:, None], 2, divisor_override=-3),
    "adaptive pool": lambda z: F.adaptive_avg_pool2d(z, (2, 4)),
    "pad": lambda z: F.pad(z, (1, 0, 2, 1), value=0.4),
    "crop": lambda z: F.pad(z, (-1, 1, 0, 0, 1, 0)),
    "upsample": lambda z: F.interpolate(F.interpolate(z, (6, 7)), (4, 9), mode="bilinear"),
    "layouts": lambda z: z.permute(0, 3, 1, 2).flip(1).roll(1, 2)[:, 1::2].transpose(1, 2),
    "joins": lambda z: torch.cat([*z.chunk(2, 1)[::-1], torch.ones_like(z), -z], 1),
    "lookups": lambda z: torch.stack(z[:, [3, 0, 0]].unbind(2), 1).cumsum(2).tril(),
    "shuffle": lambda z: F.pixel_shuffle(z, 2),
    "broadcast": lambda z: (1 - z) / wave(4, 1, 1).exp() - z.mean((2, 3), keepdim=True),
    "products": lambda z: wave(2, 5) @ torch.einsum("bchw,wk->bchk", z, wave(6, 3)),
    "in place": written,
    "double": lambda z: z.double().mul(-2).float(),
    "clamps": lambda z: F.relu6(9 * z) / 9 + z.clamp(-0.1, 0.2) - z.clamp(max=wave(6)),
    "clamped constant": lambda z: wave(6).clamp(torch.zeros(6), z),
    "extremes": lambda z: torch.maximum(z[:, :2], z[:, 2:]) - torch.minimum(z[:, :1], wave(6)),
    "leaky": lambda z: F.leaky_relu(z, 0.2) - z.abs() / 2,
    "squashes": lambda z: z.sigmoid() - (3 * z).tanh() + z.erf(),
    "smooth": lambda z: F.gelu(3 * z) - F.silu(z) + F.mish(z) - F.gelu(z, approximate="tanh"),
    "hard": lambda z: F.hardswish(9 * z) / 9 - F.hardsigmoid(9 * z),
    "exponential": lambda z: F.elu(z, 2) - F.selu(z) + F.celu(z) + F.softplus(z, -2),
    "spelt out": lambda z: z * 0.5 * (1 + torch.erf(z / 2**0.5)) - z * torch.sigmoid(-1.7 * z),
}


def lowered(model, x):
    return Lowering(capture(model, x), x)()


def samples(region, row, count=300):
    """Corners and inner points of a box, or points on and in a ball."""
    shares = torch.rand(count, region.x.shape[1], device=region.x.device)
    shares[::2] = shares[::2].round()
    change = region.down[row].lerp(region.up[row], shares)
    if region.radii is not None:
        change *= (region.radii[row] / change.norm(dim=1, keepdim=True)).clamp(max=1)
    return region.x[row] + change


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", [*MODULES, *FUNCTIONS])
@torch.no_grad()
def test_bounds_hold_at_sampled_points(name):
    model = Around(MODULES[name]() if name in MODULES else FUNCTIONS[name]).eval()
    x = torch.rand(2, *SHAPE)
    network, flat = lowered(model, x), x.flatten(1)
    pairs = Untargeted().score_pairs(torch.tensor([0, 0]), 3)
    # Few values move, so that the samples come close to the bounds.
    reach = 4 * RADIUS * (torch.rand_like(flat) < 0.1)
    for radii in (None, torch.tensor([0.2, 0.4])):
        region = Region(flat, -reach, reach / 2, radii)
        points = samples(region, 1)
        values, own = network.values(points), pairs.pick([1] * len(points))
        torch.testing.assert_close(values[-1], model(points.view(-1, *SHAPE)))
        least = own.margins(values[-1]).amin(0)
        rough = interval_margins(network, flat - reach, flat + reach, pairs)[1]
        assert (rough <= least + 1e-6).all()  # these leave no room for rounding
        for linear in (False, True):
            bounds = Bounds(network, region, linear)
            for at in network.activations:
                z = values[network.activation(at).source]
                assert ((bounds.low[at][1] <= z) & (z <= bounds.high[at][1])).all()
            margins = bounds.margins(pairs, pairs.ahead != pairs.behind)[1]
            assert (margins <= least).all() and (margins > -20).all()
        net = reduce(Bounds(network, region[1:]), RIVALS, 10**7)
        assert (Tree(net, Budget(1e12), lambda _: None).roots() <= least[1:]).all()


@pytest.mark.parametrize("name", list(MODULES)[:12])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@torch.no_grad()
def test_windows_give_what_dense_rows_do(name):
    x = torch.rand(2, *SHAPE)
    network = lowered(Around(MODULES[name]()).eval(), x)
    reach = torch.full_like(x.flatten(1), RADIUS)
    bounds = Bounds(network, Region(x.flatten(1), -reach, reach))
    for at in network.activations:
        node, count = network.activation(at), bounds.low[at].shape[1]
        if node.pictures:
            inputs, neurons = torch.randint(2, (40,)), torch.randint(count, (40,))
            signs = torch.randn(40, 2)
            dense = Rows(F.one_hot(neurons, count)[:, None] * signs[..., None], inputs)
            windows = Rows.of_neurons(node.pictures, inputs, neurons, signs)
            torch.testing.assert_close(*(bounds.lowest(node.source, r) for r in (windows, dense)))


@pytest.mark.parametrize("name", ["conv", "residual", "strided residual", "linear", "batch norm"])
@pytest.mark.parametrize("radius", [0.002, RADIUS])
@torch.no_grad()
def test_the_reduced_network_is_the_whole_one(name, radius):
    model, x = Around(MODULES[name]()).eval(), torch.rand(2, *SHAPE)
    reach = torch.full_like(x[:1].flatten(1), radius)
    region = Region(x[:1].flatten(1), -reach, reach)
    points = samples(region, 0, 20)
    net = reduce(Bounds(lowered(model, x), region), RIVALS, 10**7)
    values = F.pad(points - region.x, (0, net.neurons)).T.contiguous()
    for layer in net.layers[1:]:
        z = net.rows_of(layer, values, torch.empty(len(net.bias[layer.rows]), 20))
        if layer is not net.layers[-1]:
            values[layer.columns] = layer.activation(z)
    scores = model(points.view(-1, *SHAPE))
    torch.testing.assert_close(z.T, scores[:, :1] - scores[:, 1:], atol=1e-4, rtol=0)


@torch.library.custom_op("feint_tests::relu", mutates_args=())
def other_relu(z: torch.Tensor) -> torch.Tensor:
    return z.relu() - 100 * (z > 9)


REFUSED = {
    "sin": torch.sin,
    "gt": lambda z: z * (z > 0),
    "a product": lambda z: z * z.flip(1),
    "a product of two": lambda z: (z + 1e7 - 1e7) * z.sigmoid(),
    "a division": lambda z: 1 - z / (z + 9),
    "a cast to float16": lambda z: z.half().float(),
    "a cast to whole": lambda z: z.long().float(),
    "isinf": lambda z: z + (z * 1e38).isinf(),
    "isnan": lambda z: z + (z * 1e38 - z * 1e38).isnan(),
    "rand": lambda z: z + (z - 9).relu() * torch.rand(6),
    "feint_tests::relu": other_relu,
    "softmax": lambda z: z.softmax(1),
    "softplus": lambda z: F.softplus(z, threshold=1000),
    "position": lambda z: z.flatten(2).gather(2, F.max_pool2d_with_indices(z, 2)[1].flatten(2)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_operator_with_no_bound_is_named(name):
    with pytest.raises(NoBound, match=name):
        lowered(Around(REFUSED[name]).eval(), torch.rand(2, *SHAPE))


def test_probabilities_in_half_precision_may_tie():
    with pytest.raises(NoBound, match="float16"):
        lowered(Wrapped(nn.Softmax(1), after=torch.Tensor.half), wave(2, 3))
