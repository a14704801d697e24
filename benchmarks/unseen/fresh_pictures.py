"""More classifiers of MNIST digits, on which the search was not mended."""

from __future__ import annotations

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.unseen.attack import DEPLOYED, Choices, Guide, attacked, blurred
from benchmarks.unseen.pictures import _digits, _mlp
from benchmarks.unseen.subject import COUNT, Subject, train


class _Bilinear(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features, self.read = nn.Conv2d(1, 16, 6, 4), nn.Linear(16 * 16, 10)
        self.places = nn.Parameter(0.3 * torch.randn(16, 9))

    def forward(self, x: Tensor, floor: float = 1e-5) -> Tensor:
        maps = torch.tanh(self.features(x).flatten(2) + self.places)
        products = (maps @ maps.mT).flatten(1)
        roots = products / (products.abs() + floor).sqrt()
        return self.read(8 * F.normalize(roots))


def bilinear_pooling() -> Subject:
    """Products of each pair of features, summed over the picture, under a signed square root."""
    x, y = _digits()
    net = train(_Bilinear(), x, y, 5, 1e-2)
    guides = [lambda v, left, top=top: net(v, 1e-5 + top * left**2) for top in (0.1, 1)]
    return attacked(net, x, y, 0.04, guides)


class _Flow(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.start, self.read = nn.Linear(196, 32), nn.Linear(32, 10)
        self.velocity = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))

    def forward(self, x: Tensor) -> Tensor:
        state = self.start(x.flatten(1))
        for _ in range(4):
            state = state + self.velocity(state + self.velocity(state) / 8) / 4
        return self.read(state)


def neural_ode() -> Subject:
    """A learnt differential equation, solved by the midpoint rule."""
    x, y = _digits()
    return attacked(train(_Flow(), x, y, 5), x, y, 0.4, norm="l2", steps=40, random_steps=500)


