"""Follow-up commands, or Python calls, made from the one that began a run."""

from __future__ import annotations

import ast
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePath

from feint.options import LoadOptions

#: The options that say how a classifier and its data are read, which every such command takes.
READING = LoadOptions.specs().keys() - {"task", "rate", "seconds", "perturb"}
#: The options that say where a run's own output goes, which no other run inherits.
_OUTPUTS = {"out", "overwrite", "json", "markdown", "junit"}
#: How the commands and functions that take a model and its data begin.
_ON_A_MODEL = re.compile(
    r"feint[ .](audit|attack|stress|patch|harden(ing)?|(stealth|poison(ing)?)[ .]\w+)"
    r"(?P<opening>[ (])"
)


@dataclass(frozen=True)
class Call:
    """A command on a model, as it was typed. Every text in it is quoted for a shell, or Python."""

    python: bool
    #: The model, and the data unless a language model was given none.
    inputs: list[str]
    #: By the option's name in Python, its whole text, such as "--eps 4/255" or "eps='4/255'".
    options: Mapping[str, str]
    #: The run's folder, unquoted.
    out: str | None

    @classmethod
    def of(cls, repeat: str) -> Call | None:
        """Read a report's `repeat`. None if that is another command, such as the demo."""
        try:
            if found := _ON_A_MODEL.match(repeat):
                if found["opening"] == " ":
                    return cls._of_words(shlex.split(repeat[found.end() :]))
                return cls._of_python(ast.parse(repeat, mode="eval").body)
        except (ValueError, SyntaxError):
            pass
        return None

    @classmethod
    def _of_words(cls, words: list[str]) -> Call:
        options: dict[str, list[str]] = {}
        current: list[str] = []
        inputs = [*takewhile(lambda word: not word.startswith("--"), words[:2])]
        for word in words[len(inputs) :]:
            if word.startswith("--"):
                name = "input_range" if word == "--range" else word[2:].replace("-", "_")
                current = options.setdefault(name, [])
            current.append(word)
        texts = {name: shlex.join(typed) for name, typed in options.items()}
        return cls(False, [*map(shlex.quote, inputs)], texts, options.get("out", [""])[-1] or None)

    @classmethod
    def _of_python(cls, call: ast.expr) -> Call | None:
        if not isinstance(call, ast.Call):
            return None
        out = next((one.value for one in call.keywords if one.arg == "out"), None)
        folder = str(out.value) if isinstance(out, ast.Constant) else None
        texts = {str(one.arg): ast.unparse(one) for one in call.keywords}
        return cls(True, [*map(ast.unparse, call.args)], texts, folder)

    def folder(self, purpose: str) -> str | None:
        """A folder for a follow-up run, beside this run's, if it has one."""
        if self.out is None:
            return None
        return f"{path}-{purpose}" if (path := PurePath(self.out)).name else purpose

    def text(
        self,
        command: str = "audit",
        keep: Collection[str] | None = None,
        drop: Collection[str] = (),
        run: str | None = None,
        **given: str | int | None,
    ) -> str:
        """`command` on this model and data, after the folder `run` if it takes one.

        It has those of this call's options that are in `keep`, by default all, and not in `drop`.
        The `given` ones take their place; None leaves one out.
        """
        quoted = repr if self.python else lambda value: shlex.quote(str(value))
        names = {*(self.options if keep is None else keep)} - {*drop, *given, *_OUTPUTS}
        parts = [*[quoted(run)] * (run is not None), *self.inputs]
        parts += [text for name, text in self.options.items() if name in names]
        for name, value in given.items():
            if value is not None:
                flag = f"{name}=" if self.python else f"--{name.replace('_', '-')} "
                parts.append(flag + quoted(value))
        if self.python:
            return f"feint.{command.replace(' ', '.')}({', '.join(parts)})"
        return " ".join(["feint", command, *parts])
