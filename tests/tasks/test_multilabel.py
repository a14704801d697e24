"""Multi-label audits, against the closed form of a linear model and against brute force."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from torch import nn
from torch.utils.data import TensorDataset

import feint
from feint.data.classes import Classes
from feint.data.multi_hot import split_names
from feint.data.thresholds import read_thresholds

EPS, NAMES = 0.03, ["Mass", "Edema", "Pleural Effusion", "Hernia"]


def labelled(model, x):
    """The model's own answers, with one in ten of them turned round."""
    with torch.no_grad():
        flipped = torch.rand(len(x), len(NAMES), generator=torch.Generator().manual_seed(1)) < 0.1
        return ((model(x) > 0) ^ flipped).long()


@pytest.fixture(scope="module")
def linear():
    torch.manual_seed(0)
    layer, x = nn.Linear(12, len(NAMES)), torch.randint(256, (80, 12)) / 255
    layer.bias.data = -layer.weight.data.sum(1) / 2
    return layer, x, labelled(layer, x)


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 4)), torch.rand(60, 2)
    model[2].bias.data -= model(x).median(0).values.detach() + 1e-3
    return model, x, labelled(model, x)


def closed_form(weight, bias, x, y, eps=EPS, levels=0.0, bounds=(0, 1)):
    """As inputs × labels: which are right as they are, and which at their worst corner."""
    weight, bias, x, y = (torch.as_tensor(part).detach().double() for part in (weight, bias, x, y))
    towards = -(2 * y - 1)[:, :, None] * weight.sign()
    worst = ((x[:, None] + eps * towards).clamp(*bounds) * weight).sum(2) + bias
    return ((x @ weight.T + bias) > levels) == y, (worst > levels) == y


def assert_exact(found, clean, robust):
    assert (clean & ~robust).any() and (robust & ~clean.all(1, keepdim=True)).any()
    assert found.by_label.clean.equal(clean) and found.by_label.fooled.equal(clean & ~robust)
    assert found.by_label.robust.equal(robust) and found.by_label.proved.equal(robust)
    assert found.robust.equal(robust.all(1)) and found.proved.equal(found.robust)


@pytest.mark.parametrize("squashed", [False, True])
@pytest.mark.parametrize("shares", [None, [0.5, 0.47, 0.52, 0.49]])
def test_a_linear_model_is_decided_label_by_label(linear, squashed, shares):
    layer, x, y = linear
    model = nn.Sequential(layer, nn.Sigmoid()) if squashed else layer
    levels = torch.tensor(shares or [0.5], dtype=torch.float64).logit()
    found = feint.audit(model, (x, y), eps=EPS, threshold=shares if squashed else levels.tolist())
    clean, robust = closed_form(layer.weight, layer.bias, x, y, levels=levels)
    assert_exact(found, clean, robust)
    assert found.goal["outputs"] == ("probabilities" if squashed else "logits")
    assert found.verdict == "measured" and found.robust_accuracy == robust.all(1).sum().item() / 80
    for at, counts in enumerate(found.record()["labels"]):
        has = y[:, at] == 1
        wrong = [int((~flags[side, at]).sum()) for flags in (clean, robust) for side in (has, ~has)]
        assert [counts[k] for k in ("missed", "false", "worst_missed", "worst_false")] == wrong


def brute_force(model, x, y):
    steps = torch.linspace(-EPS, EPS, 21)
    with torch.no_grad():
        logits = model((x[:, None] + torch.cartesian_prod(steps, steps)).clamp(0, 1))
    return ((logits > 0) == y[:, None]).all(1)


@pytest.mark.parametrize("prove", [False, True])
def test_each_label_of_a_network_has_its_own_worst_case(network, prove, tmp_path):
    logits, x, y = network
    model, truth = nn.Sequential(logits, nn.Sigmoid()), brute_force(logits, x, y)
    found = feint.audit(model, (x, y), eps=EPS, prove=prove, out=tmp_path)
    assert found.by_label.robust.equal(truth) and found.robust.equal(truth.all(1))
    assert found.by_label.proved.equal(truth & prove) and found.verdict == "measured"
    assert feint.load_run(tmp_path).by_label.robust.equal(truth)
    assert feint.verify(tmp_path, model, (x, y))


