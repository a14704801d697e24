"""A language model that is built and can be run, and its text as padded batches of tokens."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from feint.errors import FeintError, explained, extra
from feint.models.eval_mode import EvalMode
from feint.models.huggingface import in_precision
from feint.models.model import pick_device
from feint.options import TOKENS
from feint.stealth.language.checkpoint import Checkpoint, without_pointers
from feint.stealth.language.layout import Layout, base_of

Kind = Literal["causal", "masked", "classifier", "encoder"]
#: A document is cut into windows of this many tokens, or of fewer if the model takes fewer.
WINDOW = 512
#: The tokens in a batch, padding included, on a CPU and on a GPU.
_CPU_BATCH, _GPU_BATCH = 1024, 8192
#: The largest share of a batch's longest window by which another in it may be shorter.
_MOST_PADDING = 0.15
#: A model with more weights than this is built in its stored precision, and any other in float32.
_FLOAT32_WEIGHTS = 2 * 10**9


class Window(NamedTuple):
    """Part of a document, with the special tokens that the tokenizer puts around any text."""

    #: The document's position among the texts.
    row: int
    ids: list[int]


@dataclass
class Batch:
    """Windows, padded on the right, on the model's device."""

    #: Both are windows × positions. The mask is true at real tokens, so `states[mask]` has those.
    ids: Tensor
    mask: Tensor
    #: For each window, its document's position among the texts.
    rows: list[int]
    #: How many real tokens there are.
    tokens: int


