"""The share of MNIST that is proved robust at 0.3 after training on bounds."""

from __future__ import annotations

import argparse
import sys

import torch
from torch import nn

import feint
from benchmarks import networks
from benchmarks.versus import timed

EPS, INPUTS = 0.3, 1000
#: For each kind of device: the minutes, the share to prove in them, and the network's width.
TARGETS = {"cpu": (20.0, 0.88, 16), "cuda": (5.0, 0.92, 64)}


def network(width: int) -> nn.Module:
    """Three convolutions and a hidden layer, each with batch norm."""
    torch.manual_seed(0)
    layers = [
        (nn.Conv2d(1, width, 4, 2, 1), nn.BatchNorm2d(width)),
        (nn.Conv2d(width, 2 * width, 4, 2, 1), nn.BatchNorm2d(2 * width)),
        (nn.Conv2d(2 * width, 3 * width, 3, 1, 1), nn.BatchNorm2d(3 * width)),
        (nn.Flatten(), nn.Linear(3 * width * 49, 12 * width), nn.BatchNorm1d(12 * width)),
    ]
    hidden = [part for layer in layers for part in (*layer, nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(12 * width, 10))


def main() -> int:
    """Returns 1 if the target is missed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, help="by default 20, or 5 on a GPU")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--save", help="a file for the trained weights")
    parser.add_argument(
        "--validate", action="store_true", help="for tuning: score on training inputs set aside"
    )
    args = parser.parse_args()
    minutes, target, width = TARGETS[args.device.type]
    minutes = args.minutes or minutes
    train, scored = networks.mnist("train"), networks.mnist("test", INPUTS)
    if args.validate:
        order = torch.randperm(len(train[0]), generator=torch.Generator().manual_seed(0))
        train, scored = (tuple(t[at] for t in train) for at in (order[INPUTS:], order[:INPUTS]))
    fresh = network(width).to(args.device)
    found = feint.hardening(
        fresh, train, eps=EPS, recipe="provable", minutes=minutes, audited=False
    )
    model, epochs = found.kept.model, found.kept.course["seen"] / found.split[0]
    if args.save:
        torch.save(model.state_dict(), args.save)
    result, seconds = timed(
        lambda: feint.audit(model, scored, eps=EPS, prove=True, skip=["tampering"])
    )
    proved = int(result.proved.sum()) / len(result)
    print(
        f"{'met' if proved >= target else 'MISSED':8}{result.clean_accuracy:.1%} clean, "
        f"{proved:.1%} proved, {result.robust_accuracy:.1%} robust, after {minutes:g} minutes "
        f"({epochs:.1f} epochs, {torch.get_num_threads()} threads, {args.device}); the audit took "
        f"{seconds:.0f} s"
    )
    return int(proved < target)


if __name__ == "__main__":
    sys.exit(main())