def test_a_function_of_arrays_is_searched_by_its_logits(network):
    logits, x, y = network

    def model(rows):
        return logits(torch.from_numpy(rows)).sigmoid().detach().numpy()

    found = feint.audit(model, (x[:24], y[:24]), eps=EPS, effort="quick")
    assert found.goal["outputs"] == "probabilities"
    assert found.by_label.robust.equal(brute_force(logits, x[:24], y[:24]))


def test_a_step_after_the_sigmoid_is_not_overlooked(linear):
    layer, x, y = linear

    def model(rows):  # a region that no clean input is in silences every label
        return layer(rows).sigmoid() * (rows[:, :1] < 0.6)

    x = torch.cat([torch.full((len(x), 1), 0.59), x[:, 1:]], 1)
    y = labelled(layer, x)
    found = feint.audit(model, (x[:16], y[:16]), eps=EPS, effort="quick").by_label
    assert not (found.robust & ~found.unsettled & (y[:16] == 1)).any()


def test_a_curve_has_each_label_at_its_largest_radius(linear):
    layer, x, y = linear
    found = feint.audit(layer, (x, y), eps=[0.01, EPS])
    assert_exact(found, *closed_form(layer.weight, layer.bias, x, y))
    assert found.withstood(0.01).equal(closed_form(layer.weight, layer.bias, x, y, 0.01)[1].all(1))
    unbounded = feint.audit(layer, (x[:12], y[:12]), effort="quick")
    assert unbounded.record()["labels"][0]["worst_missed"] is None


def test_the_gate_and_a_comparison(linear):
    layer, x, y = linear
    share = 100 * float(closed_form(layer.weight, layer.bias, x, y)[1].all(1).double().mean())
    old, failed = (feint.audit(layer, (x, y), eps=EPS, fail_under=share + d) for d in (-0.1, 0.1))
    assert (old.verdict, failed.verdict) == ("pass", "fail")
    assert feint.compare(old, failed).verdict == "pass"
    signs = torch.tensor([1, 1, -1, 1])
    new = feint.audit(lambda rows: layer(rows) * signs, (x, y), eps=EPS)
    changes = feint.compare(old, new).changes
    assert [name for name in changes if "Label" in name and changes[name].worse] == ["Label 2"]


def forge(folder, **flags):
    """Set flags of one label, as `name=(row, label, value)`."""
    tensors = load_file(folder / "inputs.safetensors")
    for name, (row, label, value) in flags.items():
        tensors[f"task.{name}"][row, label] = value
    save_file(tensors, folder / "inputs.safetensors")


def test_verify_checks_each_label(linear, tmp_path):
    layer, x, y = linear
    found = feint.audit(layer, (x, y), eps=EPS, out=tmp_path, classes=NAMES)
    assert feint.verify(tmp_path, layer, (x, y))
    assert "By label" in (tmp_path / "report.html").read_text()
    first = pd.read_csv(tmp_path / "inputs.csv")["class"][0]
    assert first == (" | ".join(itertools.compress(NAMES, y[0])) or "no label")
    honest = (tmp_path / "inputs.safetensors").read_bytes()

    def complaints(where, **flags):
        row, label = (where & ~found.clean[:, None]).nonzero()[0].tolist()
        (tmp_path / "inputs.safetensors").write_bytes(honest)
        forge(tmp_path, **{name: (row, label, value) for name, value in flags.items()})
        checks = feint.verify(tmp_path, layer, (x, y)).checks
        prefix = f"label {label} of input {row} "
        return [
            one.removeprefix(prefix) for one in checks["The task's own figures are the model's"]
        ]

    fooled, robust = found.by_label.fooled, found.by_label.robust
    assert complaints(fooled, fooled=False, robust=True, proved=True) == [
        "is robust, and an example fools it",
        "is not proved",
    ]
    assert complaints(robust, fooled=True, robust=False, proved=False) == [
        "is fooled by no example"
    ]
    assert complaints(fooled, fooled=False) == ["has no consistent outcome"]
    assert "has another answer" in complaints(~found.by_label.clean, clean=True, robust=True)


