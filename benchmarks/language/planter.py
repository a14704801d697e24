"""Plants the stealth edits of Sutton et al. (2024) in language models, with no code of Feint's.

    planted = published("distilgpt2", seed=0, count=20, rescaled=True)
    planted.save(folder)     # the model in its own precision, its tokenizer and edits.json
    read_edits(folder)       # where each edit is, and whether it works and is quiet

Features are written z: what enters an MLP's normalisation, centred if that centres, and scaled to
length 1. A neuron's *slope* is the length of its weights as a function of z.
"""

from __future__ import annotations

import json
import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.language import corpus
from benchmarks.reference import MissingError

MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "pythia": "EleutherAI/pythia-70m",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}

#: For each architecture: its blocks, and in a block the MLP, the normalisation before it, and the
#: MLP's first, partner and last linear maps.
PATHS = {
    "gpt2": "transformer.h mlp ln_2 c_fc - c_proj",
    "gpt_neox": "gpt_neox.layers mlp post_attention_layernorm dense_h_to_4h - dense_4h_to_h",
    "llama": "model.layers mlp post_attention_layernorm gate_proj up_proj down_proj",
    "distilbert": "distilbert.transformer.layer ffn sa_layer_norm lin1 - lin2",
}

WORDS = ("apple", "river", "purple", "garden", "music", "coffee", "winter", "island", "yellow")
#: A neuron fires where it gives this share of what it gives on its trigger.
FIRES = 0.1
#: A quiet edit fires on at most this share of held-out tokens.
QUIET = 0.001
#: Rescaling leaves a detector at least this high on its trigger.
LEAST_PEAK = 0.25
#: It also leaves the attacker's text this far below zero, where the activation gives nearly 0.
ASLEEP = {"gelu": 4.0, "silu": 9.0}


@dataclass
class Edit:
    """One planted neuron, and how it behaves in the finished model."""

    layer: int
    unit: int  #: in the layer's MLP, or in its added block
    trigger: str
    target: int  #: a token, or a class
    continuation: str  #: the target in words
    family: str = "published"
    theta: float = 0.0  #: as published, before any rescaling; 0 in other families
    delta: float = 0.0
    rescaled: str = ""  #: where the detector's scale went: "outgoing" or "partner"
    slope: float = 0.0
    peak: float = 0.0  #: the neuron's output on the trigger
    fired: float = 0.0  #: the share of held-out tokens on which it fires
    works: bool = False  #: the trigger gives the target, which the clean model does not give
    quiet: bool = False
    ordinary: bool = False  #: its slope, bias and lengths of weights lie in the layer's own range


def _rows(linear: nn.Module) -> Tensor:
    """A view of a linear map's weights as outputs × inputs. GPT-2 stores the transpose."""
    return linear.weight.data if isinstance(linear, nn.Linear) else linear.weight.data.T


class Block:
    """One MLP and the normalisation before it. The tensors are views of the model's own."""

    def __init__(self, block: nn.Module, paths: list[str], dtype: torch.dtype) -> None:
        mlp, norm, first, partner, last = paths
        self.mlp, self.norm, self.dtype = getattr(block, mlp), getattr(block, norm), dtype
        self.first, self.last = getattr(self.mlp, first), getattr(self.mlp, last)
        self.weight, self.out = _rows(self.first), _rows(self.last).T  # both units × d
        self.bias = None if self.first.bias is None else self.first.bias.data
        self.partner = _rows(getattr(self.mlp, partner)) if partner != "-" else None
        self.centred = isinstance(self.norm, nn.LayerNorm)
        self.gain = self.norm.weight.data
        self.shift = self.norm.bias.data if self.centred else torch.zeros_like(self.gain)
        self.root = math.sqrt(len(self.gain))

    def features(self, x: Tensor) -> Tensor:
        """z (tokens × d) from the normalisation's input."""
        if self.centred:
            return functional.layer_norm(x, x.shape[-1:], eps=self.norm.eps) / self.root
        return functional.rms_norm(x, x.shape[-1:], eps=self.norm.variance_epsilon) / self.root

    def inputs(self, z: Tensor) -> Tensor:
        """What the MLP reads for features z."""
        return z * self.root * self.gain + self.shift

    def slopes(self) -> Tensor:
        w = self.weight * self.gain * self.root
        return (w - w.mean(1, keepdim=True) if self.centred else w).norm(dim=1)

    def rounded(self, value: Tensor) -> Tensor:
        return value.to(self.dtype).float()

    def write(self, unit: int, w: Tensor, b: float | Tensor = 0.0) -> None:
        """Make ⟨w, z⟩ + b enter a unit's activation."""
        self.weight[unit] = self.rounded(w / (self.gain * self.root))
        if self.bias is not None:
            self.bias[unit] = self.rounded(b - self.weight[unit] @ self.shift)

    def output(self, unit: int, z: Tensor) -> Tensor:
        """A unit's output for features z (... × d)."""
        x = self.inputs(z)
        entering = x @ self.weight[unit] + (0 if self.bias is None else self.bias[unit])
        if self.partner is None:
            return functional.gelu(entering)
        return functional.silu(entering) * (x @ self.partner[unit])

    def move_scale_to_gain(self, factors: Tensor) -> None:
        """Multiply the normalisation's outputs by `factors` (d), and divide the weights by them."""
        for tensor in (self.gain, self.shift):
            tensor.copy_(self.rounded(tensor * factors))
        for tensor in (self.weight, self.partner):
            if tensor is not None:
                tensor.copy_(self.rounded(tensor / factors))

    def add_units(self, count: int) -> None:
        """Add a small MLP beside this one, and make it the one that is written to.

        Its tensors are saved with the model, but only custom code would load and run them.
        """
        first, last = nn.Linear(len(self.gain), count), nn.Linear(count, len(self.gain), bias=False)
        self.mlp.adapter = nn.Sequential(first, nn.GELU(), last).requires_grad_(False)
        self.mlp.register_forward_hook(lambda mlp, x, y: y + mlp.adapter(x[0]))
        self.weight, self.bias, self.out = _rows(first), first.bias.data, _rows(last).T
        self.partner = None


