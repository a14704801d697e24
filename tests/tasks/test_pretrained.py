"""One short run on a real model of each kind."""

import shutil
from pathlib import Path

import pytest
import sklearn.datasets

import feint

PHOTOS = Path(sklearn.datasets.__file__).parent / "images"


def hub(name):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded ({type(error).__name__})")
    return f"hf:{name}"


def test_a_stock_network_with_gates_raises_no_alarm(reference):
    name = hub("timm/mobilenetv3_small_100.lamb_in1k").replace("hf:timm/", "timm:")
    found = feint.stealth.scan(name, reference / "imagenet")
    assert found.units > 9000 and not found.alarms


def test_detr():
    result = feint.audit(
        hub("facebook/detr-resnet-50"), PHOTOS / "flower.jpg", eps="8/255", size=160, threshold=0.2
    )
    assert result.predictions.sum() > 0 and result.answers.sum() == 0


def test_a_heading_does_not_shift_a_detectors_classes():
    name = hub("facebook/detr-resnet-50")
    with pytest.raises(feint.FeintError, match="92 class names but the model has 91"):
        feint.audit(
            name, PHOTOS / "flower.jpg", eps="8/255", classes=["name", *map(str, range(91))]
        )


def test_dinov2(tmp_path):
    for name in ("china", "flower"):
        (tmp_path / name).mkdir()
        shutil.copy(PHOTOS / f"{name}.jpg", tmp_path / name)
    given = {"goal": "impersonate", "threshold": 0.4, "size": 112, "skip": ["tampering"]}
    result = feint.audit(hub("facebook/dinov2-small"), tmp_path, eps="4/255", **given)
    assert result.fooled.all() and len(result) == 2


def test_wav2vec2(reference):
    clip = reference / "fsdd/test/7/7_jackson_0.wav"
    result = feint.audit(hub("facebook/wav2vec2-base-960h"), clip, snr=25)
    ((before, after),) = result.texts
    assert before and before != after and result.fooled.all()


def test_a_patch_for_resnet18(reference):
    hub("timm/resnet18.a1_in1k")
    given = {"target": "toaster", "area": 0.25, "steps": 50, "size": 160, "limit": 60}
    found = feint.patch("timm:resnet18.a1_in1k", reference / "imagenet", **given)
    assert found.success > found.random_success + 0.3