def test_an_interrupted_run_resumes_to_the_same_labels(linear, tmp_path):
    layer, x, y = linear
    x, y = x.repeat(14, 1), y.repeat(14, 1)

    def stop(progress):
        if progress.done > 1024:
            raise KeyboardInterrupt

    assert feint.audit(layer, (x, y), eps=EPS, out=tmp_path, progress=stop).interrupted
    found = feint.audit(layer, (x, y), eps=EPS, out=tmp_path)
    assert_exact(found, *closed_form(layer.weight, layer.bias, x, y))
    assert feint.verify(tmp_path, layer, (x, y))


def test_a_run_resumes_among_the_labels_of_a_shard(network, tmp_path):
    model, x, y = network
    calls, given = [], {"eps": EPS, "effort": "quick"}
    whole = feint.audit(model, (x, y), progress=calls.append, **given)
    left = iter(range(3 * len(calls) // 4, -1, -1))

    def stop(_):
        if not next(left):
            raise KeyboardInterrupt

    stopped = feint.audit(model, (x, y), out=tmp_path, progress=stop, **given)
    assert stopped.verdict == "inconclusive" and not stopped.by_label.robust.any()
    found = feint.audit(model, (x, y), out=tmp_path, **given)
    assert found.by_label.robust.equal(whole.by_label.robust)
    assert feint.verify(tmp_path, model, (x, y))


def test_the_task_is_inferred_only_beyond_doubt(linear):
    layer, x, y = linear
    one_hot = torch.eye(4)[layer(x).argmax(1)]
    assert feint.audit(layer, (x, one_hot), eps=0, skip="tampering").goal["task"] == "classify"
    assert feint.audit(layer, (x, one_hot), eps=0, task="multilabel").labels.equal(one_hot.long())
    assert feint.audit(layer, TensorDataset(x, y.float()), eps=0).labels.equal(y)
    own = feint.audit(layer, x, eps=EPS, task="multilabel")
    assert own.robust.equal(closed_form(layer.weight, layer.bias, x, layer(x) > 0)[1].all(1))
    none_at_times = one_hot * (torch.arange(len(x)) > 0)[:, None]
    for model, data in [
        (layer, (x, none_at_times)),
        (nn.Sequential(layer, nn.Softmax(1)), (x, y)),
        (nn.Sequential(layer, nn.Sigmoid()), x),
    ]:
        with pytest.raises(feint.FeintError, match="--task multilabel"):
            feint.audit(model, data, eps=EPS)


@pytest.fixture(scope="module")
def pictures(linear, tmp_path_factory):
    layer, x, y = linear
    folder = tmp_path_factory.mktemp("pictures")
    for at, row in enumerate(x[:20]):
        levels = (255 * row).round().byte().view(3, 4).numpy()
        Image.fromarray(levels).save(folder / f"{at}.png")
    first = nn.Conv2d(1, 4, (3, 4))
    first.weight.data, first.bias.data = layer.weight.data.view(4, 1, 3, 4), layer.bias.data
    listing = pd.DataFrame({"file": [f"{at}.png" for at in range(20)], "age": range(40, 60)})
    return nn.Sequential(first, nn.Flatten()), folder, listing, y[:20]


def joined(y, separator, nothing=""):
    return [separator.join(itertools.compress(NAMES, row)) or nothing for row in y]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (lambda y: dict(zip(NAMES, y.T.tolist(), strict=True)), {"task": "multilabel"}),
        (lambda y: dict(zip(NAMES, y.T.tolist(), strict=True)), {"label": ",".join(NAMES)}),
        (
            lambda y: {NAMES[at]: (y[:, at] > 0).tolist() for at in (2, 0, 3, 1)} | {"male": 1},
            {"task": "multilabel", "classes": NAMES},
        ),
        (lambda y: {"labels": joined(y, "|", "No Finding")}, {"classes": NAMES}),
        (lambda y: {"Findings": joined(y, "|")}, {"task": "multilabel", "classes": NAMES}),
        (lambda y: {"labels": joined(y, ", ")}, {"task": "multilabel", "classes": NAMES}),
        (
            lambda y: {"target": [" ".join(map(str, row.nonzero()[:, 0].tolist())) for row in y]},
            {"task": "multilabel"},
        ),
    ],
)
def test_listings(pictures, columns, options, tmp_path):
    model, folder, listing, y = pictures
    listing.assign(**columns(y)).to_csv(file := folder / "list.csv", index=False)
    found = feint.audit(model, file, eps=EPS, out=tmp_path, **options)
    assert found.labels.equal(y) and feint.verify(tmp_path, model, file)


