"""ONNX graphs with several inputs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor, nn

from feint.errors import FeintError
from feint.models.functions import as_array
from feint.models.onnx import files, quantised
from feint.models.onnx.graph import Graph

#: The lengths to try for an axis that the graph leaves open.
_TRIAL_LENGTHS = (32, 224)
_NUMBERS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64)
Outputs = tuple[Tensor, ...]


def entries(proto: ModelProto) -> list[ValueInfoProto]:
    """The graph's inputs. An old exporter lists the weights among them."""
    weights = {item.name for item in proto.graph.initializer}
    return [item for item in proto.graph.input if item.name not in weights]


def _shape(entry: ValueInfoProto) -> list[int | None]:
    return [max(side.dim_value, 0) or None for side in entry.type.tensor_type.shape.dim]


def joined_columns(proto: ModelProto) -> tuple[ModelProto, list[str]]:
    """Trees with an input for each column of numbers, as a graph of rows; and the columns' names.

    Any other graph comes back as it is, with no names.
    """
    columns = entries(proto)
    kinds = [one.type.tensor_type.elem_type for one in columns]
    single = all(_shape(one)[1:] == [1] for one in columns) and {*kinds} <= {*_NUMBERS}
    if len(columns) < 2 or not single or not files.has_trees(proto):
        return proto, []
    proto, nodes, rows = copy.deepcopy(proto), [], "feint/rows"
    for at, (column, kind) in enumerate(zip(columns, kinds, strict=True)):
        readers = [node for node in proto.graph.node if column.name in node.input]
        if all(node.op_type == "Cast" and node.attribute[0].i in _NUMBERS[:2] for node in readers):
            kind = TensorProto.DOUBLE  # whole numbers that only become floats need no rounding
        place, picked = f"{rows}/{at}", f"{rows}/{at}/values"
        places = numpy_helper.from_array(np.array([at], np.int64))
        nodes += [
            helper.make_node("Constant", [], [place], value=places),
            helper.make_node("Gather", [rows, place], [picked], axis=1),
            helper.make_node("Cast", [picked], [column.name], to=kind),
        ]
    nodes += proto.graph.node
    kind = TensorProto.FLOAT if {*kinds} == {TensorProto.FLOAT} else TensorProto.DOUBLE
    del proto.graph.node[:], proto.graph.input[:]
    proto.graph.node.extend(nodes)
    proto.graph.input.append(helper.make_tensor_value_info(rows, kind, [None, len(columns)]))
    if not any(one.domain in ("", "ai.onnx") for one in proto.opset_import):
        proto.opset_import.append(helper.make_opsetid("", files.PLAIN_OPSET))
    return proto, [column.name for column in columns]


class _Inputs:
    """Brings a call's arguments to the names, types and batch size that the graph declares."""

    def __init__(self, proto: ModelProto) -> None:
        self.shapes = {one.name: _shape(one) for one in entries(proto)}
        kinds = (one.type.tensor_type.elem_type for one in entries(proto))
        self.dtypes = dict(
            zip(self.shapes, map(helper.tensor_dtype_to_np_dtype, kinds), strict=True)
        )
        self.batch = next((shape[0] for shape in self.shapes.values() if shape and shape[0]), None)

    def call(self, run: Callable[[dict[str, Tensor]], Outputs], args: Any, kwargs: Any) -> Any:
        given = dict(zip(self.shapes, args, strict=False)) | kwargs
        if lacking := [name for name in self.shapes if name not in given]:
            raise FeintError(
                f"The graph takes several inputs, and the data lacks {', '.join(lacking)}; give "
                "them all, and name those that may change with --perturb."
            )
        named = {name: self._fitted(name, torch.as_tensor(given[name])) for name in self.shapes}
        count = len(next(iter(named.values())))
        if self.batch is None:
            found = run(named)
        else:
            rows = (torch.arange(count + -count % self.batch) % count).split(self.batch)
            parts = (run({name: x[part] for name, x in named.items()}) for part in rows)
            found = tuple(torch.cat(output)[:count] for output in zip(*parts, strict=True))
        return found[0] if len(found) == 1 else found

    def _fitted(self, name: str, x: Tensor) -> Tensor:
        shape, dtype = self.shapes[name][1:], self.dtypes[name]
        x = x[:, None] if x.ndim == 1 and shape == [1] else x
        if x.ndim != len(shape) + 1 or any(
            n not in (None, m) for n, m in zip(shape, x.shape[1:], strict=True)
        ):
            raise ValueError(f"it takes {name} in the shape {shape}")
        if dtype.kind == "f" and x.is_floating_point():
            return x
        if x.is_floating_point() and x.frac().any():
            raise FeintError(f"The graph takes {name} as whole numbers; leave it out of --perturb.")
        return x.to(torch.from_numpy(np.empty(0, dtype)).dtype)

    def sample(self, length: int) -> dict[str, Tensor]:
        """Three rows of noise. Whole numbers may be positions in a table, so they are 0 or 1."""
        generator, found = np.random.default_rng(0), {}
        for name, dtype in self.dtypes.items():
            values = generator.random((3, *(n or length for n in self.shapes[name][1:])))
            found[name] = torch.tensor(
                (values if dtype.kind == "f" else values < 0.9).astype(dtype)
            )
        return found


