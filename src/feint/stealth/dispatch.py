"""Hands each stealth command to the code for language models, or to that for all other models."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import fields
from pkgutil import resolve_name
from typing import Any, NamedTuple

from feint.errors import FeintError
from feint.options import ExposureOptions, Options, PlantOptions, TextOptions
from feint.stealth import commands, drill
from feint.stealth.job import Finished
from feint.stealth.language.recognition import is_language_model


class _Route(NamedTuple):
    """A command for language models."""

    #: As `module:name` in `feint.stealth.language`. It takes `**given`, and returns a `Finished`.
    function: str
    #: The options that it takes beside `_COMMON`, and those of them that no other model takes.
    takes: Collection[str] = ()
    alone: Collection[str] = ()
    #: The command's own group of options, whose defaults count as not given.
    group: type[Options] | None = None


_COMMON = {"model", "data", "seed", "device", "out", "overwrite", "repeat", *TextOptions.specs()}
_ROUTES = {
    "scan": _Route("scanner:run_scan", {"against"}, {"fine_tuned"}),
    "repair": _Route("repair:run_repair", {"label"}, {"against", "fine_tuned", "keep_idle"}),
    "plant": _Route(
        "drill:run_plant", {"trigger", "target", "layer", "delta", "label"}, {"theta"}, PlantOptions
    ),
    "exposure": _Route("exposure:run_exposure", (), {"theta"}, ExposureOptions),
}
#: What to do in place of an option that language models do not take.
_INSTEAD = {
    "limit": "limit the text with --tokens",
    "weights": "save the model with those weights, and give its folder",
    "trust": "leave it out, since none of a checkpoint's code is ever run",
}


def for_language(command: str, given: Mapping[str, Any]) -> Finished[Any] | None:
    """Run the command if the model is one of text. Either way, refuse what does not apply."""
    route = _ROUTES[command]
    defaults = {one.name: one.default for one in fields(route.group)} if route.group else {}  # type: ignore[arg-type]
    chosen = [
        name
        for name, value in given.items()
        if value is not None and value is not False
        if defaults.get(name) is None or value != defaults[name]
    ]
    if is_language_model(given["model"], has_data=given.get("data") is not None):
        for name in chosen:
            if name not in {*_COMMON, *route.takes, *route.alone}:
                raise FeintError(
                    f"{_flag(name)} does not apply to feint stealth {command} on a language "
                    f"model; {_INSTEAD.get(name, 'leave it out')}."
                )
        return resolve_name(f"feint.stealth.language.{route.function}")(**given)
    if "data" not in chosen:
        raise FeintError(
            f"feint stealth {command} needs this model's inputs, since it is no language model; "
            "give DATA after it: at least 100 of them."
        )
    for name in chosen:
        if name in {*TextOptions.specs(), *route.alone}:
            raise FeintError(f"{_flag(name)} is for language models alone; leave it out.")
    return None


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def run_scan(**given: Any) -> Finished[Any]:
    return for_language("scan", given) or commands.run_scan(**given)


def run_repair(**given: Any) -> Finished[Any]:
    return for_language("repair", given) or commands.run_repair(**given)


def run_plant(**given: Any) -> Finished[Any]:
    return for_language("plant", given) or drill.run_plant(**given)


def run_exposure(**given: Any) -> Finished[Any]:
    return for_language("exposure", given) or commands.run_exposure(**given)
