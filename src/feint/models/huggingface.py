"""Hugging Face models of every task that Feint knows, with their own preprocessing."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from feint.data import unsupported
from feint.data.classes import Classes
from feint.data.readers.images import InputSpec
from feint.data.readers.sounds import AudioSpec
from feint.errors import FeintError, explained, extra
from feint.models.timm import Normalised, Pretrained
from feint.models.weights import load_weights
from feint.models.whisper import Whisper

_TASKS = {"ForObjectDetection": "detect", "ForCTC": "transcribe", "Classification": "classify"}
_TASKS |= {"ForSemanticSegmentation": "segment"}


class _Detector(Normalised):
    """A detector that returns torchvision's dicts, from its own post-processing.

    Each also has `candidates`: all boxes (queries × 4) and their probabilities (queries × classes).
    """

    def __init__(self, network: nn.Module, processor: Any, *scaling: Any) -> None:
        super().__init__(network, *scaling)
        self.processor = processor

    def forward(self, x: Tensor) -> Any:
        out = self.outputs(x)
        out.logits, out.pred_boxes = out.logits.float(), out.pred_boxes.float()
        found = self.processor.post_process_object_detection(out, 0.0, [x.shape[2:]] * len(x))
        classes = self.network.config.num_labels  # type: ignore[union-attr]
        probabilities = (
            out.logits.softmax(2) if out.logits.shape[2] > classes else out.logits.sigmoid()
        )
        centres, sides = out.pred_boxes.split(2, dim=2)
        corners = torch.cat([centres - sides / 2, centres + sides / 2], 2)
        pairs = zip(corners, probabilities[..., :classes], strict=True)
        return [{**one, "candidates": pair} for one, pair in zip(found, pairs, strict=True)]


class _Embedder(Normalised):
    def forward(self, x: Tensor) -> Tensor:
        out = self.outputs(x)
        for name in ("image_embeds", "pooler_output"):
            if (pooled := getattr(out, name, None)) is not None:
                return pooled.flatten(1)
        states = out.last_hidden_state  # maps of features, or tokens with the class token first
        return states.mean((2, 3)) if states.ndim == 4 else states[:, 0]


class _AudioModel(nn.Module):
    """A network of waveforms (batch × samples), behind its feature extractor's normalisation."""

    def __init__(self, network: nn.Module, standardise: bool) -> None:
        super().__init__()
        self.network, self.standardise = network, standardise

    def forward(self, x: Tensor) -> Tensor:
        if self.standardise:
            x = nn.functional.layer_norm(x, x.shape[1:], eps=1e-7)
        return self.network(x).logits


def _task_of(config: Any, architecture: str) -> str:
    if config.model_type == "timm_wrapper" and not architecture and config.num_labels:
        return "classify"
    return next((task for end, task in _TASKS.items() if end in architecture), "embed")


def _check_inputs(name: str, config: Any, network: Any, is_audio: bool) -> None:
    """Refuse a model, of the class `network`, that takes neither pictures nor raw samples."""
    takes = getattr(network, "main_input_name", "input_ids")
    if takes == "input_features":
        raise FeintError(
            f"{name} takes spectrograms, and Feint lacks its front end; give a Whisper that "
            "transcribes, or a classifier or a CTC recogniser of raw sound, such as wav2vec 2.0."
        )
    if takes == "input_ids" and hasattr(config, "vocab_size") and not is_audio:
        raise unsupported.language_model(name)


def _check_head(name: str, architecture: str) -> None:
    """Refuse a model that was saved for another task, whose backbone alone would be audited."""
    head = re.search(r"(?<=For)[A-Z]\w+|EncoderDecoder", architecture)
    known = (*_TASKS, "PreTraining", "MaskedImageModeling")
    if head and not any(end in architecture for end in known):
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", head[0]).lower()
        raise FeintError(
            f"{name} is for {words.replace('encoder decoder', 'writing text')}, and Feint lacks "
            "that task; give a classifier, a detector, a segmenter, an embedder or a CTC "
            "recogniser."
        )


def in_precision(library: Any, dtype: torch.dtype | str = "auto") -> dict[str, Any]:
    """The argument by which this transformers loads in a precision; "auto" is the saved one."""
    return {"torch_dtype" if library.__version__.startswith("4.") else "dtype": dtype}


