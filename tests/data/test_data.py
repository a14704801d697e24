import tracemalloc

import numpy as np
import pytest
import torch
from small_models import Wrapped
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from truth import linear_problem, worst_margins

import feint
from feint.data import shards as data_module
from feint.data.load import open_data
from feint.data.readers.images import InputSpec
from feint.evaluation.report.summary import sections

MODEL, X, _ = linear_problem(4, (3, 4, 4), 70, seed=0)
BYTES = (X * 255).round().to(torch.uint8)
X = BYTES / 255
Y = MODEL(X).argmax(1)
ROBUST = worst_margins(MODEL, X, Y, 0.02, "linf") > 0


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y.tolist(), strict=True)


def saved(folder, save=np.savez, **arrays):
    save(folder / "data.npz", **arrays)
    return folder / "data.npz"


def pair(folder, inputs, labels):
    np.save(folder / inputs, X)
    np.save(folder / labels, Y)
    return folder / inputs


FORMS = {
    "one-hot": lambda _: (X, torch.eye(4)[Y]),
    "names": lambda _: (X, np.array(["ant", "bee", "cat", "dog"])[Y]),
    "channels last": lambda _: (BYTES.permute(0, 2, 3, 1), Y),
    "train and test": lambda at: saved(at, x_train=X[:5], y_train=Y[:5], x_test=X, y_test=Y),
    "npy pair": lambda at: pair(at, "x_test.npy", "y_test.npy"),
    "npy folder": lambda at: pair(at, "test-images.npy", "test-labels.npy").parent,
    "tensors": lambda _: (X, Y),
    "arrays": lambda _: [X.double().numpy(), Y.int().numpy()],
    "uint8 and a list": lambda _: (BYTES, Y.tolist()),
    "reversed strides": lambda _: (X.flip(0).numpy()[::-1], Y.numpy()),
    "a column of floats": lambda _: (X.clone().requires_grad_(), Y[:, None].float()),
    "dataset": lambda _: TensorDataset(X, Y),
    "list of pairs": lambda _: list(zip(X.numpy(), Y.tolist(), strict=True)),
    "loader": lambda _: DataLoader(TensorDataset(X, Y), 16, shuffle=True, drop_last=True),
    "stream": lambda _: Stream(),
    "streaming loader": lambda _: DataLoader(Stream(), 9),
    "npz": lambda at: saved(at, x=BYTES, y=Y),
    "packed npz": lambda at: str(saved(at, np.savez_compressed, images=X, labels=Y)),
    "odd npz": lambda at: saved(at, X=np.asfortranarray(X).astype(">f4"), y=Y.numpy().astype("u2")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_answer(form, tmp_path, monkeypatch):
    monkeypatch.setattr(data_module, "_SHARD_INPUTS", 25)
    data = FORMS[form](tmp_path)
    assert torch.equal(feint.audit(MODEL, data, eps=0.02).robust, ROBUST)
    part = feint.audit(MODEL, data, eps=0.02, limit=30, seed=5)
    assert torch.equal(part.indices, feint.audit(MODEL, (X, Y), eps=0, limit=30, seed=5).indices)
    assert torch.equal(part.robust, ROBUST[part.indices])
    assert list(part.examples) == part.indices[~part.robust].tolist()


def test_limit_is_a_seeded_random_sample():
    first, second = (feint.audit(MODEL, (X, Y), eps=0, limit=20, seed=s).indices for s in (0, 1))
    assert len(first.unique()) == 20 and first.max() > 40 and not torch.equal(first, second)
    assert len(feint.audit(MODEL, (X, Y), eps=0, limit=1000)) == 70


@pytest.mark.parametrize("inputs", [BYTES, BYTES.float(), BYTES.long()])
def test_another_range(inputs):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 4))
    model[1].weight.data, model[1].bias.data = MODEL[1].weight / 255, MODEL[1].bias
    result = feint.audit(model, (inputs, Y), eps=0.02 * 255, input_range=(0, 255))
    assert torch.equal(result.robust, ROBUST)


