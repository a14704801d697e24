"""TorchScript, run one operator at a time so that the search can see its layers."""

from __future__ import annotations

import copy
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class _Step(NamedTuple):
    kind: str
    inputs: list[int]
    outputs: list[int]
    overload: str = "default"
    #: The names of the last inputs, which are passed by keyword.
    keywords: tuple[str, ...] = ()
    #: For a branch: each side's steps and results.
    blocks: tuple[tuple[list[_Step], list[int]], ...] = ()


_PLAIN: dict[str, Any] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::ListUnpack": lambda items: items,
    "prim::TupleUnpack": lambda items: items,
    "aten::len": len,
    "aten::__getitem__": lambda items, at: items[at],
}


class InterpretedScript(nn.Module):
    """A TorchScript module. While calls are being watched, its graph is run in Python instead."""

    def __init__(self, script: torch.jit.ScriptModule) -> None:
        super().__init__()
        self.script, self.constants, self.held = script, dict[int, Any](), dict[int, str]()
        #: Whether the graph can be run here and gives the script's own result; None until tried.
        self.faithful: bool | None = None
        try:
            with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
                graph = torch.jit.freeze(
                    copy.deepcopy(script).eval(), optimize_numerics=False
                ).graph
            self.entry = list(graph.inputs())[1].unique()
            self.steps, (self.result,) = self._read(graph)
        except Exception:
            self.faithful = False

    def _read(self, block: Any) -> tuple[list[_Step], list[int]]:
        steps = []
        for node in block.nodes():
            inputs, outputs = (
                [v.unique() for v in side] for side in (node.inputs(), node.outputs())
            )
            step = _Step(node.kind(), inputs, outputs)
            if step.kind == "prim::Constant":
                if isinstance(value := node.output().toIValue(), Tensor):
                    self.held[step.outputs[0]] = name = f"constant{step.outputs[0]}"
                    self.register_buffer(name, value.detach(), persistent=False)
                else:
                    self.constants[step.outputs[0]] = value
            elif step.kind == "prim::If":
                steps.append(step._replace(blocks=tuple(map(self._read, node.blocks()))))
            elif step.kind in _PLAIN:
                steps.append(step)
            else:
                schema = torch._C.parse_schema(node.schema())
                keywords = tuple(a.name for a in schema.arguments if a.kwarg_only)
                steps.append(
                    step._replace(overload=schema.overload_name or "default", keywords=keywords)
                )
        return steps, [value.unique() for value in block.outputs()]

    def _run(self, steps: list[_Step], values: dict[int, Any]) -> None:
        for step in steps:
            inputs, single = [values[at] for at in step.inputs], len(step.outputs) == 1
            if step.blocks:
                inner, results = step.blocks[0 if inputs[0] else 1]
                self._run(inner, values)
                out, single = [values[at] for at in results], False
            elif step.kind in _PLAIN:
                out, single = _PLAIN[step.kind](*inputs), not step.kind.endswith("Unpack")
            else:
                space, name = step.kind.split("::")
                operator = getattr(getattr(getattr(torch.ops, space), name), step.overload)
                split = len(inputs) - len(step.keywords)
                out = operator(
                    *inputs[:split], **dict(zip(step.keywords, inputs[split:], strict=True))
                )
            values.update(zip(step.outputs, [out] if single else out or (), strict=False))

    def _stepped(self, x: Tensor) -> Any:
        values = {self.entry: x, **self.constants}
        values.update((at, getattr(self, name)) for at, name in self.held.items())
        self._run(self.steps, values)
        return values[self.result]

    def forward(self, x: Tensor) -> Any:
        if torch.overrides.has_torch_function((x,)):
            return self._stepped(x) if self.faithful else self.script(x)
        if self.faithful is None:
            expected = self.script(x.clone())
            try:
                torch.testing.assert_close(self._stepped(x.clone()), expected, rtol=1e-3, atol=1e-4)
                self.faithful = True
            except Exception:
                self.faithful = False
        return self.script(x)
