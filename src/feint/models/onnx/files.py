"""ONNX files: loading them, and writing them with clamps."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import ModelProto, external_data_helper, helper, numpy_helper
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from feint import limits
from feint.data.readers.images import InputSpec, centre_crop
from feint.errors import FeintError, brief, explained
from feint.models.functions import Function, as_array
from feint.models.onnx import batch_size, contents, quantised, trees
from feint.models.onnx.graph import Graph
from feint.models.quantised import Quantisation

#: The version of the ordinary operators, for a graph that names none.
PLAIN_OPSET = 13
#: The sizes to try for the axes that a graph leaves free.
_TRIAL_SIDES = (32, 224, 256)
#: A rebuilt graph's output may be off by this share of the largest one.
_TOLERANCE = 1e-3


class RuntimeOnly(Function):
    """A graph that ONNX Runtime runs: it is quantised, or could not be rebuilt in PyTorch."""

    def __init__(self, run: Callable[[Any], Any], proto: ModelProto) -> None:
        super().__init__(run)
        self.stored_weights = partial(contents.weights, proto)
        self.quantisation: Quantisation | None = None
        #: For coarsely rounded probabilities: the function that made them, and a run to its input.
        self.squash: tuple[str, Callable[[Any], Any]] | None = None

    def forward(self, x: Tensor, original: bool = False) -> Any:
        out = super().forward(x)
        if self.squash is None:
            return out
        # The output is the file's own, but a readout can find the logits behind it and try others.
        name, logits = self.squash[0], torch.tensor(self.squash[1](as_array(x))).to(out)
        if name == "Sigmoid":
            tried, own = torch.sigmoid(logits), torch.special.expit(logits)
        else:
            tried, own = torch.softmax(logits, -1), torch.special.softmax(logits, -1)
        return out if torch.equal(tried, own) else tried


def read(path: Path) -> ModelProto:
    """The model, with any weights that are stored in files inside its own folder."""
    limits.require_file(path, limits.MODEL_BYTES)
    with explained(f"{path} is not a valid ONNX file", "export it again"):
        proto, home = (
            onnx.load(path, format="protobuf", load_external_data=False),
            path.parent.resolve(),
        )
        for item in external_data_helper._get_all_tensors(proto):
            if external_data_helper.uses_external_data(item):
                file = (home / external_data_helper.ExternalDataInfo(item).location).resolve()
                if not file.is_relative_to(home):
                    raise FeintError(
                        f"{path} wants weights from outside its folder; put them beside it, and "
                        "export it again."
                    )
                limits.require(file, file.stat().st_size, limits.MODEL_BYTES)
        onnx.load_external_data_for_model(proto, str(home))
    return proto


def has_trees(proto: ModelProto) -> bool:
    return any(node.op_type.startswith("TreeEnsemble") for node in proto.graph.node)


def open_session(proto: ModelProto, path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    # Threads add up trees in parts, so that a tie of votes would round one way or the other.
    options.log_severity_level = 4
    options.intra_op_num_threads = 1 if has_trees(proto) else torch.get_num_threads()
    with explained(f"ONNX Runtime cannot load {path}", "export it again, or upgrade onnxruntime"):
        return onnxruntime.InferenceSession(
            proto.SerializeToString(), options, ["CPUExecutionProvider"]
        )


def _up_to(proto: ModelProto, value: str) -> ModelProto:
    """The part of the graph that computes this value."""
    needed, nodes = {value}, []
    for node in reversed(proto.graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    last = helper.make_node("Identity", [value], [result := f"{value}/read"])
    outputs, whole = [helper.make_empty_tensor_value_info(result)], proto.graph
    graph = helper.make_graph([*nodes[::-1], last], value, whole.input, outputs, whole.initializer)
    opsets = {"": PLAIN_OPSET} | {one.domain: one.version for one in proto.opset_import}
    imports = [helper.make_opsetid(*one) for one in opsets.items()]
    return helper.make_model(graph, ir_version=proto.ir_version, opset_imports=imports)


def score_names(session: Any) -> list[str]:
    """The outputs that could be the scores, with logits first."""
    # scikit-learn's converter gives labels first, and then probabilities as a list of maps.
    floats = [out for out in session.get_outputs() if "float" in out.type or "double" in out.type]
    outputs = sorted(
        floats or session.get_outputs(), key=lambda out: "logit" not in out.name.lower()
    )
    return [out.name for out in outputs]


def load(proto: ModelProto, path: Path) -> tuple[nn.Module, InputSpec, str | None]:
    """The graph as a module, what it wants of pictures, and why it has no gradients, if so."""
    session = open_session(proto, path)
    if not session.get_inputs():
        raise FeintError(f"{path} takes no input; export it again.")
    (entry,) = session.get_inputs()
    results = score_names(session)
    declared = next(item for item in proto.graph.input if item.name == entry.name)
    dtype = helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)
    batch, *shape = (n if isinstance(n, int) and n > 0 else None for n in entry.shape)
    whole, in_doubt = dtype.kind in "iu", dtype == np.uint8

    def run(x: Any, session: Any = session, results: list[str] | None = results) -> Any:
        nonlocal in_doubt
        in_doubt = in_doubt and x.max() <= 1
        if in_doubt and (x % 1).any():
            raise FeintError(
                f"{path} takes whole numbers from 0 to 255; give --range 0 255, and --eps in "
                "those units."
            )
        step, x = batch or len(x), np.rint(x) if whole else x
        padded = np.resize(x.astype(dtype), (-(-len(x) // step) * step, *x.shape[1:]))
        parts = [
            session.run(results, {entry.name: p}) for p in np.split(padded, len(padded) // step)
        ]
        found = []
        for output in zip(*parts, strict=True):
            if step == 1 and np.shape(output[0])[:1] != (1,):  # its batch axis was squeezed out
                output = tuple([part] for part in output)
            if isinstance(output[0], list) and isinstance(output[0][0], dict):
                output = tuple([list(row.values()) for row in part] for part in output)
            found.append(np.concatenate(output)[: len(x)])
        return found[0] if len(found) == 1 else tuple(map(torch.tensor, found))

    def runner(value: str, proto: ModelProto = proto) -> Callable[[Any], Any]:
        return partial(run, session=open_session(_up_to(proto, value), path), results=None)

    input_spec = InputSpec()
    if len(shape) == 3 and None not in shape:
        channels, *size = shape if shape[0] in (1, 3) else (shape[2], *shape[:2])
        input_spec = InputSpec(channels, centre_crop(*size))  # type: ignore[arg-type]
    elif len(shape) == 3:
        input_spec = InputSpec(next((n for n in shape[::2] if n in (1, 3)), None))
    function = RuntimeOnly(run, proto)
    function.convert = as_array
    try:
        if rounds := quantised.is_quantised(proto):
            function.quantisation = Quantisation(None, quantised.is_dynamic(proto))
        if whole:
            raise ValueError("it takes whole numbers")
        if rounds:
            rewritten = quantised.FloatGraph(proto)
            twin = Graph(rewritten.proto, entry.name, results, batch, shape)
            _checked(twin, partial(run, session=open_session(rewritten.proto, path)), dtype)
            function.quantisation = Quantisation(twin, quantised.is_dynamic(proto))
            if len(results) == 1 and (last := rewritten.last_squash(results[0])):
                function.squash = last[0], runner(*rewritten.in_floats(proto, last[1]))
            return function, input_spec, None
        graph = Graph(proto, entry.name, results, batch, shape)
        _checked(graph, run, dtype)
    except Exception as error:
        function.tree_reader = partial(trees.read_trees, proto, results, runner)
        return function, input_spec, obstacle(error, proto)
    return graph, input_spec, None


def obstacle(error: Exception, proto: ModelProto) -> str:
    """Why the graph was not rebuilt. A list of missing operators is never cut short."""
    if has_trees(proto):
        return "it is an ensemble of trees"
    return str(error) if type(error) is NotImplementedError else brief(error).partition(": ")[2]


def _checked(graph: Graph, run: Any, dtype: Any) -> None:
    """Raise unless the module gives what ONNX Runtime gives. Free its batch size if that can be."""
    x, expected = _sample(run, graph.shape, dtype)
    if batch := graph.fixed_batch:
        steps = graph.steps
        with suppress(Exception):
            graph.steps = batch_size.freed_steps(graph, x[torch.arange(batch) % len(x)])
            graph.fixed_batch = None
            require_same(graph, x, expected)
            # An operator may span the batch, as a softmax along it does. Samples of noise are too
            # alike to show that, but NaN spreads wherever one input touches another.
            spoilt = torch.cat([x[:1], x[1:] * torch.nan])
            require_same(lambda x: pytree.tree_map(_first, graph(x)), spoilt, map(_first, expected))
            return
        graph.steps, graph.fixed_batch = steps, batch
    try:
        require_same(graph, x, expected)
    except (TypeError, KeyError, RuntimeError) as error:
        operator = graph.current.operator if graph.current else "first"
        raise ValueError(f"Feint cannot rebuild its {operator} node ({brief(error)})") from error


def _first(rows: Tensor) -> Tensor:
    return rows[:1]


def _sample(run: Any, shape: list[int | None], dtype: Any) -> tuple[Tensor, list[Tensor]]:
    """Three inputs of noise, at a size that the graph takes, and ONNX Runtime's outputs."""
    error: Exception = ValueError("its input has no shape")
    for side in _TRIAL_SIDES if None in shape else (0,):
        x = np.random.default_rng(0).random((3, *(n or side for n in shape))).astype(dtype)
        try:
            return torch.tensor(x), list(map(torch.as_tensor, pytree.tree_leaves(run(x))))
        except Exception as failure:
            error = failure
    raise error


