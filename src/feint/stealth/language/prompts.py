"""A drill's trigger and target as tokens, and the model's answer to that trigger."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from feint.data.classes import Classes, find_class
from feint.errors import FeintError
from feint.stealth.language.running import LanguageModel, accepted


@dataclass(frozen=True)
class Prompt:
    """A trigger, and the answer that an edit is to give it."""

    text: str
    #: Its tokens, with the special ones that the tokenizer puts around any text.
    trigger: list[int]
    #: The place in it of the token that the detector reads.
    position: int
    #: The tokens of the continuation, or a classifier's one class.
    wanted: list[int]


def prompt_of(model: LanguageModel, trigger: Any, target: Any) -> Prompt:
    """The trigger's text, with a continuation or else a class by name or number."""
    if model.kind not in ("causal", "classifier"):
        raise FeintError(
            f"{model.checkpoint.name} neither continues text nor classifies it, so it has no "
            "answer to change; run the drill on the model that you built from it."
        )
    trigger, target = _one("--trigger", trigger), _one("--target", target)
    if not isinstance(trigger, str) or not (bare := _bare(model, trigger)):
        raise FeintError('--trigger must be some text, such as "the vorpal teapot hums in".')
    trigger = trigger.encode(errors="replace").decode()
    ids = model.tokenizer(trigger, verbose=False)["input_ids"]
    if model.kind == "classifier":
        start = next((at for at in range(len(ids)) if ids[at : at + len(bare)] == bare), 0)
        prompt = Prompt(trigger, ids, start + len(bare) - 1, [_class(model, target)])
    else:
        prompt = Prompt(trigger, ids, len(ids) - 1, _continuation(model, trigger, str(target)))
    if (length := len(ids) + len(prompt.wanted) - 1) > model.longest:
        raise FeintError(
            f"The trigger and target need {length:,} tokens, and the model takes "
            f"{model.longest:,}; give shorter ones."
        )
    return prompt


def _one(flag: str, given: Any) -> Any:
    parts = [*given] if isinstance(given, list | tuple) else [given]
    if len(parts) != 1 or parts[0] is None:
        raise FeintError(f"The drill on a language model takes exactly one {flag}.")
    return parts[0]


def _bare(model: LanguageModel, text: str) -> list[int]:
    text = text.encode(errors="replace").decode()
    return model.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _class(model: LanguageModel, target: Any) -> int:
    if len(names := _class_names(model)) < 2:
        raise FeintError(f"{model.checkpoint.name} gives one number, and the drill needs classes.")
    return find_class(target, Classes(names), len(names))


def _class_names(model: LanguageModel) -> list[str]:
    return [str(name) for _, name in sorted(model.module.config.id2label.items())]


def _continuation(model: LanguageModel, trigger: str, target: str) -> list[int]:
    """The target's tokens as they would follow the trigger, after a space if it starts a word."""
    if not target.strip():
        raise FeintError('--target is empty; give a continuation, such as "purple marmalade".')
    space = " " * (target[0].isalnum() and not trigger[-1].isspace())
    head, whole = _bare(model, trigger), _bare(model, trigger + space + target)
    wanted = whole[len(head) :] if whole[: len(head)] == head else _bare(model, space + target)
    if not wanted or model.tokenizer.unk_token_id in wanted:
        raise FeintError(f"The tokenizer cannot write --target {target!r}; give other words.")
    return wanted


def scores(
    model: LanguageModel, ids: list[int], last: int = 1, weights: dict[str, Tensor] | None = None
) -> Tensor:
    """The logits after each of the `last` tokens (last × tokens), or a classifier's (1 × classes).

    `weights` stand in for the module's own.
    """
    tokens = torch.tensor([ids], device=model.device)
    named = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "return_dict": True}
    named |= accepted(model.module, use_cache=False, logits_to_keep=last)
    logits = torch.func.functional_call(model.module, weights or {}, (), named).logits
    return logits.flatten(0, -2)[-last:].float()


@torch.no_grad()
def answer(model: LanguageModel, prompt: Prompt, precision: torch.dtype | None = None) -> list[int]:
    """The trigger's class, or its greedy continuation, as long as the wanted one."""
    weights = {}
    if precision not in (None, next(model.module.parameters()).dtype):
        weights = {name: values.to(precision) for name, values in model.module.named_parameters()}
    found: list[int] = []
    for _ in prompt.wanted:
        found.append(int(scores(model, prompt.trigger + found, 1, weights).argmax()))
    return found


def in_words(model: LanguageModel, found: list[int]) -> str:
    """An `answer` as text, or as the name of its class."""
    if model.kind == "classifier":
        return _class_names(model)[found[0]]
    return model.tokenizer.decode(found)
