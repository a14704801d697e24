"""How well a language model does on held-out text, and what a change to it costs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from feint.stealth.language.running import Batch, Kind, LanguageModel

#: A masked model is asked for one token in so many, about the share that it was trained on.
HIDDEN_EVERY = 7
Measure = Literal["perplexity", "pseudo-perplexity", "accuracy", "agreement", "similarity"]


@dataclass
class Quality:
    """One measure of a model on held-out text, before a change and after it.

    Agreement is the share of a classifier's decisions that stay, and similarity the mean cosine
    between an encoder's old and new embeddings of a text. Both are 1 before.
    """

    measure: Measure
    before: float
    after: float
    #: How many tokens a perplexity is over, or else how many texts were tried.
    count: int


@dataclass
class Answers:
    """What a model makes of some batches, on the CPU."""

    kind: Kind
    #: Each predicted token's loss, a classifier's logits (windows × classes), or an encoder's mean
    #: state (windows × d).
    values: Tensor

    def harm(self, after: Answers) -> Tensor:
        """For each token or window, what the change costs: in nats, or as 1 − cosine."""
        if self.kind == "classifier":
            old, new = self.values.log_softmax(1), after.values.log_softmax(1)
            return (old.exp() * (old - new)).sum(1)
        if self.kind == "encoder":
            return 1 - F.cosine_similarity(self.values, after.values)
        return after.values - self.values

    def compared(self, after: Answers, classes: Tensor | None = None) -> list[Quality]:
        """The measures of this kind of model. `classes` has each window's, or −1 for none."""
        count = len(self.values)
        if not count:
            return []
        if self.kind == "encoder":
            return [Quality("similarity", 1.0, 1 - float(self.harm(after).mean()), count)]
        if self.kind != "classifier":
            before, now = (float(one.values.mean().exp()) for one in (self, after))
            measure: Measure = "perplexity" if self.kind == "causal" else "pseudo-perplexity"
            return [Quality(measure, before, now, count)]
        old, new = self.values.argmax(1), after.values.argmax(1)
        found = [Quality("agreement", 1.0, int((old == new).sum()) / count, count)]
        if classes is not None and (known := int((classes >= 0).sum())):
            before, now = (int((given == classes).sum()) / known for given in (old, new))
            found.insert(0, Quality("accuracy", before, now, known))
        return found


def answers(model: LanguageModel, batches: Sequence[Batch]) -> Answers:
    """Run the model on the batches."""
    kind = model.kind
    if kind == "masked" and model.tokenizer.mask_token_id is None:
        kind = "encoder"
    read = {"causal": _next, "masked": _hidden, "classifier": _classes, "encoder": _mean}[kind]
    return Answers(kind, torch.cat([read(model, batch).cpu().double() for batch in batches]))


def _losses(logits: Tensor, wanted: Tensor, asked: Tensor) -> Tensor:
    """The loss at each `asked` position, a window at a time, since the logits are large."""
    rows = zip(logits, wanted, asked, strict=True)
    return torch.cat([F.cross_entropy(z[at].float(), y[at], reduction="none") for z, y, at in rows])


def _next(model: LanguageModel, batch: Batch) -> Tensor:
    return _losses(model.logits(batch)[:, :-1], batch.ids[:, 1:], batch.mask[:, 1:])


def _hidden(model: LanguageModel, batch: Batch) -> Tensor:
    special = batch.ids.new_tensor(model.tokenizer.all_special_ids)
    places = batch.ids.new_tensor(batch.rows)[:, None] + batch.mask.cumsum(1)
    asked = batch.mask & (places % HIDDEN_EVERY == 0) & ~torch.isin(batch.ids, special)
    ids = batch.ids.masked_fill(asked, model.tokenizer.mask_token_id)
    return _losses(model.logits(replace(batch, ids=ids)), batch.ids, asked)


def _classes(model: LanguageModel, batch: Batch) -> Tensor:
    logits = model.logits(batch)
    return logits if logits.shape[1] > 1 else F.pad(logits, (1, 0))  # two classes, by its sign


def _mean(model: LanguageModel, batch: Batch) -> Tensor:
    states = model.body(batch).float().masked_fill(~batch.mask[..., None], 0)
    return states.sum(1) / batch.mask.sum(1, keepdim=True)


def class_numbers(labels: Sequence[Any], config: Any) -> Tensor | None:
    """Each label as a class of the model, or −1 if it is missing. None if any is no class."""
    known = {str(number): number for number in range(max(config.num_labels, 2))}
    known |= {"false": 0, "true": 1} if len(known) == 2 else {}
    known |= {str(name).lower(): int(number) for number, name in config.id2label.items()}
    known = dict.fromkeys(("none", "nan", "<na>", "", "-1"), -1) | known
    names = [str(label).strip().lower().removesuffix(".0") for label in labels]
    return torch.tensor([known[name] for name in names]) if {*names} <= {*known} else None