class _InRuntime:
    """The graph as ONNX Runtime runs it."""

    def __init__(self, session: Any, inputs: _Inputs) -> None:
        self.session, self.inputs, self.input_names = session, inputs, list(inputs.shapes)
        self.results = files.score_names(session)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.inputs.call(self._run, args, kwargs)

    def _run(self, named: Mapping[str, Tensor]) -> Outputs:
        feeds = {name: as_array(x).astype(self.inputs.dtypes[name]) for name, x in named.items()}
        return tuple(
            torch.tensor([[*row.values()] for row in out] if isinstance(out, list) else out)
            for out in self.session.run(self.results, feeds)
        )


class GraphOfSeveral(Graph):
    """The graph rebuilt in PyTorch. It takes its inputs in order or by name."""

    def __init__(self, proto: ModelProto, results: list[str], inputs: _Inputs) -> None:
        first = next(iter(inputs.shapes))
        super().__init__(proto, first, results, None, inputs.shapes[first][1:])
        self.inputs, self.input_names = inputs, list(inputs.shapes)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.inputs.call(self._run, args, kwargs)

    def _run(self, named: Mapping[str, Tensor]) -> Outputs:
        return self._results(named[self.entry], named)


def load(proto: ModelProto, path: Path) -> tuple[nn.Module, str | None]:
    """The graph as a module, and why it has no gradients, if so."""
    session = files.open_session(proto, path)
    for one in entries(proto):
        if one.type.tensor_type.elem_type in (TensorProto.UNDEFINED, TensorProto.STRING):
            raise FeintError(
                f"{path} takes {one.name} as text or a sequence, but Feint gives a graph numbers; "
                "audit the model that it was exported from."
            )
    runtime = _InRuntime(session, inputs := _Inputs(proto))
    try:
        if quantised.is_quantised(proto):  # only its own runtime rounds as it does
            raise NotImplementedError("it is quantised and has several inputs")
        graph = GraphOfSeveral(proto, runtime.results, inputs)
        named, expected = _trial(runtime)
        floats = next(x for x in named.values() if x.is_floating_point())
        files.require_same(lambda _: graph(**named), floats, expected)
    except Exception as error:
        function = files.RuntimeOnly(runtime, proto)
        function.convert = as_array
        return function, files.obstacle(error, proto)
    return graph, None


def _trial(runtime: _InRuntime) -> tuple[dict[str, Tensor], Outputs]:
    """Inputs that the graph takes, and ONNX Runtime's outputs for them."""
    for length in _TRIAL_LENGTHS:
        named = runtime.inputs.sample(length)
        try:
            out = runtime(**named)
        except Exception:
            continue
        return named, out if isinstance(out, tuple) else (out,)
    raise ValueError("ONNX Runtime fails on trial inputs, so nothing can be checked against it")