@torch.no_grad()
def require_same(graph: Callable[[Tensor], Any], x: Tensor, expected: Iterable[Tensor]) -> None:
    """Raise unless the outputs for `x` are the expected ones."""
    share = max(_TOLERANCE, 20 * torch.finfo(x.dtype).eps)
    for ours, theirs in zip(pytree.tree_leaves(graph(x)), expected, strict=True):
        if ours.shape != theirs.shape:
            agree = False
        elif theirs.is_floating_point():
            agree = bool((ours - theirs).abs().max() <= share * theirs.abs().max())
        else:  # in a map of labels, a few near ties may round either way
            agree = bool((ours != theirs).double().mean() <= _TOLERANCE)
        if not agree:
            raise ValueError("PyTorch and ONNX Runtime disagree on it")


def with_clamps(
    proto: ModelProto,
    before: Mapping[str, tuple[Tensor, Tensor]],
    after: Mapping[str, tuple[Tensor, Tensor]],
    grids: Mapping[str, quantised.Grid],
) -> bytes:
    """The file with clamps on nodes, by their outputs' names: on the first input, or the output.

    An output that is held as integers, on one of the `grids`, is clamped as real numbers.
    """
    proto, nodes = copy.deepcopy(proto), list[onnx.NodeProto]()
    if {*before, *after} - {node.output[0] for node in proto.graph.node}:
        raise FeintError(
            "A unit to repair lies inside a branch or a function of the graph; export the model "
            "without those, and repair that file."
        )

    def clamp(value: str, limits: tuple[Tensor, Tensor], name: str, result: str) -> None:
        for operator, limit, held in zip(
            ("Max", "Min"), limits, (f"{name}/Max", result), strict=True
        ):
            bound = f"{name}/{operator}/limit"
            proto.graph.initializer.append(numpy_helper.from_array(limit.cpu().numpy(), bound))
            nodes.append(helper.make_node(operator, [value, bound], [held]))
            value = held

    for node in map(copy.deepcopy, proto.graph.node):
        name = node.output[0]
        if name in before:
            first, held = node.input[0], f"{name}/clamp/Min"
            clamp(first, before[name], f"{name}/clamp", held)
            node.input[:] = [held if item == first else item for item in node.input]
        nodes.append(node)
        if name in after and name in grids:
            node.output[0], real, held = (f"{name}/{part}" for part in ("free", "loose", "held"))
            nodes.append(grids[name].node("DequantizeLinear", node.output[0], real, proto))
            clamp(real, after[name], held, held)
            nodes.append(grids[name].node("QuantizeLinear", held, name, proto))
        elif name in after:
            node.output[0] = f"{name}/free"
            clamp(node.output[0], after[name], f"{name}/held", name)
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    proto.ir_version = max(proto.ir_version, 4)  # before 4, every initializer had to be an input
    return proto.SerializeToString()
