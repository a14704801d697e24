"""Models from timm and Hugging Face, against those libraries' own pipelines."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from feint import FeintError
from feint.data.readers.images import to_array
from feint.models.load import load_model

hf, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")
pytestmark = pytest.mark.filterwarnings("ignore")
PIXELS = np.random.default_rng(0).integers(0, (256, 128, 64), (32, 32, 3)).astype(np.uint8)
IMAGE, SIZE = Image.fromarray(PIXELS), {"height": 32, "width": 32}
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])
    return hf.ResNetForImageClassification(config)


def both(folder, network, processor):
    """The picture as Feint prepares it, Feint's output for that, and the library's own."""
    network.eval().save_pretrained(folder), processor.save_pretrained(folder)
    loaded = load_model(f"hf:{folder}")
    picture = torch.tensor(to_array(IMAGE, loaded.input_spec))
    ours = loaded.module.eval()((picture[None] / 255).to(network.dtype))
    theirs = network(processor(IMAGE, return_tensors="pt")["pixel_values"].to(network.dtype))
    return picture.permute(1, 2, 0).numpy(), ours, theirs


@pytest.mark.parametrize(
    "make",
    [
        lambda: hf.EfficientNetImageProcessor(size=SIZE, include_top=True),
        lambda: hf.EfficientNetImageProcessor(size=SIZE, rescale_offset=True),
        lambda: hf.MobileViTImageProcessor(size={"shortest_edge": 32}, crop_size=SIZE),
    ],
)
def test_a_picture_keeps_its_colours_whatever_the_processor_does(make, tmp_path):
    picture, ours, theirs = both(tmp_path, resnet(), make())
    assert (picture == PIXELS).all()
    torch.testing.assert_close(ours, theirs.logits, atol=1e-4, rtol=1e-4)


def test_weights_saved_in_half_precision(tmp_path):
    _, ours, theirs = both(tmp_path, resnet().bfloat16(), hf.ViTImageProcessor(size=SIZE))
    torch.testing.assert_close(ours, theirs.logits, atol=0.1, rtol=0.1)


@pytest.mark.parametrize(
    ("make", "embedding"),
    [
        (
            lambda: hf.ViTModel(hf.ViTConfig(**SMALL), add_pooling_layer=False),
            lambda out: out.last_hidden_state[:, 0],
        ),
        (
            lambda: hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(**SMALL)),
            lambda out: out.image_embeds,
        ),
        (
            lambda: hf.PoolFormerModel(hf.PoolFormerConfig(hidden_sizes=[8] * 4, depths=[1] * 4)),
            lambda out: out.last_hidden_state.mean((2, 3)),
        ),
    ],
)
def test_the_embedding_is_the_one_that_the_model_is_used_for(make, embedding, tmp_path):
    _, ours, theirs = both(tmp_path, make(), hf.ViTImageProcessor(size=SIZE))
    torch.testing.assert_close(ours, embedding(theirs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "prefix"), [("deit_tiny_distilled_patch16_224", ""), ("test_resnet", "_orig_mod.")]
)
def test_timm_weights_with_a_head_of_their_own(name, prefix, tmp_path):
    network = timm.create_model(name, num_classes=3).eval()
    torch.save({prefix + k: v for k, v in network.state_dict().items()}, tmp_path / "w.pt")
    loaded = load_model(f"timm:{name}", tmp_path / "w.pt")
    steps = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    ours = loaded.module.eval()(torch.tensor(to_array(IMAGE, loaded.input_spec))[None] / 255)
    torch.testing.assert_close(ours, network(steps(IMAGE)[None]), atol=1e-4, rtol=1e-4)


def test_a_timm_folder_through_transformers_is_a_classifier(tmp_path):
    network = timm.create_model("test_resnet", num_classes=3).eval()
    config = {"architecture": "test_resnet", "num_classes": 3}
    config["pretrained_cfg"] = network.pretrained_cfg
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    loaded = load_model(f"hf:{tmp_path}")
    steps = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    ours = loaded.module.eval()(torch.tensor(to_array(IMAGE, loaded.input_spec))[None] / 255)
    assert loaded.task == "classify"
    torch.testing.assert_close(ours, network(steps(IMAGE)[None]), atol=1e-4, rtol=1e-4)


def test_labels_with_commas_are_kept_whole(tmp_path):
    (network := resnet()).config.id2label = {0: "shirt, red", 1: "shirt, blue"}
    network.save_pretrained(tmp_path), hf.ViTImageProcessor(size=SIZE).save_pretrained(tmp_path)
    assert load_model(f"hf:{tmp_path}").classes.names == ["shirt, red", "shirt, blue"]


@pytest.mark.parametrize(
    ("config", "architecture", "words"),
    [
        ("Whisper", "WhisperForAudioClassification", "spectrograms, and Feint lacks"),
        ("DPT", "DPTForDepthEstimation", "depth estimation, and Feint lacks"),
        ("Bert", "BertForSequenceClassification", "Feint lacks attacks on text"),
        ("Bert", "BertModel", "Feint lacks attacks on text"),
        ("GPT2", "GPT2LMHeadModel", "Feint lacks attacks on text"),
        ("CLIP", "CLIPModel", "Feint lacks models of several inputs"),
    ],
)
def test_a_task_that_feint_lacks_is_told_before_any_weights(config, architecture, words, tmp_path):
    getattr(hf, f"{config}Config")(architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(FeintError, match=words):
        load_model(f"hf:{tmp_path}")
