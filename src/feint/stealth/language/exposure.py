"""How well a detector neuron could tell one prompt from all other text, layer by layer."""

from __future__ import annotations

import time
from typing import Any

import torch
from torch import Tensor

from feint import theory
from feint.errors import FeintError
from feint.models.model import Cost
from feint.options import THETA, ExposureOptions
from feint.stealth.job import Finished
from feint.stealth.language.detector import PROMPT_TOKENS, Sphere, mlp_inputs, readable_mlps
from feint.stealth.language.drill_report import (
    EXPOSURE,
    LanguageExposure,
    LanguageLayerExposure,
)
from feint.stealth.language.job import LanguageJob, start

#: The default for --tokens, and the most tokens that are compared with all the others.
_TOKENS, _SAMPLE = 10_000, 1_000
#: A trigger has at least so many tokens, since many texts share a shorter beginning.
_SHORTEST_PROMPT = 4
#: A share is not given for fewer prompts than this.
_FEWEST_PROMPTS = 20
_TOO_LITTLE = "There are too few prompts to compare; give 1,000 tokens or more, in whole sentences."
#: The most features that are held at once, and the most pairs that are compared at once.
_MOST_VALUES, _MOST_PAIRS = 1 << 28, 1 << 22


def run_exposure(**given: Any) -> Finished[LanguageExposure]:
    """`feint.stealth.exposure` for a language model, with its report."""
    theta = ExposureOptions.of(given).theta or THETA
    with start(given, tokens=_TOKENS) as job:
        found = _exposure_of(job, theta)
        return job.finish(EXPOSURE, found, found.sections()[0], found.record())


def _exposure_of(job: LanguageJob, theta: float) -> LanguageExposure:
    # A block's experts all read the same features.
    mlps = list({mlp.norm: mlp for mlp in readable_mlps(job.checkpoint, job.layout)}.values())
    model, began = job.model, time.perf_counter()
    batches = model.batches(dict.fromkeys(job.texts or ()), job.tokens, window=PROMPT_TOKENS)
    windows = [ids[mask].cpu() for b in batches for ids, mask in zip(b.ids, b.mask, strict=True)]
    special = torch.tensor(model.tokenizer.all_special_ids, dtype=torch.long)
    sources = [torch.full_like(ids, at) for at, ids in enumerate(windows)]
    ends = [
        (torch.arange(len(ids)) >= _SHORTEST_PROMPT - 1) & ~torch.isin(ids, special)
        for ids in windows
    ]
    if len(windows) < 2:
        raise FeintError(_TOO_LITTLE)
    source, is_prompt = torch.cat(sources), torch.cat(ends)
    sample = torch.randperm(len(source))[:_SAMPLE]
    if (prompts := int(is_prompt[sample].sum())) < _FEWEST_PROMPTS:
        raise FeintError(_TOO_LITTLE)
    width = model.checkpoint.shapes[mlps[0].norm.gain][0]
    at_once, layers = max(1, _MOST_VALUES // (len(source) * width)), []
    for first in range(0, len(mlps), at_once):
        some = mlps[first : first + at_once]
        for mlp, inputs in zip(some, mlp_inputs(model, some, batches), strict=True):
            features = Sphere.before(mlp, model).features(inputs)
            name = mlp.name if mlp.expert is None else mlp.name.rpartition(".")[0]
            layers.append(layer_exposure(name, features, source, is_prompt, sample, theta))
    cost = Cost(seconds=time.perf_counter() - began)
    return LanguageExposure(layers, theta, prompts, len(source), cost)


def layer_exposure(
    name: str, features: Tensor, source: Tensor, is_prompt: Tensor, sample: Tensor, theta: float
) -> LanguageLayerExposure:
    """Compare each token at the positions in `sample` with every other.

    `features` is tokens × d. For each token, `source` numbers its text, and `is_prompt` says
    whether it may end a trigger. A trigger's own text does not count against it.
    """
    if not features.isfinite().all():
        raise FeintError(f"The features of {name} are not finite; load the model in float32.")
    close, rates = 0, []
    for rows in sample.split(max(1, _MOST_PAIRS // len(features))):
        chosen = features[rows]
        gaps = chosen @ features.T - chosen.square().sum(1, keepdim=True)
        gaps[torch.arange(len(rows)), rows] = -torch.inf
        close += int((gaps >= theory.separation_threshold(theta)).sum())
        others = source[rows, None] != source
        rates.append((((gaps > -theta) & others).sum(1) / others.sum(1))[is_prompt[rows]])
    rate = torch.cat(rates).double()
    # A sample with no close pair does not show that there are none.
    dimension = theory.intrinsic_dimension(max(close, 1) / (len(sample) * (len(features) - 1)))
    return LanguageLayerExposure(
        layer=name,
        share=float((rate == 0).double().mean()),
        false_positives=float(rate.mean()),
        worst=float(rate.max()),
        dimension=dimension,
        close_pairs=close,
        bound=theory.false_positive_bound(dimension),
    )