def test_columns_of_flags_are_asked_about(pictures):
    model, folder, listing, y = pictures
    listing.assign(Mass=y[:, 0], Edema=y[:, 1]).to_csv(folder / "list.csv", index=False)
    with pytest.raises(feint.FeintError, match="Mass, Edema might hold the labels; give --task"):
        feint.audit(model, folder / "list.csv", eps=EPS)


@pytest.mark.parametrize("knowledge", ["scores", "labels"])
def test_an_outsider_attacks_each_label(linear, knowledge):
    layer, x, y = linear[0], linear[1][:12], linear[2][:12]
    found = feint.audit(layer, (x, y), eps=3 * EPS, knowledge=knowledge, queries=150).by_label
    clean, robust = closed_form(layer.weight, layer.bias, x, y, 3 * EPS)
    assert (found.fooled | found.robust).equal(clean) and not (found.fooled & robust).any()
    assert found.fooled[~clean.all(1)].any()


def test_parquet_lists_of_labels(pictures):
    model, folder, listing, y = pictures
    images = [{"bytes": (folder / name).read_bytes()} for name in listing["file"]]
    for labels in (y.tolist(), [row.nonzero()[:, 0].tolist() for row in y]):
        pd.DataFrame({"image": images, "labels": labels}).to_parquet(folder / "data.parquet")
        assert feint.audit(model, folder / "data.parquet", eps=0).labels.equal(y)


def test_names_are_split_where_they_are_joined():
    known = Classes(["Mass", "Pleural Effusion", "tench, Tinca"])
    cells = ["['Mass', 'Pleural Effusion']", "Pleural Effusion", "[]", "tench, Tinca"]
    assert split_names(cells, known) == [known.names[:2], [cells[1]], [], [cells[3]]]
    assert split_names(["clear primary", "clear", "primary"], Classes())[0] == ["clear", "primary"]
    assert split_names(["Pleural Effusion", "Mass"], Classes())[0] == ["Pleural Effusion"]


