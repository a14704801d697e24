"""Tree ensembles in ONNX graphs, as Feint reads them, against ONNX Runtime."""

from contextlib import ExitStack

import numpy as np
import onnx
import onnxruntime
import pytest
import skl2onnx
from onnx import TensorProto, helper, numpy_helper
from skl2onnx.common.data_types import FloatTensorType
from sklearn import ensemble as sk
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from tree_models import assert_read, labels, numbers

from feint.models.load import load_model
from feint.models.trees import Unreadable

FEW = {"n_estimators": 4, "max_depth": 3, "random_state": 0}


def check(proto, x, tmp_path, classes=None, dtype=np.float32):
    onnx.save(proto, tmp_path / "model.onnx")
    loaded = load_model(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(proto.SerializeToString())

    def predict(rows):
        return session.run(None, {proto.graph.input[0].name: rows.astype(dtype)})[0]

    assert_read(loaded.module.read_trees(), x, predict, classes)
    if classes is not None:
        assert (np.asarray(classes)[loaded.module.function(x).argmax(1)] == predict(x)).all()
    return loaded


def scaled(final):
    filled = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer((filled, [2, 0]), (MinMaxScaler(), [3]))
    return make_pipeline(columns, final)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    ("model", "missing"),
    [
        (DecisionTreeClassifier(max_depth=4), False),
        (scaled(sk.RandomForestClassifier(**FEW)), True),
        (sk.GradientBoostingClassifier(**FEW), False),
    ],
)
def test_classifiers_from_scikit_learn(model, missing, count, tmp_path):
    x, y = numbers(missing=missing)
    model.fit(x, np.array(["no", "yes", "maybe"])[labels(y, count)])
    loaded = check(skl2onnx.to_onnx(model, x.astype(np.float32)), x, tmp_path, model.classes_)
    assert list(loaded.classes.names) == list(model.classes_)


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        (scaled(sk.ExtraTreesRegressor(**FEW)), np.float32),
        (sk.GradientBoostingRegressor(**FEW), np.float32),
        (sk.RandomForestRegressor(**FEW), np.float64),
    ],
)
def test_regressors_from_scikit_learn(model, dtype, tmp_path):
    x, y = numbers()
    proto = skl2onnx.to_onnx(
        model.fit(x, y), x.astype(dtype), final_types=[("out", FloatTensorType())]
    )
    assert check(proto, x, tmp_path, dtype=dtype).task == "measure"


@pytest.mark.parametrize("count", [0, 2, 3])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosted_trees_from_onnxmltools(library, count, tmp_path):
    tools, home = pytest.importorskip("onnxmltools"), pytest.importorskip(library)
    x, y = numbers(missing=True)
    x[:, 3] = np.abs(x[:, 3])
    name = {"xgboost": "XGB", "lightgbm": "LGBM"}[library] + (
        "Classifier" if count else "Regressor"
    )
    model = getattr(home, name)(
        **FEW,
        verbosity=0,
        **({} if count else {"objective": "reg:tweedie" if library == "xgboost" else "tweedie"}),
    )
    more = {"categorical_feature": [3]} if library == "lightgbm" else {}
    model.fit(x, labels(y, count) if count else np.abs(y), **more)
    rows = [("rows", tools.convert.common.data_types.FloatTensorType([None, 4]))]
    proto = getattr(tools, f"convert_{library}")(model, initial_types=rows)
    check(proto, x, tmp_path, range(count) or None)


def graph_of(node, outputs, opset):
    rows = helper.make_tensor_value_info("rows", TensorProto.FLOAT, [None, 4])
    graph = helper.make_graph([node], "trees", [rows], outputs)
    imports = [helper.make_opsetid("ai.onnx.ml", opset)]
    return helper.make_model(graph, ir_version=10, opset_imports=imports)


@pytest.mark.parametrize("missing_true", [0, 1])
def test_every_kind_of_split_in_opset_5(missing_true, tmp_path):
    x = numbers()[0].round()
    x[::7] = np.nan
    node = helper.make_node(
        "TreeEnsemble",
        ["rows"],
        ["out"],
        domain="ai.onnx.ml",
        n_targets=2,
        aggregate_function=0,
        tree_roots=range(7),
        nodes_modes=numpy_helper.from_array(np.arange(7, dtype=np.uint8)),
        nodes_featureids=[0, 0, 0, 0, 3, 3, 3],
        nodes_splits=numpy_helper.from_array(np.float32([0, 1, -1, 0.1, 1, 2, 0])),
        membership_values=numpy_helper.from_array(np.float32([0, 3, np.nan])),
        nodes_missing_value_tracks_true=[missing_true] * 7,
        nodes_truenodeids=range(7),
        nodes_falsenodeids=range(7, 14),
        nodes_trueleafs=[1] * 7,
        nodes_falseleafs=[1] * 7,
        leaf_targetids=[0, 1] * 7,
        leaf_weights=numpy_helper.from_array(np.sqrt(np.arange(14, dtype=np.float32))),
    )
    out = helper.make_tensor_value_info("out", TensorProto.FLOAT, [None, 2])
    check(graph_of(node, [out], 5), x, tmp_path)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize(
    ("weights", "base"), [([0.2, 0.9], -0.3), ([0.2, 0.9], 0), ([-1.0, 0.3], 0)]
)
def test_one_score_for_two_classes(weights, base, transform, tmp_path):
    node = helper.make_node(
        "TreeEnsembleClassifier",
        ["rows"],
        ["label", "scores"],
        domain="ai.onnx.ml",
        classlabels_int64s=[0, 1],
        post_transform=transform,
        base_values=[float(base)],
        nodes_treeids=[0] * 3,
        nodes_nodeids=range(3),
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"],
        nodes_featureids=[0] * 3,
        nodes_values=[0.0] * 3,
        nodes_truenodeids=[1, 0, 0],
        nodes_falsenodeids=[2, 0, 0],
        class_treeids=[0, 0],
        class_nodeids=[1, 2],
        class_ids=[0, 0],
        class_weights=weights,
    )
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    with ExitStack() as stack:
        if transform == "LOGISTIC" and min(weights) > 0:
            stack.enter_context(pytest.raises(Unreadable, match="not defined"))
        check(graph_of(node, outputs, 1), numbers()[0], tmp_path, [0, 1])


def test_a_graph_that_mixes_columns_says_so(tmp_path):
    x, y = numbers()
    model = make_pipeline(PCA(2), DecisionTreeClassifier(max_depth=2)).fit(x, y > 0)
    onnx.save(skl2onnx.to_onnx(model, x.astype(np.float32)), tmp_path / "model.onnx")
    with pytest.raises(Unreadable, match="through its MatMul node"):
        load_model(tmp_path / "model.onnx").module.read_trees()
