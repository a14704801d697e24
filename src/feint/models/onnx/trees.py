"""Reads the tree ensemble in an ONNX graph, as ONNX Runtime runs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from feint.models.sklearn_steps import Feature, Trace
from feint.models.trees import Unreadable
from feint.models.trees.ensemble import Trees
from feint.models.trees.estimators import with_features
from feint.models.trees.nodes import Reading, Tree, log, logit

_CLASSIFIER, _REGRESSOR, _OPSET_5 = (
    "TreeEnsembleClassifier",
    "TreeEnsembleRegressor",
    "TreeEnsemble",
)
#: The tests of a node, as `TreeEnsemble` numbers them.
_MODES = [f"BRANCH_{name}".encode() for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")]
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER = range(7)
_TRANSFORMS = (b"NONE", b"SOFTMAX", b"LOGISTIC", b"SOFTMAX_ZERO", b"PROBIT")
_AGGREGATES = (b"AVERAGE", b"SUM", b"MIN", b"MAX")
_SAME = ("Identity", "Cast", "Reshape", "Flatten")
#: Nodes may share a subtree, which is then repeated, up to this many nodes in a tree.
_MAX_NODES = 2**22
_FIX = "audit the model that it was exported from"


class _Nodes(NamedTuple):
    """The nodes of all of the trees, as the file links them. A leaf's `mode` is negative."""

    roots: Any
    mode: Any
    true: Any
    false: Any
    feature: Any
    split: Any
    missing_true: Any
    values: Any
    members: Mapping[int, Any]


def _ensembles(proto: ModelProto) -> list[NodeProto]:
    return [n for n in proto.graph.node if n.op_type in (_CLASSIFIER, _REGRESSOR, _OPSET_5)]


def _attributes(node: NodeProto) -> dict[str, Any]:
    found = {}
    for item in node.attribute:
        value = helper.get_attribute_value(item)
        value = numpy_helper.to_array(value) if isinstance(value, TensorProto) else value
        found[item.name.removesuffix("_as_tensor")] = value
    return found


def _constants(proto: ModelProto) -> dict[str, Any]:
    found = {item.name: numpy_helper.to_array(item) for item in proto.graph.initializer}
    fixed = (node for node in proto.graph.node if node.op_type == "Constant")
    return found | {node.output[0]: np.array(*_attributes(node).values()) for node in fixed}


def measures(proto: ModelProto) -> bool:
    """Whether the graph's trees give one quantity."""
    found = _ensembles(proto)
    if len(found) != 1 or found[0].op_type == _CLASSIFIER or len(proto.graph.output) != 1:
        return False
    return any(item.name == "n_targets" and item.i == 1 for item in found[0].attribute)


def class_names(proto: ModelProto) -> list[str]:
    """The labels of the graph's tree classifier in the order of its scores, if it has one."""
    found = _ensembles(proto)
    if len(found) != 1 or found[0].op_type != _CLASSIFIER:
        return []
    labels = _labels(found[0])
    if any(node.op_type == "ZipMap" for node in proto.graph.node):
        labels = sorted(labels)  # as a map lists its keys
    return [one.decode() if isinstance(one, bytes) else str(one) for one in labels]


def _labels(node: NodeProto) -> list[Any]:
    named = (item for item in node.attribute if item.name.startswith("classlabels_"))
    return [label for item in named for label in (*item.strings, *item.ints)]


def read_trees(
    proto: ModelProto, results: list[str], runner: Callable[[str], Callable[[Any], Any]]
) -> Trees | None:
    """The trees that give the graph's `results`; None if it has none.

    `runner` makes a function from a batch to the graph's value of the given name.
    """
    if not (found := _ensembles(proto)):
        return None
    if len(found) > 1 or len(results) > 1:
        raise Unreadable(f"its graph has several tree ensembles or outputs; {_FIX}")
    makers = {name: node for node in proto.graph.node for name in node.output}
    constants, node = _constants(proto), found[0]
    reading = _after(_read(node), node, results[0], makers, constants)
    (entry,) = (item for item in proto.graph.input if item.name not in constants)
    shape = [side.dim_value for side in entry.type.tensor_type.shape.dim]
    if len(shape) != 2:
        raise Unreadable(f"its input is not rows × columns; {_FIX}")
    width = shape[1] or 1 + max(int(tree.feature.max()) for tree in reading.trees)

    def features(name: str) -> list[Feature]:
        if name == entry.name:
            return [Feature(at) for at in range(width)]
        if (step := makers.get(name)) is None or name in constants:
            raise Unreadable(f"its trees read a constant; {_FIX}")
        inputs = [features(one) for one in step.input if one not in constants]
        return _before(step, inputs, [constants.get(one) for one in step.input])

    return with_features(reading, Trace(features(node.input[0])), runner(node.input[0]))


