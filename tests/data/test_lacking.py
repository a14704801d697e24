"""Data for a task that Feint lacks, or that needs an option, is told so."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import feint

X, Y = torch.rand(6, 3, 4, 4, generator=torch.Generator().manual_seed(0)), torch.arange(6) % 3
MODEL = nn.Sequential(nn.Conv2d(3, 3, 4), nn.Flatten())
MASKS, IDS = (X[:, 0] > 0.5).long(), torch.arange(60).view(6, 10) * 100


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ((X, MASKS), "for masks it must return"),
        (TensorDataset(X, MASKS[:, None].float()), "for masks it must return"),
        ((X, torch.eye(3)[Y] * (Y > 0)[:, None]), "--task multilabel"),
        ((IDS, Y), "token ids"),
        ((IDS // 100, Y), "token ids"),
        ([{"input_ids": ids, "labels": 0} for ids in IDS], "token ids"),
        ([("a good film", 1), ("a bad one", 0)], "attacks on text"),
        ((X, X, Y), "several inputs"),
        (((X, X[:, 0]), Y), "several inputs"),
        (({"picture": X, "age": Y}, Y), "several inputs"),
        (TensorDataset(X, X[:, 0, 0], Y), "several inputs"),
        ([((x, x), y) for x, y in zip(X, Y, strict=True)], "several inputs"),
        (X[0], "no batch axis"),
        ((X[0], 1), "no batch axis"),
        ((X[0], [1]), "no batch axis"),
        (np.zeros((4, 4, 3), np.uint8), "no batch axis"),
        ((X, Y + 0.25), "--tolerance"),
        ((X, Y * 1000), "--tolerance"),
        ((X, X[:, 0, 0]), "--tolerance"),
    ],
)
def test_in_memory(data, words):
    with pytest.raises(feint.FeintError, match=words):
        feint.audit(MODEL, data, eps=0.01)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"images": X, "masks": MASKS}, "for masks it must return"),
        ({"input_ids": IDS, "attention_mask": IDS > 0, "labels": Y}, "token ids"),
        ({"left": X, "right": X, "y": Y}, "several inputs"),
    ],
)
def test_in_a_file(arrays, words, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(feint.FeintError, match=words):
        feint.audit(MODEL, tmp_path / "a.npz", eps=0.01)


def test_a_folder_of_masks_is_no_class(tmp_path):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (4, 4)).save(tmp_path / name / "a.png")
    with pytest.raises(feint.FeintError, match="for masks it must return"):
        feint.audit(MODEL, tmp_path, eps=0.01)


@pytest.mark.parametrize("labels", [Y, torch.eye(3)[Y]])
def test_an_index_after_the_label_is_no_second_input(labels):
    result = feint.audit(MODEL, TensorDataset(X, labels, torch.arange(6)), eps=0.01, effort="quick")
    assert result.labels.tolist() == Y.tolist()