@dataclass
class LanguageModel:
    """A transformers model in evaluation mode, with its tokenizer and the place of its MLPs."""

    module: Any
    tokenizer: Any
    checkpoint: Checkpoint
    layout: Layout

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @property
    def base(self) -> Any:
        """The model without its head."""
        return base_of(self.module)

    @cached_property
    def kind(self) -> Kind:
        names = " ".join(base.__name__ for base in type(self.module).__mro__)
        if "ForSequenceClassification" in names:
            return "classifier"
        if "ForMaskedLM" in names:
            return "masked"
        return "causal" if "ForCausalLM" in names or "LMHeadModel" in names else "encoder"

    @cached_property
    def longest(self) -> int:
        """The most tokens that the model takes at once."""
        limits = self.tokenizer.model_max_length, self.module.config.to_dict().get("n_positions")
        positions = getattr(self.module.config, "max_position_embeddings", None)
        embeddings = getattr(self.base, "embeddings", None)
        if positions and (unused := getattr(embeddings, "padding_idx", None)) is not None:
            positions -= unused + 1  # RoBERTa counts its positions from the padding's
        return int(min(limit for limit in (*limits, positions, 2**30) if limit and limit > 0))

    @cached_property
    def _special(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before a text, and after it."""
        whole, [bare] = self.tokenizer("a")["input_ids"], self._encoded(["a"])
        start = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)
        return whole[:start], whole[start + len(bare) :]

    def _encoded(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def windows(
        self,
        texts: Iterable[str],
        most_tokens: int = TOKENS,
        *,
        window: int = WINDOW,
        truncate: bool = False,
    ) -> list[Window]:
        """The texts' windows in order, up to `most_tokens`. `truncate` keeps each text's first."""
        before, after = self._special
        special, found, numbered = len(before) + len(after), [], enumerate(texts)
        width = max(1, min(window, self.longest) - special)
        while most_tokens > special and (some := dict(islice(numbered, 32))):
            for row, ids in zip(some, self._encoded([*some.values()]), strict=True):
                for start in range(0, min(len(ids), width) if truncate else len(ids), width):
                    if most_tokens > special:
                        part = ids[start : start + min(width, most_tokens - special)]
                        found.append(Window(row, [*before, *part, *after]))
                        most_tokens -= len(part) + special
        return found

    def batches(
        self,
        texts: Iterable[str],
        most_tokens: int = TOKENS,
        *,
        window: int = WINDOW,
        truncate: bool = False,
    ) -> list[Batch]:
        """Those `windows`, in batches of like length, the longest first."""
        return self.batched(self.windows(texts, most_tokens, window=window, truncate=truncate))

    def batched(self, windows: Iterable[Window]) -> list[Batch]:
        room = _CPU_BATCH if self.device.type == "cpu" else _GPU_BATCH
        padding = getattr(self.module.config, "pad_token_id", None)
        if padding is None and self.kind == "classifier":
            room = 0  # it could not find the last real token of a padded window
        groups: list[list[Window]] = []
        for one in sorted(windows, key=lambda one: -len(one.ids)):
            width = len(groups[-1][0].ids) if groups else math.inf
            if len(one.ids) < (1 - _MOST_PADDING) * width or (len(groups[-1]) + 1) * width > room:
                groups.append([])
            groups[-1].append(one)
        return [self._padded(group, max(padding or 0, 0)) for group in groups]

    def _padded(self, group: list[Window], padding: int) -> Batch:
        lengths = [len(one.ids) for one in group]
        ids = torch.tensor([one.ids + [padding] * (lengths[0] - len(one.ids)) for one in group])
        if ids.max() >= self.module.get_input_embeddings().weight.shape[0]:
            raise FeintError(
                f"The tokenizer has tokens that {self.checkpoint.name} lacks; give its own."
            )
        mask = torch.arange(lengths[0]) < torch.tensor(lengths)[:, None]
        rows = [one.row for one in group]
        return Batch(ids.to(self.device), mask.to(self.device), rows, sum(lengths))

    def body(self, batch: Batch) -> Tensor:
        """The last states (windows × positions × d), without the output head or gradients."""
        with torch.no_grad():
            return self._run(self.base, batch)[0]

    def logits(self, batch: Batch) -> Tensor:
        """Windows × positions × tokens, or for a classifier windows × classes. No gradients."""
        with torch.no_grad():
            return self._run(self.module, batch).logits

    def _run(self, module: Any, batch: Batch) -> Any:
        config, mask = self.module.config, batch.mask.long()
        more = accepted(module, use_cache=False)
        if config.model_type in ("t5", "mt5") and hasattr(module, "decoder"):
            # Its decoder repeats the text after a start token, as BART's does unasked.
            more["decoder_input_ids"] = nn.functional.pad(batch.ids[:, :-1], (1, 0))
        return module(input_ids=batch.ids, attention_mask=mask, return_dict=True, **more)


def accepted(module: nn.Module, **options: Any) -> dict[str, Any]:
    """Those of these options for which the module has a parameter."""
    taken = inspect.signature(module.forward).parameters
    return {name: value for name, value in options.items() if name in taken}


@contextmanager
def running(
    checkpoint: Checkpoint,
    layout: Layout,
    module: nn.Module | None = None,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
) -> Iterator[LanguageModel]:
    """The checkpoint's model, built here unless it is a `module` in memory.

    That stays where it is, and afterwards its modes are as they were.
    """
    if tokenizer is None or isinstance(tokenizer, str | os.PathLike):
        tokenizer = _tokenizer(checkpoint, module, tokenizer)
    if module is None:
        module = build(checkpoint).to(pick_device(device or "auto", nn.Identity()))
    elif device is not None and pick_device(device, module) != pick_device(None, module):
        raise FeintError(f"The model is not on {device}; move it there, or leave out device.")
    modes = EvalMode()
    try:
        modes.add(module.modules())
        yield LanguageModel(module, tokenizer, checkpoint, layout)
    finally:
        modes.restore()


@contextmanager
def _quiet_transformers() -> Iterator[Any]:
    library = extra("transformers", "hf")
    verbosity, bars = library.logging.get_verbosity(), library.logging.is_progress_bar_enabled()
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    try:
        yield library
    finally:
        library.logging.set_verbosity(verbosity)
        if bars:
            library.logging.enable_progress_bar()


def build(checkpoint: Checkpoint) -> nn.Module:
    """The model of a checkpoint's files, made only of transformers' own code, on the CPU."""
    fix = "it can be scanned without text"
    if not checkpoint.shapes:  # `from_pretrained` would go on to a pickle, or to another folder
        raise FeintError(f"{checkpoint.name} cannot be run: {checkpoint.unread}.")
    with (
        _quiet_transformers() as library,
        explained(f"transformers could not build {checkpoint.name}", fix),
    ):
        if checkpoint.config.get("model_type") not in library.CONFIG_MAPPING:
            raise FeintError(
                f"{checkpoint.name} needs code that transformers lacks, and Feint never runs a "
                f"checkpoint's own; {fix}."
            )
        settings = without_pointers(checkpoint.config)
        if named := checkpoint.config.get("transformers_weights"):  # the file that was scanned
            settings["transformers_weights"] = named
        config = library.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        kind: Any = getattr(library, (config.architectures or [""])[0], None)
        if not (isinstance(kind, type) and issubclass(kind, library.PreTrainedModel)):
            kind = library.AutoModel
        small = sum(map(math.prod, checkpoint.shapes.values())) <= _FLOAT32_WEIGHTS
        module, loading = kind.from_pretrained(
            checkpoint.folder,
            config=config,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
            **in_precision(library, torch.float32 if small else "auto"),
        )
        if missing := [name for name in loading["missing_keys"] if "pooler" not in name]:
            raise ValueError(f"it has no weights for {min(missing)}")
    return module


def _tokenizer(checkpoint: Checkpoint, module: nn.Module | None, named: Any) -> Any:
    """The tokenizer that is `named`, or else the one that was saved with the model."""
    fix = "name a folder or a model that has it with --tokenizer, or in Python give tokenizer="
    own = checkpoint.name if module is None else getattr(module, "name_or_path", "")
    if not (name := os.path.expanduser(os.fspath(named or own).removeprefix("hf:"))):  # noqa: PTH111
        raise FeintError("Text needs the model's tokenizer; give it as tokenizer=.")
    with (
        _quiet_transformers() as library,
        explained(f"The tokenizer of {name} cannot be loaded", fix),
    ):
        tokenizer = library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what it makes of no files
            raise ValueError("its files are missing")
    return tokenizer