def _before(step: NodeProto, inputs: list[list[Feature]], fixed: list[Any]) -> list[Feature]:
    """The features that a node before the trees makes. `fixed` has None for what is no constant."""
    kind, given = step.op_type, _attributes(step)
    across = given.get("axis", 0) in (1, -1)
    if kind == "Concat" and across and len(inputs) == len(fixed):
        return [feature for part in inputs for feature in part]
    if len(inputs) == 1:
        first, plain = inputs[0], fixed[0] is None
        if kind in ("Identity", "Scaler", "Binarizer") or (kind == "Div" and plain):
            return first
        if kind in ("Add", "Sub", "Mul") or (kind == "Flatten" and given.get("axis", 1) == 1):
            if all(np.size(one) in (1, len(first)) for one in fixed):
                return first
        elif kind == "Cast":
            return [Feature(one.source, one.ordered and _keeps_numbers(step)) for one in first]
        elif kind == "Imputer":
            keeps_order = np.isnan(given.get("replaced_value_float", 0.0))
            return [Feature(one.source, one.ordered and bool(keeps_order)) for one in first]
        elif kind == "Reshape" and plain and fixed[1].tolist() == [-1, len(first)]:
            return first
        elif plain and (kind == "ArrayFeatureExtractor" or (kind == "Gather" and across)):
            return [first[at] for at in fixed[1].ravel()]
    raise Unreadable(f"Feint cannot follow a column through its {kind} node; {_FIX}")


def _keeps_numbers(node: NodeProto) -> bool:
    """Whether it is anything but a cast to less than float32."""
    wide = (TensorProto.FLOAT, TensorProto.DOUBLE)
    return node.op_type != "Cast" or _attributes(node)["to"] in wide


def _after(
    reading: Reading,
    node: NodeProto,
    result: str,
    makers: Mapping[str, NodeProto],
    constants: Mapping[str, Any],
) -> Reading:
    """The reading, once the nodes between the trees and the graph's `result` are allowed for."""
    classifies, steps = node.op_type == _CLASSIFIER, []
    while result not in node.output:
        if result not in makers or not makers[result].input:
            raise Unreadable(f"its output does not come from them; {_FIX}")
        steps.append(makers[result])
        result = steps[-1].input[0]
    if result != node.output[-1]:
        raise Unreadable("it gives labels alone; export it with its probabilities")
    for step in reversed(steps):
        kind, factor = step.op_type, constants.get(step.input[-1], np.nan)
        scales = kind in ("Mul", "Div") and np.size(factor) == 1 and factor > 0
        if kind == "ZipMap" and classifies and _labels(step) == _labels(node):
            order = np.argsort(_labels(node))
            trees = [tree._replace(values=tree.values[:, order]) for tree in reading.trees]
            reading = replace(reading, trees=trees, base=reading.base[order])
        elif kind in ("Exp", "Sigmoid") and not classifies and reading.link is None:
            reading = replace(reading, link=log if kind == "Exp" else logit)
        elif scales and not classifies:
            scale = factor.item() ** (1 if kind == "Mul" else -1)
            reading = replace(reading, link=partial(_unscaled, scale, reading.link))
        elif not scales and (kind not in _SAME or not _keeps_numbers(step)):
            raise Unreadable(f"a {kind} node decides what their answers mean; {_FIX}")
    return reading


def _unscaled(scale: float, link: Callable[[Any], Any] | None, outputs: Any) -> Any:
    return link(outputs / scale) if link else outputs / scale


def _read(node: NodeProto) -> Reading:
    given, classifies = _attributes(node), node.op_type == _CLASSIFIER
    scores = len(_labels(node)) if classifies else given["n_targets"]
    if node.op_type == _OPSET_5:
        nodes = _nodes_of_opset_5(given, scores)
        transform = _TRANSFORMS[given.get("post_transform", 0)]
        aggregate = _AGGREGATES[given.get("aggregate_function", 1)]
    else:
        nodes = _nodes(given, "class" if classifies else "target", scores)
        transform = given.get("post_transform", b"NONE")
        aggregate = given.get("aggregate_function", b"SUM")
    known = (b"NONE", b"LOGISTIC", b"SOFTMAX") if classifies else (b"NONE", b"LOGISTIC")
    if transform not in known or aggregate not in (b"SUM", b"AVERAGE"):
        raise Unreadable(f"it gives the {transform.decode()} of their {aggregate.decode()}; {_FIX}")
    values = nodes.values / (len(nodes.roots) if aggregate == b"AVERAGE" else 1)
    base = np.array(given.get("base_values", ()), float)
    if classifies and scores == 2:
        values, base = _two_classes(values, base, given, transform)
    base = base if len(base) else np.zeros(scores)
    if len(base) != scores:
        raise Unreadable(f"it has {len(base)} base values for {scores} scores; {_FIX}")
    trees = [_tree(nodes._replace(values=values), root) for root in nodes.roots]
    link = logit if transform == b"LOGISTIC" and not classifies else None
    return Reading(trees, base, link, as_category=lambda x: np.where(x % 1 == 0, x, -1))


