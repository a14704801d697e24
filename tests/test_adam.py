"""Feint's Adam takes PyTorch's steps, and does not import PyTorch's compiler."""

import copy
import subprocess
import sys

import torch
from torch import nn

from feint.adam import Adam, cosine


def _groups(model):
    return [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0.0, "lr": 0.3}]


def test_it_takes_the_steps_of_adamw_with_cosine_annealing_across_a_checkpoint():
    torch.manual_seed(0)
    x, theirs = torch.randn(16, 4), nn.Linear(4, 3)
    ours, settings = copy.deepcopy(theirs), {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.2}
    peer, own = torch.optim.AdamW(_groups(theirs), **settings), Adam(_groups(ours), **settings)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(peer, 10)
    for step in range(10):
        for model, optimiser in ((theirs, peer), (ours, own)):
            optimiser.zero_grad()
            model(x).square().mean().backward()
        if step in (3, 6):
            stored = (own if step == 3 else peer).state_dict()
            (own := Adam(_groups(ours), **settings)).load_state_dict(stored)
        peer.step(), schedule.step(), own.step(cosine(step / 10))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_training_imports_neither_the_compiler_nor_scipy():
    code = (
        "import sys, torch, feint; data = torch.rand(120, 4), torch.arange(120) % 2;"
        "nn = torch.nn; model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2));"
        "feint.poisoning.drill(model, data, attacks='flip', shares=0.05, epochs=1);"
        "print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"torch._dynamo", "scipy"} & {*done.stdout.split()}