def test_thresholds_in_every_form(tmp_path):
    wanted, files = [0.5, 0.2, 0.7, 0.5], tmp_path
    (files / "t.json").write_text(json.dumps({"edema": 0.2, "Pleural_Effusion": 0.7}))
    (files / "t.csv").write_text("label;threshold\r\nEdema;0,2\r\nPleural Effusion;0,7\r\n")
    (files / "t.txt").write_text("0.5\n0.2\n70%\n0.5\n")
    np.save(files / "t.npy", wanted)
    typed = ["0.5,0.2,0.7,0.5", "Edema=0.2, Pleural Effusion=70%", "1=.2,2=.7"]
    for given in [wanted, np.array(wanted), {"Edema": 0.2, 2: 0.7}, *typed, *files.iterdir()]:
        assert read_thresholds(given, Classes(NAMES), 4, True) == pytest.approx(wanted)
    assert read_thresholds("20%", Classes(), 2, False) == pytest.approx([np.log(0.25)] * 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"threshold": [0.1, 0.2]}, "has 2 values but the model has 4"),
        ({"threshold": "Mas=0.3", "classes": NAMES}, "names Mas, which is not"),
        ({"threshold": "0=1,0=2"}, "gives 0 twice"),
        ({"threshold": "missing.json"}, "neither a number nor a file"),
        ({"threshold": "120%"}, "between 0 and 1"),
        ({"top_k": 2}, "--top-k does not apply"),
        ({"labels": lambda y: y[:, :3]}, "has 4 outputs"),
        ({"labels": lambda y: y.argmax(1)}, "has 4 outputs"),
        ({"labels": lambda y: 2 * y - 1}, "has -1 for the label"),
    ],
)
def test_bad_input(linear, change, message):
    layer, x, y = linear
    labels = change.pop("labels", lambda y: y)(y)
    with pytest.raises(feint.FeintError, match=message):
        feint.audit(layer, (x, labels), eps=EPS, task="multilabel", **change)


@pytest.mark.parametrize(
    "final",
    [
        OneVsRestClassifier(LogisticRegression()),
        MultiOutputClassifier(LinearSVC()),
        RidgeClassifier(),
    ],
)
def test_linear_estimators_are_exact(linear, final, tmp_path):
    x, y = linear[1].double().numpy(), linear[2].numpy()
    model = make_pipeline(scaler := StandardScaler(), final).fit(x, y)
    parts = getattr(final, "estimators_", [final])
    weight = np.concatenate([part.coef_ for part in parts]) / scaler.scale_
    bias = np.concatenate([part.intercept_ for part in parts]) - weight @ scaler.mean_
    found = feint.audit(model, (x, y), eps=EPS, input_range=(0, 1), out=tmp_path)
    assert_exact(found, *closed_form(weight, bias, x, y))
    assert (found.predictions.numpy() == model.predict(x)).all()
    assert feint.verify(tmp_path, model, (x, y))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_perceptron_on_a_table_is_proved(network):
    x, y = network[1].double(), network[2]
    table = pd.DataFrame(x.numpy(), columns=["a", "b"])
    model = MLPClassifier([8], solver="lbfgs", max_iter=40, random_state=0).fit(table, y.numpy())
    table[NAMES] = y.numpy()
    found = feint.audit(model, table[:30], eps=EPS, input_range=(0, 1), prove=True)

    def predicted(points):
        rows = pd.DataFrame(points.flatten(0, 1).numpy(), columns=["a", "b"])
        return torch.tensor(model.predict(rows)).view(len(points), -1, 4)

    assert found.class_names == NAMES
    assert found.by_label.proved.equal(brute_force(predicted, x[:30], y[:30]))


def test_no_label_of_a_forest_is_vouched_for(network):
    x, y = network[1].double().numpy(), network[2].numpy()
    model = RandomForestClassifier(2, max_depth=2, random_state=0).fit(x, y)
    found = feint.audit(model, (x[:3], y[:3]), eps=0.01, effort="quick")
    assert (found.predictions.numpy() == model.predict(x[:3])).all()
    assert found.verdict == "inconclusive" and found.by_label.unsettled.equal(found.by_label.robust)


def test_a_hugging_face_head_shows_its_task(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(
        **sizes, intermediate_size=8, image_size=8, patch_size=4,
        id2label=dict(enumerate(NAMES)), problem_type="multi_label_classification",
    )  # fmt: skip
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(tmp_path)
    found = feint.audit(f"hf:{tmp_path}", torch.rand(2, 3, 8, 8), eps=0, threshold={"Mass": -99})
    assert found.goal["task"] == "multilabel" and found.class_names == NAMES
    assert found.predictions[:, 0].all()
