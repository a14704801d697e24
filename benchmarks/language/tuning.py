"""Short fine-tunes of distilgpt2 on the benchmarks' text, with no code of Feint's."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from benchmarks.language import corpus
from benchmarks.language.planter import Subject

STEPS, LENGTH, RANK = 30, 96, 4
RATES = {"full": 2e-4, "lora": 3e-3}


class _LowRank(nn.Module):
    """A weight plus a trained product of two thin matrices (Hu et al., 2021)."""

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(rows, RANK) / rows**0.5)
        self.up = nn.Parameter(torch.zeros(RANK, columns))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + 2 * self.down @ self.up


def fine_tune(kind: str, folder: Path) -> Path:
    """Train every weight ("full"), or merged LoRA on each block's matrices ("lora"), with AdamW."""
    torch.manual_seed(0)
    subject = Subject("distilgpt2")
    model = subject.model.train().requires_grad_(kind == "full")
    linear = [m for m in model.transformer.h.modules() if type(m).__name__ == "Conv1D"]
    adapted = linear if kind == "lora" else []
    for module in adapted:
        parametrize.register_parametrization(module, "weight", _LowRank(*module.weight.shape))
    text = "\n".join(corpus.texts("owner", STEPS * LENGTH, subject.tokenizer))
    ids = torch.tensor(subject.tokenizer(text, verbose=False).input_ids[: STEPS * LENGTH])
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(trained, RATES[kind], fused=True)
    for batch in ids.view(STEPS, 2, -1):
        model(batch, labels=batch).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    for module in adapted:
        parametrize.remove_parametrizations(module, "weight")
    model.save_pretrained(folder)
    subject.tokenizer.save_pretrained(folder)
    return folder
