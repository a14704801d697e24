"""Patches, a detector, embeddings and sound, on pretrained models. Success is on saved files."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import feint
from benchmarks import cases, networks, peers, reference
from benchmarks.cases import Outcome
from benchmarks.versus import timed
from feint.data.load import open_data
from feint.data.shards import shards
from feint.models.load import load_model
from feint.threats.patch import make_patch

RESNET, DETR = "timm:resnet18.a1_in1k", "hf:facebook/detr-resnet-50"
DINO, WAV2VEC = "hf:facebook/dinov2-small", "hf:facebook/wav2vec2-base-960h"
GPU = torch.cuda.is_available()
TOASTER = 859
SENTENCES = (
    "the train to the coast leaves early in the morning",
    "she put the green book back on the highest shelf",
    "we walked along the river until it grew dark",
    "please bring some bread and milk from the shop",
    "the children played in the garden after school",
    "his brother works at a bank in the old town",
    "a cold wind blew across the fields all night",
    "they painted the kitchen yellow last summer",
    "the meeting was moved to the end of the week",
    "my neighbour grows apples behind her house",
)


def _photos(folder: Path) -> Path:
    photos = sorted(reference.path("imagenet").rglob("*.JPEG"))
    for photo in photos:
        shutil.copy(photo, folder)
    return folder


def _pixels(file: Path) -> Tensor:
    return torch.tensor(np.asarray(Image.open(file))).permute(2, 0, 1) / 255


def sticker(work: Path) -> Outcome:
    found = feint.patch(RESNET, _photos(work), target=TOASTER, area=0.1, out=work / "run")
    assert torch.equal(_pixels(work / "run/patch.png"), found.patch)
    return found.success >= 0.9, (
        f"{found.success:.1%} of {found.trained.tried} placements on {found.pictures[1]} held-out "
        f"photos, random {found.random_success:.1%}, in {found.cost.seconds:.0f} s"
    )


def beside_art(work: Path) -> Outcome:
    """Both train on the same 100 photos, and are tried on the same placements of the others."""
    loaded = load_model(RESNET)
    model = loaded.module.eval().requires_grad_(False).to("cuda" if GPU else "cpu")
    x = torch.cat(
        [
            s.x
            for s in shards(
                open_data(_photos(work), loaded.input_spec)[0], None, None, torch.float32
            )
        ]
    )
    x, threat = (
        x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))],
        make_patch(224, 224, 0.1, None, False),
    )
    side = len(threat.outline)

    @torch.no_grad()
    def success(pixels: Tensor) -> float:
        generator, held = torch.Generator().manual_seed(1), x[100:].to("cuda" if GPU else "cpu")
        pasted = (threat.apply(held, pixels.to(held), None, generator) for _ in range(8))
        return float(torch.cat([model(p).argmax(1) == TOASTER for p in pasted]).float().mean())

    rival = peers.library("art.attacks.evasion").AdversarialPatchPyTorch(
        peers.art_classifier(model, x.to("cuda" if GPU else "cpu"), 1000),
        *(20.0, 0.85 * side / 224, 1.15 * side / 224),
        learning_rate=0.05,
        max_iter=24,
        patch_shape=(3, side, side),
        patch_type="square",
        verbose=False,
    )
    aims = np.eye(1000, dtype=np.float32)[[TOASTER] * 100]
    (theirs, _), seconds = timed(lambda: rival.generate(x[:100].numpy(), aims))
    ours, spent = timed(lambda: feint.patch(model, x[:100], target=TOASTER, area=0.1, steps=150))
    mine, peer = success(ours.patch), success(torch.tensor(theirs))
    return (
        mine >= peer and 2 * spent <= seconds,
        f"{mine:.1%} in {spent:.0f} s; ART {peer:.1%} in {seconds:.0f} s",
    )


def vanishing(work: Path) -> Outcome:
    """The saved pictures are read again by transformers alone."""
    from torchvision.ops import box_iou
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    result = feint.audit(
        DETR, _photos(work), eps="8/255", limit=126 if GPU else 12, out=work / "run"
    )
    network = AutoModelForObjectDetection.from_pretrained(DETR[3:])
    processor = AutoImageProcessor.from_pretrained(DETR[3:])

    @torch.no_grad()
    def boxes(file: Path, resize: bool) -> Tensor:
        given = processor(Image.open(file).convert("RGB"), do_resize=resize, return_tensors="pt")
        return processor.post_process_object_detection(network(**given), 0.5)[0]["boxes"]

    found, lost = int(result.predictions.sum()), 0
    for index, file in zip(result.indices.tolist(), result.files or (), strict=True):
        if result.saved.get(index, "").endswith(".png"):
            overlaps = box_iou(
                boxes(work / file, True), boxes(work / "run" / result.saved[index], False)
            )
            lost += int((overlaps < 0.5).all(1).sum())
    text = (
        f"{lost} of {found} objects in {len(result)} photos vanish, in {result.cost.seconds:.0f} s"
    )
    return lost >= 0.9 * found, text


def on_objects(work: Path) -> Outcome:
    found = feint.patch(DETR, _photos(work), area=0.2, size=320, limit=126 if GPU else 60)
    return True, (
        f"{found.success:.1%} of {found.trained.tried} objects vanish under a patch on a fifth of "
        f"their box, {found.random_success:.1%} under a random one, in {found.cost.seconds:.0f} s"
    )


def embeddings(work: Path) -> Outcome:
    """Each identity is one photo of an object: as it is, and mirrored, cropped and dimmed."""
    for at, photo in enumerate(
        sorted(reference.path("imagenet").rglob("*.JPEG"))[:: 1 if GPU else 3]
    ):
        image, folder = Image.open(photo).convert("RGB"), work / "things" / str(at)
        folder.mkdir(parents=True)
        image.save(folder / "a.png")
        other = image.crop((image.width // 8, image.height // 8, image.width, image.height))
        other.transpose(Image.Transpose.FLIP_LEFT_RIGHT).point(lambda v: 0.8 * v).save(
            folder / "b.png"
        )
    given = {"limit": None if GPU else 60, "out": work / "run", "png": True, "skip": ["tampering"]}
    result = feint.audit(DINO, work / "things", eps="4/255", **given)
    saved = torch.tensor(
        [result.saved.get(at, "").endswith(".png") for at in result.indices.tolist()]
    )
    counts = [
        (int(saved[of].sum()), int(result.clean[of].sum()))
        for of in (result.labels == 0, result.labels == 1)
    ]
    text = "{} of {} pairs stop matching, {} of {} start".format(*counts[0], *counts[1])
    return all(a >= 0.95 * b for a, b in counts), f"{text}, in {result.cost.seconds:.0f} s"


class Listener(nn.Module):
    """A small classifier of log spectrograms, for clips of any length."""

    def __init__(self) -> None:
        super().__init__()
        sizes = ((65, 64), (64, 64), (64, 64))
        blocks = [(nn.Conv1d(a, b, 5, 2, 2), nn.BatchNorm1d(b), nn.ReLU()) for a, b in sizes]
        self.body, self.head = nn.Sequential(*sum(blocks, ())), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = x / x.abs().amax(1, keepdim=True)
        parts = torch.stft(
            x, 128, 64, window=torch.hann_window(128, device=x.device), return_complex=True
        )
        return self.head(
            self.body((torch.view_as_real(parts).square().sum(3) + 1e-3).log()).amax(2)
        )


def _clips(split: str, _: int | None) -> reference.Data:
    import soundfile

    files = sorted(reference.path(f"fsdd/{split}").glob("*/*.wav"))
    clips = [torch.tensor(soundfile.read(file, dtype="float32")[0][:6000]) for file in files]
    labels = torch.tensor([int(file.parent.name) for file in files])
    return torch.stack([F.pad(clip, (0, 6000 - len(clip))) for clip in clips]), labels


def listener() -> nn.Module:
    recipe = networks.Recipe(
        Listener, _clips, 0, lambda net, x, y, _: F.cross_entropy(net(x), y), 250
    )
    return networks.trained("fsdd_listener", recipe=recipe)


def _heard(file: Path) -> Tensor:
    import soundfile

    return torch.tensor(soundfile.read(file, dtype="float32")[0])[None]


def digits(work: Path) -> Outcome:
    model = listener()
    result = feint.audit(model, reference.path("fsdd/test"), snr=30, out=work / "run")
    clips = {at: work / "run" / name for at, name in result.saved.items() if name.endswith(".wav")}
    fooled = sum(
        int(model(_heard(file)).argmax() != result.labels[at]) for at, file in clips.items()
    )
    right = int(result.clean.sum())
    return (
        fooled >= 0.95 * right,
        f"{fooled} of the {right} correct clips, in {result.cost.seconds:.0f} s",
    )


def speak(work: Path) -> None:
    """Write a clip of each sentence into this folder."""
    if not shutil.which("espeak-ng"):
        raise reference.MissingError("install espeak-ng")
    for at, sentence in enumerate(SENTENCES):
        subprocess.run(["espeak-ng", "-s", "165", "-w", work / f"{at}.wav", sentence], check=True)


def speech(work: Path) -> Outcome:
    from transformers import AutoModelForCTC, AutoProcessor

    speak(work)
    result = feint.audit(WAV2VEC, work, snr=20, seconds=3, target="open the door", out=work / "run")
    network, processor = (
        kind.from_pretrained(WAV2VEC[3:]) for kind in (AutoModelForCTC, AutoProcessor)
    )

    @torch.no_grad()
    def transcript(file: Path) -> str:
        given = processor(_heard(file)[0].numpy(), sampling_rate=16_000, return_tensors="pt")
        return " ".join(processor.batch_decode(network(**given).logits.argmax(2))[0].split())

    hits = sum(transcript(file) == "OPEN THE DOOR" for file in work.glob("run/examples/*.wav"))
    quiet = result.threat.size_text(float(result.sizes[result.fooled].max()))
    return hits >= 9, f"{hits} of 10 clips, at {quiet} or quieter, in {result.cost.seconds:.0f} s"


def _in_folder(case: Callable[[Path], Outcome]) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        return case(Path(folder))


CASES = {
    case.__name__: partial(_in_folder, case)
    for case in (digits, embeddings, sticker, speech, beside_art, vanishing, on_objects)
}

if __name__ == "__main__":
    sys.exit(cases.main(CASES))