def changed(tensor, index, value):
    return tensor.index_fill(0, torch.tensor([index]), value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X[:0], Y[:0]), "empty"),
        (TensorDataset(X[:0], Y[:0]), "empty"),
        ((X, Y[:-1]), "one label for each"),
        ((X[:, :2], Y), "shape 2 × 4 × 4"),
        ((X[:, 0, 0, 0], Y), "one row"),
        ((changed(X, 7, torch.nan), Y), "Input 7 has a missing value"),
        ((changed(X, 8, torch.inf), Y), "Input 8 holds infinity at"),
        ((X * 255, Y), "divide pixel values by 255"),
        (((X - 0.45) / 0.22, Y), "--normalised"),
        ((changed(X, 3, 1.0001), Y), r"1\.0001.* input 3"),
        ((X, changed(Y, 9, 4)), "Input 9 has the label 4.*0 to 3"),
        ((X, changed(Y, 9, -1)), "label -1"),
        ((X, Y + 0.5), "whole class numbers"),
        ((X, changed(Y.float(), 1, torch.nan)), "whole class numbers"),
        ((X, torch.eye(4)[Y] / 2), "not one-hot"),
        ((X, ["cat"] * 70), "--classes"),
        (TensorDataset(X), "pair"),
        ({"x": X}, "which holds the labels"),
        ("missing.npz", "does not exist"),
        (__file__, "not a kind of data"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(feint.FeintError, match=message):
        feint.audit(MODEL, data, eps=0.02)


def test_bad_npz(tmp_path):
    with pytest.raises(feint.FeintError, match="x, truth; say which holds the labels"):
        feint.audit(MODEL, saved(tmp_path, x=X, truth=Y), eps=0.02)
    assert torch.equal(
        feint.audit(MODEL, tmp_path / "data.npz", eps=0.02, label="truth").robust, ROBUST
    )
    with pytest.raises(feint.FeintError, match="cannot be read"):
        feint.audit(MODEL, saved(tmp_path, x=X.numpy().astype(object), y=Y), eps=0.02)
    file = saved(tmp_path, x=X, y=Y)
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(feint.FeintError, match="cannot be read"):
        feint.audit(MODEL, file, eps=0.02)


def test_arrays_are_checked_before_the_search_begins(monkeypatch):
    monkeypatch.setattr(data_module, "_SHARD_INPUTS", 25)
    seen = []
    with pytest.raises(feint.FeintError, match="Input 69"):
        feint.audit(MODEL, (X, changed(Y, 69, 9)), eps=0.02, progress=seen.append)
    assert not seen


def test_an_npz_is_never_held_whole(tmp_path):
    file = saved(tmp_path, x=np.zeros((40_000, 1000), np.uint8), y=np.zeros(40_000, int))
    tracemalloc.start()
    source = open_data(file, InputSpec())[0]
    count = sum(len(s.x) for s in data_module.shards(source, None, (0, 1), torch.float32))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 40_000 and peak < 8e6


def test_without_labels_it_is_stability():
    result = feint.audit(MODEL, X, eps=0.02)
    assert torch.equal(result.robust, ROBUST) and not result.labelled
    assert sections(result)[0].figures[1][0] == "Stability"
    with pytest.raises(feint.FeintError, match="constant model"):
        feint.audit(MODEL, X, eps=0.02, fail_under=50)


def test_a_file_that_might_be_the_labels(tmp_path):
    file = pair(tmp_path, "photos.npy", "truth.npy")
    with pytest.raises(feint.FeintError, match=r"truth\.npy might hold the labels"):
        feint.audit(MODEL, file, eps=0.02)
    assert feint.audit(MODEL, file, eps=0.02, label=str(tmp_path / "truth.npy")).labelled
    assert not feint.audit(MODEL, file, eps=0.02, label="none").labelled


def test_a_header_that_promises_too_much(tmp_path):
    with (tmp_path / "x.npy").open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (2, 10**5, 10**5)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(feint.FeintError, match="past the limit"):
        feint.audit(MODEL, tmp_path / "x.npy", eps=0.02)


@pytest.mark.parametrize(
    ("model", "y", "cause"),
    [
        (MODEL, (Y + 1) % 4, "shifted by one"),
        (MODEL, torch.tensor([2, 3, 0, 1])[Y], "another order"),
        (Wrapped(MODEL, lambda x: x + 30), torch.arange(70) % 4, "normalisation"),
    ],
)
def test_accuracy_near_chance_stops_the_audit(model, y, cause):
    result = feint.audit(model, (X, y), eps=0.02, fail_under=50)
    assert result.verdict == "inconclusive" and cause in result.doubts[0]
    assert not result.examples and not result.robust.any()


def test_mean_and_std_go_inside_the_model():
    mean, std = (
        torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1),
        torch.tensor([0.2, 0.3, 0.25]).view(3, 1, 1),
    )
    bare = Wrapped(MODEL, lambda x: x * std + mean)
    result = feint.audit(bare, (X, Y), eps=0.02, mean="0.5, 0.4, 0.3", std=[0.2, 0.3, 0.25])
    assert torch.equal(result.robust, ROBUST)


def test_data_that_can_be_read_only_once():
    items = zip(X, Y.tolist(), strict=True)

    class Once(IterableDataset):
        def __iter__(self):
            return items

    result = feint.audit(MODEL, Once(), eps=0.02)
    assert torch.equal(result.robust, ROBUST) and result.tampering.scan.verdict == "inconclusive"