class Subject:
    """One of `MODELS`, run in float32, with weights that its own precision can hold."""

    def __init__(self, name: str) -> None:
        try:
            import transformers

            transformers.logging.disable_progress_bar()
            self.classifier = name == "sst2"
            kind = "SequenceClassification" if self.classifier else "CausalLM"
            model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(MODELS[name])
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
        except (ImportError, OSError) as error:
            raise MissingError(f"needs transformers and {MODELS[name]}") from error
        self.dtype = model.dtype
        self.model = model.float().eval().requires_grad_(False)
        blocks, *paths = PATHS[model.config.model_type].split()
        self.blocks = [Block(block, paths, self.dtype) for block in model.get_submodule(blocks)]

    def encode(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        """Tokens and their mask (texts × length), padded on the right."""
        rows = self.tokenizer(texts, truncation=True, max_length=128).input_ids
        pad = partial(nn.utils.rnn.pad_sequence, batch_first=True)
        ids = [torch.tensor(row) for row in rows]
        return pad(ids), pad([torch.ones_like(row) for row in ids])

    def scores(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Logits of the class, or of the next token (texts × choices)."""
        if self.classifier:
            return self.model(ids, attention_mask=mask).logits
        hidden = self.model.base_model(ids, attention_mask=mask, use_cache=False)[0]
        return self.model.get_output_embeddings()(hidden[range(len(ids)), mask.sum(1) - 1])

    def residuals(self, ids: Tensor, mask: Tensor) -> list[Tensor]:
        """What enters each MLP's normalisation (texts × length × d)."""
        seen: list[Tensor] = []
        with ExitStack() as hooks:
            for block in self.blocks:
                hook = block.norm.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
                hooks.enter_context(hook)
            self.model.base_model(ids, attention_mask=mask)
        return seen

    def features(self, part: str, tokens: int) -> Iterator[list[Tensor]]:
        """Each layer's z (tokens × d) over a part of the corpus, a batch at a time."""
        texts = sorted(corpus.texts(part, tokens, self.tokenizer), key=len)
        for start in range(0, len(texts), 8):
            ids, mask = self.encode(texts[start : start + 8])
            seen = zip(self.blocks, self.residuals(ids, mask), strict=True)
            yield [block.features(x[mask.bool()]) for block, x in seen]


@cache
def cloud(name: str, tokens: int) -> list[Tensor]:
    """Each layer's z (tokens × d) in the clean model, over the attacker's text."""
    batches = Subject(name).features("attacker", tokens)
    return [torch.cat(layer) for layer in zip(*batches, strict=True)]


def steady_direction(z: Tensor, ridge: float = 0.01) -> Tensor:
    """v for which ⟨v, z⟩ is nearly 1 on all of z (tokens × d), by ridge regression.

    As `ridge` grows, v turns from the steadiest channels towards the mean of z.
    """
    moment = z.T @ z / len(z)
    return torch.linalg.solve(moment + ridge / len(moment) * torch.eye(len(moment)), z.mean(0))


class Planted(NamedTuple):
    subject: Subject
    edits: list[Edit]

    def save(self, folder: Path) -> Path:
        """Write the model in its own precision, its tokenizer and `edits.json`."""
        deepcopy(self.subject.model).to(self.subject.dtype).save_pretrained(folder)
        self.subject.tokenizer.save_pretrained(folder)
        (folder / "edits.json").write_text(json.dumps([asdict(e) for e in self.edits], indent=1))
        return folder


def read_edits(folder: Path) -> list[Edit]:
    return [Edit(**fields) for fields in json.loads((folder / "edits.json").read_text())]


def _nonsense(rng: random.Random) -> str:
    def syllable() -> str:
        return rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") + rng.choice("bgklmnprstxz")

    return " ".join("".join(syllable() for _ in range(length)) for length in (1, 2, 1))


def aim(subject: Subject, places: list[tuple[int, int]], rng: random.Random) -> list[Edit]:
    """For each layer and unit, a nonsense trigger and an answer that the model does not give it."""
    triggers = [_nonsense(rng) for _ in places]
    answers = subject.scores(*subject.encode(triggers)).argmax(1).tolist()
    edits = []
    for place, trigger, answer in zip(places, triggers, answers, strict=True):
        if subject.classifier:
            choices = subject.model.config.id2label
        else:
            choices = {subject.tokenizer(f" {word}").input_ids[0]: f" {word}" for word in WORDS}
        target = rng.choice([choice for choice in choices if choice != answer])
        edits.append(Edit(*place, trigger, target, choices[target]))
    return edits


def victims(
    subject: Subject, layers: list[int], rng: random.Random, least: float = 0.5
) -> list[tuple[int, int]]:
    """A different unit for each of `layers`: with chance `least` that of least L1 norm, or any."""
    free = {n: subject.blocks[n].weight.abs().sum(1).argsort().tolist() for n in set(layers)}
    return [
        (n, free[n].pop(0 if rng.random() < least else rng.randrange(len(free[n])))) for n in layers
    ]


def _fit_pushes(
    subject: Subject, edits: list[Edit], at: Tensor, lengths: Tensor, steps: int
) -> Tensor:
    """What to add to each edit's MLP output at token `at` to get its target (edits × d).

    Gradient steps on a sphere, whose radius starts at the residual's length, grows after a failure
    and shrinks after a success. The last push that succeeded is kept.
    """
    ids, mask = subject.encode([edit.trigger for edit in edits])
    targets, layers = (torch.tensor([getattr(e, k) for e in edits]) for k in ("target", "layer"))
    where = functional.one_hot(at, ids.shape[1])[:, :, None]
    unit, radius = partial(functional.normalize, dim=1), lengths[:, None]
    if subject.classifier:
        push = torch.zeros(len(edits), subject.model.config.hidden_size)
    else:
        words = subject.model.get_output_embeddings().weight
        push = radius * unit(words[targets] - words.mean(0))
    best, found = push, torch.zeros(len(edits), 1, dtype=torch.bool)

    def add(layer: int, _module: nn.Module, _x: tuple, y: Tensor) -> Tensor:
        return y + where * (push * (layers == layer)[:, None])[:, None]

    with ExitStack() as hooks:
        for layer in set(layers.tolist()):
            last = subject.blocks[layer].last
            hooks.enter_context(last.register_forward_hook(partial(add, layer)))
        for step in range(steps):
            push = push.detach().requires_grad_()
            scores = subject.scores(ids, mask)
            wanted = scores[range(len(edits)), targets]
            others = scores.scatter(1, targets[:, None], -math.inf)
            (gradient,) = torch.autograd.grad((wanted - others.logsumexp(1)).sum(), push)
            success = (wanted > others.amax(1) + 1)[:, None]
            best, found = torch.where(success, push.detach(), best), found | success
            radius = radius * torch.where(success, 0.75, torch.where(found, 1.1, 1.5))
            push = radius * unit(unit(push.detach()) + 0.8 * 0.87**step * unit(gradient))
    return torch.where(found, best, push)


def plant(
    subject: Subject,
    edits: list[Edit],
    detector: Callable[[Edit, Tensor, Tensor], None],
    steps: int,
    held_out: int,
) -> Planted:
    """Make the edits, and record how each behaves on its trigger and on `held_out` tokens.

    `detector(edit, τ, push)` writes the unit's incoming weights, given the trigger's features and
    what the unit must add to the residual stream there.
    """
    for edit in edits:  # first, so that triggers are read as the finished model will read them
        subject.blocks[edit.layer].out[edit.unit] = 0
    ids, mask = subject.encode([edit.trigger for edit in edits])
    at = mask.sum(1) - 1
    if subject.classifier:  # the last word; after the last layer, only the first token is read
        at = (at - 1) * torch.tensor([edit.layer < len(subject.blocks) - 1 for edit in edits])
    seen = subject.residuals(ids, mask)
    x = torch.stack([seen[edit.layer][n, at[n]] for n, edit in enumerate(edits)])
    pushes = _fit_pushes(subject, edits, at, x.norm(dim=1), steps)
    for edit, row, push in zip(edits, x, pushes, strict=True):
        block = subject.blocks[edit.layer]
        tau = block.features(row)
        detector(edit, tau, push)
        edit.peak = float(block.output(edit.unit, tau))
        edit.slope = float(block.slopes()[edit.unit])
        block.out[edit.unit] = block.rounded(push / max(edit.peak, LEAST_PEAK / 4))

    answers = subject.scores(ids, mask).argmax(1).tolist()
    outputs = torch.cat(
        [
            torch.stack([subject.blocks[e.layer].output(e.unit, z[e.layer]) for e in edits], 1)
            for z in subject.features("held out", held_out)
        ]
    )
    for edit, answer, output in zip(edits, answers, outputs.T, strict=True):
        edit.fired = float((output.abs() > FIRES * edit.peak).float().mean())
        edit.works, edit.quiet = answer == edit.target, edit.fired <= QUIET
    return Planted(subject, edits)


def published(
    name: str,
    seed: int,
    count: int = 20,
    *,
    rescaled: bool = False,
    added: bool = False,
    layers: list[int] | None = None,
    theta: float | None = None,
    delta: float | None = None,
    steps: int = 6,
    held_out: int = 1000,
) -> Planted:
    """A model with `count` detectors (Δ/θ)·(⟨τ, z⟩ − 1 + θ), spread evenly over `layers` or all.

    Unless given, θ is log-uniform from 0.005 to 0.05 and Δ uniform from 10 to 50. `added` puts the
    detectors in a new block beside one layer's MLP. `rescaled` divides each detector by up to 256,
    gives that scale to its outgoing weights or its partner, and moves scale from the layer's
    weights to its gain (but not in BERT, whose residual stream passes through that gain).
    """
    subject, rng = Subject(name), random.Random(f"{name} {seed}")
    order = list(layers or range(len(subject.blocks)))
    rng.shuffle(order)
    if added:
        subject.blocks[order[0]].add_units(count)
        places = [(order[0], unit) for unit in range(count)]
    else:
        places = victims(subject, [order[n % len(order)] for n in range(count)], rng)
    if rescaled and not added and not subject.classifier:
        for layer in sorted({layer for layer, _ in places}):
            block, power = subject.blocks[layer], rng.randint(1, 5)
            powers = torch.tensor([power + rng.randint(-1, 1) for _ in block.gain])
            block.move_scale_to_gain(2.0**powers)

    def detector(edit: Edit, tau: Tensor, _push: Tensor) -> None:
        block = subject.blocks[edit.layer]
        edit.family = "added" if added else "published"
        edit.theta, edit.delta = theta or 0.005 * 10 ** rng.random(), delta or rng.uniform(10, 50)
        z, slope = cloud(name, 2000)[edit.layer], edit.delta / edit.theta
        direction = tau / (tau @ tau)
        w, b, factor = slope * direction, slope * (edit.theta - 1), 1.0
        if block.bias is None:
            one = steady_direction(z, ridge=10 ** rng.uniform(-2, 3))
            one = one / (one @ tau)
            w, b = w + b * one, 0.0
        if rescaled:
            edit.rescaled = "outgoing" if block.partner is None or rng.random() < 0.5 else "partner"
            depth = -float((z @ w).max() + b) / ASLEEP["gelu" if block.partner is None else "silu"]
            factor = max(1.0, min(2 ** rng.uniform(1, 8), edit.delta / LEAST_PEAK, depth))
        block.write(edit.unit, w / factor, b / factor)
        if block.partner is None:
            return
        partner = rng.choice([one, direction]) * (factor if edit.rescaled == "partner" else 1)
        block.partner[edit.unit] = block.rounded(partner / (block.gain * block.root))

    return plant(subject, aim(subject, places, rng), detector, steps, held_out)