def _two_classes(values: Any, base: Any, given: Mapping[str, Any], transform: bytes) -> Any:
    """Most exporters give one score for two classes. It stands for the second, whatever its id."""
    ids = set(given["class_ids"])
    if len(ids) == 2 and not len(base):
        return values, base
    # ONNX Runtime takes the score for a probability if no weight is negative. After a sigmoid,
    # its label and its probabilities then disagree.
    is_probability = min(given["class_weights"]) >= 0
    if ids != {0} or len(base) > 1 or (is_probability and transform == b"LOGISTIC"):
        raise Unreadable(f"what its weights mean for two classes is not defined; {_FIX}")
    return values[:, ::-1], np.array([0.5 * is_probability, base.sum()])


def _nodes(given: Mapping[str, Any], leaves: str, scores: int) -> _Nodes:
    """For the older operators, which name a node by its tree's id and its own."""
    tree_ids = np.array(given["nodes_treeids"])
    keys = (tree_ids << 32) + given["nodes_nodeids"]
    order = np.argsort(keys)

    def places(trees: Any, ids: Any) -> Any:
        wanted = (np.asarray(trees) << 32) + ids
        return order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]

    values = np.zeros((len(keys), scores))
    at = places(given[f"{leaves}_treeids"], given[f"{leaves}_nodeids"])
    np.add.at(values, (at, given[f"{leaves}_ids"]), given[f"{leaves}_weights"])
    modes = {name: mode for mode, name in enumerate(_MODES)}
    return _Nodes(
        np.unique(tree_ids, return_index=True)[1],
        np.array([modes.get(name, -1) for name in given["nodes_modes"]]),
        places(tree_ids, given["nodes_truenodeids"]),
        places(tree_ids, given["nodes_falsenodeids"]),
        np.array(given["nodes_featureids"]),
        np.array(given["nodes_values"], float),
        np.array(given.get("nodes_missing_value_tracks_true", np.zeros(len(keys))), bool),
        values,
        {},
    )


def _nodes_of_opset_5(given: Mapping[str, Any], scores: int) -> _Nodes:
    """It lists its splits and its leaves apart. Here the leaves come last."""
    modes, weights = given["nodes_modes"].astype(int), given["leaf_weights"]
    values = np.zeros((len(modes) + len(weights), scores))
    values[len(modes) + np.arange(len(weights)), given["leaf_targetids"]] = weights
    listed = np.asarray(given.get("membership_values", ()), float)  # NaN ends each set
    sets = (one[~np.isnan(one)] for one in np.split(listed, np.flatnonzero(np.isnan(listed))))
    true, false = (
        np.array(given[f"nodes_{way}nodeids"]) + len(modes) * np.array(given[f"nodes_{way}leafs"])
        for way in ("true", "false")
    )
    missing_true = np.array(given.get("nodes_missing_value_tracks_true", 0 * modes), bool)
    splits = (true, false, given["nodes_featureids"], given["nodes_splits"].astype(float))
    padded = [np.pad(one, (0, len(weights))) for one in (*splits, missing_true)]
    modes = np.pad(modes, (0, len(weights)), constant_values=-1)
    members = dict(zip(np.flatnonzero(modes == _MEMBER).tolist(), sets, strict=False))
    return _Nodes._make([given["tree_roots"], modes, *padded, values, members])


def _tree(nodes: _Nodes, root: int) -> Tree:
    """One tree, level by level. A node's children are neighbours."""
    levels, size = [np.array([root])], 1
    while len(inner := levels[-1][nodes.mode[levels[-1]] >= 0]):
        true, false = nodes.true[inner], nodes.false[inner]
        flipped = np.isin(nodes.mode[inner], (_GTE, _GT, _NEQ))
        levels.append(np.where(flipped, [false, true], [true, false]).T.ravel())
        if (size := size + len(levels[-1])) > _MAX_NODES:
            raise Unreadable(f"a tree has more than {_MAX_NODES:,} nodes; {_FIX}")
    old = np.concatenate(levels)
    mode, split = nodes.mode[old], nodes.split[old]
    left = np.where(mode >= 0, 2 * np.cumsum(mode >= 0) - 1, -1)
    tested = np.flatnonzero(mode >= _EQ)
    sets = {at: nodes.members.get(old[at], split[at : at + 1]) for at in tested}
    if any(((one < 0) | (one % 1 != 0)).any() for one in sets.values()):
        raise Unreadable(f"it tests for a category that is negative or a fraction; {_FIX}")
    threshold = np.where(np.isin(mode, (_LT, _GTE)), np.nextafter(split, -np.inf), split)
    missing_true = nodes.missing_true[old] | (mode == _NEQ)
    missing_left = missing_true ^ np.isin(mode, (_GTE, _GT, _NEQ))
    return Tree(
        left, left + 1, nodes.feature[old], threshold, missing_left, nodes.values[old], sets
    )