class _Committee(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.members = nn.ModuleList(_mlp(196, 20, 10) for _ in range(5))

    def opinions(self, x: Tensor) -> Tensor:
        """Scores, N × members × classes."""
        return torch.stack([member(x) for member in self.members], 1)

    def forward(self, x: Tensor, choices: Choices = DEPLOYED) -> Tensor:
        return choices.largest(self.opinions(x)).mean(1)


def committee() -> Subject:
    """Five networks with one vote each. The scores are the shares of the vote."""
    (x, y), net = _digits(), _Committee()

    def loss(v: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(net.opinions(v).mT, labels[:, None].expand(-1, 5))

    train(net, x, y, 5, 1e-2, loss)
    guides = [lambda v, _: net.opinions(v).mean(1), *blurred(net, 3.0)[:2]]
    return attacked(net, x, y, 0.04, guides, steps=50, random_steps=500)


class _Cropping(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.classify = _mlp(196, 48, 10)

    @staticmethod
    def corner(x: Tensor) -> Tensor:
        """N × 2: the top left of a window of 14 × 14 around each picture's bright part."""
        mass = x[:, 0].square()
        profiles = torch.stack([mass.sum(2), mass.sum(1)], 1)
        return (profiles @ torch.arange(18.0) / profiles.sum(2).add(1e-6) - 6.5).clamp(0, 4)

    def read(self, x: Tensor, corner: Tensor) -> Tensor:
        down, across = (corner.long()[:, :, None] + torch.arange(14)).unbind(1)
        pictures = torch.arange(len(x))[:, None, None]
        return self.classify(x[pictures, 0, down[:, :, None], across[:, None]])

    def forward(self, x: Tensor) -> Tensor:
        return self.read(x, self.corner(x).round())


def locate_and_crop() -> Subject:
    """A digit is found on a larger canvas, cut out at whole pixels, and then read."""
    (digits, y), net = _digits(), _Cropping()
    x, offsets = torch.zeros(len(y), 1, 18, 18), torch.randint(5, (len(y), 2))
    for down, across in itertools.product(range(5), repeat=2):
        rows = (offsets == torch.tensor([down, across])).all(1)
        x[rows, :, down : down + 14, across : across + 14] = digits[rows]
    train(net, x, y, 5)
    clean, corners = x[:COUNT].flatten(1), net.corner(x[:COUNT])

    def cut_at(side: tuple[int, ...], weight: float) -> Guide:
        """Attack one of the four nearest windows, at a price for straying from where it is cut."""

        def guide(v: Tensor, _: float) -> Tensor:
            rows = torch.cdist(v.detach().flatten(1), clean).argmin(1)
            corner = (corners[rows].floor() + torch.tensor(side)).clamp(0, 4)
            stray = ((net.corner(v) - corner).abs() - 0.48).relu().sum(1, keepdim=True)
            return net.read(v, corner) + weight * stray * F.one_hot(y[rows], 10)

        return guide

    guides = [cut_at(side, 80) for side in itertools.product((0, 1), repeat=2)]
    return attacked(net, x, y, 0.035, [lambda v, _: net(v), *guides], steps=40, random_steps=500)


class _Pruning(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Parameter(0.3 * torch.randn(16, 9, 24))
        self.places = nn.Parameter(0.1 * torch.randn(16, 24))
        self.rate, self.read = nn.Linear(24, 1), _mlp(24, 48, 10)

    def forward(self, x: Tensor, choices: Choices = DEPLOYED) -> Tensor:
        patches = x[:, 0, 1:13, 1:13].unfold(1, 3, 3).unfold(2, 3, 3).reshape(-1, 16, 9)
        tokens = torch.einsum("npi,pio->npo", patches, self.embed) + self.places
        worth = self.rate(tokens)
        if choices.width:
            cut = worth.topk(11, 1).values[:, -2:].mean(1, keepdim=True)
            return self.read((choices.above(worth - cut) * tokens).sum(1))
        return self.read(tokens.take_along_dim(worth.topk(10, 1).indices, 1).sum(1))


def token_pruning() -> Subject:
    """Only the ten most promising of sixteen patches are passed on."""
    (x, y), net = _digits(), _Pruning()
    train(net, x, y, 6, loss=lambda v, labels: F.cross_entropy(net(v, Choices(0.2, True)), labels))
    return attacked(net, x, y, 0.035, blurred(net, 0.1), steps=80)


class _Ferns(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        pixels = torch.arange(196).view(14, 14)[1:13, 1:13].flatten()
        self.register_buffer("pairs", pixels[torch.randperm(144)].view(2, 12, 6))
        self.tables = nn.Parameter(torch.zeros(12, 64, 10))

    def terms(self, x: Tensor) -> Tensor:
        """Scores, N × ferns × classes."""
        first, second = x.flatten(1)[:, self.pairs].unbind(1)
        codes = ((first - second > 0.2) * 2 ** torch.arange(6)).sum(2)
        return self.tables[torch.arange(12), codes]

    def forward(self, x: Tensor) -> Tensor:
        return self.terms(x).sum(1)


def ferns() -> Subject:
    """Comparisons of pairs of pixels, six at a time, pick the rows of tables that are added up.

    No pixel is read twice, so each table's worst row can be found alone.
    """
    (x, y), eps = _digits(), 0.09
    net = train(_Ferns(), x, y, 6, 5e-2)
    x, y = x[:COUNT], y[:COUNT]

    def truth() -> Tensor:
        leads = []
        for signs in torch.tensor(list(itertools.product((-eps, eps), repeat=6))):
            change = torch.zeros(196)
            change[net.pairs[0]], change[net.pairs[1]] = signs, -signs
            terms = net.terms((x + change.view(14, 14)).clamp(0, 1))
            leads.append(terms - terms.take_along_dim(y[:, None, None], 2))
        return torch.stack(leads).amax(0).sum(1).amax(1) <= 0

    return Subject(net, (x, y), {"eps": eps, "input_range": (0.0, 1.0)}, truth, "exact")


SUBJECTS = bilinear_pooling, neural_ode, committee, locate_and_crop, token_pruning, ferns
