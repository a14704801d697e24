"""The published attacks, as plain functions from a model and inputs to changed inputs.

Each takes `(model, x, y)`, its own settings and the shared `Options`. Without `y`, the model's own
answers are the labels. The result has the shape of `x`, and lies inside the threat.
"""

from importlib import import_module
from pkgutil import iter_modules

# These imports show the names to editors. An attack works without being listed here.
from feint.attacks.auto_pgd import apgd
from feint.attacks.decision_based import hop_skip_jump, rays
from feint.attacks.gradient import bim, fgsm, mifgsm, pgd
from feint.attacks.min_norm import carlini_wagner, ddn, deepfool, fmn, smallest
from feint.attacks.problem import Options, Problem
from feint.attacks.registry import METHODS, attack
from feint.attacks.score_based import square
from feint.attacks.sparse import jsma, sigma_zero
from feint.attacks.transfer_based import surrogate, transfer
from feint.models.model import Cost

__all__ = [
    "METHODS", "Cost", "Options", "Problem", "apgd", "attack", "bim", "carlini_wagner", "ddn",
    "deepfool", "fgsm", "fmn", "hop_skip_jump", "jsma", "mifgsm", "pgd", "rays", "sigma_zero",
    "smallest", "square", "surrogate", "transfer",
]  # fmt: skip

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
globals().update(METHODS)
