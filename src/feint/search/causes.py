"""Why an input may be left unsettled, and what would settle it."""

from __future__ import annotations

from fractions import Fraction
from typing import Literal

from feint.engine.runtime import GradientFault

#: The largest share of unsettled inputs with which a run that has no threshold is "measured".
UNSETTLED_SHARE = Fraction(5, 1000)

Cause = Literal[
    GradientFault, "flat", "masked", "unbounded", "gaining", "solver", "method",
    "parameters", "coarse",
]  # fmt: skip

#: Each follows "For 12 inputs, ". `{blind}` stands for the operators that were not followed.
SENTENCES: dict[Cause, str] = {
    "blind": "the search cannot follow what the model does ({blind}): no gradient predicts it. "
    "Audit it without that step, or give --knowledge scores for what an outsider can do.",
    "jumps": "the scores jump where no gradient shows it, as a tree's do ({blind}). Give the model "
    "as a PyTorch module if it is one, or give --knowledge scores for what an outsider can do.",
    "closed": "the model has no gradients, and too many values to estimate them closely. Give it "
    "as a PyTorch module or an ONNX file, or give --knowledge scores for what an outsider can do.",
    "labels": "the search had only labels to follow. Audit a model that returns scores, or give "
    "--knowledge labels.",
    "flat": "no change moved the model's scores, so the search had nothing to follow. Audit a "
    "model that returns unrounded scores, or give --knowledge labels.",
    "masked": "random search did what gradients could not, so they do not show what the model "
    "does. Audit it without its steepest step, or give --knowledge scores.",
    "unbounded": "the search does not work: even an attack with no bound on the change failed. "
    "Audit the model without the step that hides its gradients.",
    "gaining": "the search was still gaining when it ran out, so the true figure is probably "
    "lower. Try --effort thorough.",
    "solver": "the integer program over the trees was not solved within its budget. Try --effort "
    "thorough, or a smaller --eps.",
    "trees": "the trees were only searched, and not decided, because {trees}.",
    "misread": "the model did not do what its trees say, so no proof counts, and it was only "
    "searched. Audit the ensemble without whatever changes its answers.",
    "parameters": "the changes have more than three parameters, and no search covers so many "
    "finely enough. Audit fewer changes at a time; a shift has two parameters.",
    "coarse": "the limits are too wide to cover finely enough. Try --effort thorough, or smaller "
    "limits.",
    "method": "only one method was tried, and one method is not an audit. Run feint audit.",
}