def from_hugging_face(
    name: str, state: Mapping[str, Any] | None, trust: bool, task: str | None
) -> tuple[Pretrained, str]:
    """The model, and its task: the one that is given, or else the one that it was saved for."""
    library, options = extra("transformers", "hf"), {"trust_remote_code": trust}
    library.logging.disable_progress_bar()
    library.logging.set_verbosity_error()  # missing weights are judged below
    fix = "check that it names a model of pictures or of sound; one with its own code needs --trust"
    with explained(f"transformers could not load {name}", fix):
        config = library.AutoConfig.from_pretrained(name, **options)
        architecture = (config.architectures or [""])[0]
        if architecture == "WhisperForConditionalGeneration":
            return _whisper(library, name, state, trust, task), "transcribe"
        is_audio = hasattr(config, "conv_stride")
        _check_inputs(name, config, getattr(library, architecture, None), is_audio)
        if task is None or (task != "embed" and state is None):
            _check_head(name, architecture)
        task = task or _task_of(config, architecture)
        if task == "embed" and hasattr(config, "text_config"):
            raise unsupported.several_inputs(f"{name} takes text beside its pictures or sound")
        kind = {
            "classify": "ForAudioClassification" if is_audio else "ForImageClassification",
            "detect": "ForObjectDetection",
            "segment": "ForSemanticSegmentation",
            "transcribe": "ForCTC",
            "embed": "",
        }[task]
        projects = task == "embed" and architecture.endswith("VisionModelWithProjection")
        builder = getattr(library, architecture if projects else f"AutoModel{kind}")
        settings = options | in_precision(library)
        if getattr(config, "use_pretrained_backbone", False):
            settings["use_pretrained_backbone"] = False  # a download that the checkpoint overwrites
        network, loading = builder.from_pretrained(
            name, weights_only=not trust, output_loading_info=True, **settings
        )
        unused = ["num_batches", "masked_spec_embed"]  # both serve training alone
        if task == "embed" and state is None and "pooler.dense.weight" in loading["missing_keys"]:
            network.pooler = None  # it was saved without one, as DINO was
            unused.append("pooler.dense")
        missing = [k for k in loading["missing_keys"] if not any(u in k for u in unused)]
        _fill_weights(network, state, missing)
        labels = config.id2label if task != "embed" else {}
        names = [str(labels.get(at, at)) for at in range(max(labels, default=-1) + 1)]
        if task == "classify" and config.problem_type == "multi_label_classification":
            task = "multilabel"
        if not is_audio:
            processor = library.AutoImageProcessor.from_pretrained(name, **options)
            return (*_image_model(network, processor, task), Classes(names)), task
        if task == "embed":
            raise FeintError(f"{name} has no head for classes or letters; give one that has.")
        extractor = library.AutoFeatureExtractor.from_pretrained(name, **options)
        if task == "transcribe":
            names = _ctc_alphabet(library.AutoTokenizer.from_pretrained(name, **options), config)
    input_spec = InputSpec(sound=AudioSpec(extractor.sampling_rate))
    return (_AudioModel(network, extractor.do_normalize), input_spec, Classes(names)), task


def _whisper(
    library: Any, name: str, state: Mapping[str, Any] | None, trust: bool, task: str | None
) -> Pretrained:
    if task not in (None, "transcribe"):
        raise FeintError(f"{name} transcribes speech; leave out --task.")
    network, loading = library.WhisperForConditionalGeneration.from_pretrained(
        name, weights_only=not trust, output_loading_info=True, **in_precision(library)
    )
    _fill_weights(network, state, loading["missing_keys"])
    processor = library.WhisperProcessor.from_pretrained(name)
    whisper = Whisper(network, processor.feature_extractor, processor.tokenizer)
    return whisper, InputSpec(sound=AudioSpec(whisper.extractor.sampling_rate)), Classes()


def _fill_weights(network: nn.Module, state: Mapping[str, Any] | None, missing: list[str]) -> None:
    """Load the user's own weights, or else refuse a network that is `missing` some."""
    if state is not None:
        load_weights(network, state)
    elif missing:
        raise ValueError(f"it has no weights for {min(missing)}")


def _ctc_alphabet(tokenizer: Any, config: Any) -> list[str]:
    """The token of each output, with `<blank>` for the blank and `|` between words."""
    tokens = tokenizer.convert_ids_to_tokens(list(range(config.vocab_size)))
    other = {tokenizer.word_delimiter_token: "|", tokenizer.pad_token: "<blank>"}
    return [other.get(token, token) for token in tokens]


def _image_model(network: Any, processor: Any, task: str) -> tuple[nn.Module, InputSpec]:
    channels = getattr(network.config, "num_channels", 3)
    mode, plain = "RGB" if channels == 3 else "L", {"do_pad": False} if task == "detect" else {}

    def pixels(image: Image.Image) -> Tensor:
        return processor(image, return_tensors="pt", **plain)["pixel_values"][0].float()

    # Its rescaling and normalisation together are one line through black and white. That is undone
    # to get its resizing alone, since not every processor can be told to leave those steps out.
    probes = [pixels(Image.new(mode, (320, 240), colour)) for colour in ("black", "white", "red")]
    size = tuple(probes[0].shape[1:])
    black, white, red = (probe[:, size[0] // 2, size[1] // 2] for probe in probes)
    flipped = channels == 3 and bool(((red - black) / (white - black)).argmax() == 2)

    def resize(image: Image.Image) -> Image.Image:
        if image.mode == "I":  # a mask, which the processor may also renumber for the model
            mask = np.asarray(image)
            both = processor(Image.new(mode, image.size), segmentation_maps=mask)
            return Image.fromarray(np.asarray(both["labels"][0], np.int32))
        values = 255 * (pixels(image).permute(1, 2, 0) - black) / (white - black)
        values = (values.flip(2) if flipped else values).round().clamp(0, 255).byte()
        return Image.fromarray(np.asarray(values.squeeze(2)))

    scaling = (black / (black - white)).tolist(), (1 / (white - black)).tolist(), flipped
    if task == "detect":
        return _Detector(network, processor, *scaling), InputSpec(channels, resize)
    kind = _Embedder if task == "embed" else Normalised
    return kind(network, *scaling), InputSpec(channels, resize, size)
