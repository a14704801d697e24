"""A captured graph does what its model does, or there is none."""

import pytest
import torch
from small_models import Wrapped, convnet, digits, trained
from torch import nn

from feint.graph import ops
from feint.graph.capture import capture
from feint.models.load import load_model

X = digits()[0]


@pytest.mark.parametrize("form", ["module", "script", "export"])
@pytest.mark.parametrize("name", ["norm", "transformer"])
def test_the_graph_has_the_models_outputs_and_gradients_at_any_batch_size(name, form):
    net = model = trained(name)
    if form == "script":
        model = load_model(torch.jit.trace(net, X[:2], check_trace=False)).module
    elif form == "export":
        free = ({0: torch.export.Dim.AUTO},)
        model = torch.export.export(net, (X[:2],), dynamic_shapes=free).module()
    graph, x = capture(model, X[:4]), X[100:111].clone().requires_grad_()
    torch.testing.assert_close(graph(x), net(x), atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(m(x)[:, 0].sum(), x) for m in (graph, net))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    operators = [node.target for node in graph.graph.nodes if hasattr(node.target, "_schema")]
    assert not any(operator._schema.is_mutable for operator in operators)
    assert ops.LAYERS & set(map(ops.name_of, operators))
    if form != "script":
        assert dict(graph.named_parameters()).keys() == dict(net.named_parameters()).keys()


@pytest.mark.parametrize(
    "before",
    [
        lambda x: x / 255 if x.max() > 2 else x,
        lambda x: torch.tensor(x.numpy()),
        lambda x: x + len(x[x > 2]),
        lambda x: x + torch.rand_like(x),
        lambda x: x if len(x) < 5 else -x,
    ],
)
def test_there_is_no_graph_of_what_a_graph_cannot_show(before):
    x = torch.rand(4, 3, 12, 12)
    assert capture(Wrapped(convnet(), before), x) is None


def test_the_models_state_is_left_alone():
    net, x = Wrapped(nn.Linear(3, 2), lambda x: x.mul_(2)), torch.ones(2, 3).cumsum(1)
    graph = capture(net, x)
    torch.testing.assert_close(graph(x), net.model(2 * x))
    assert x[0].tolist() == [1, 2, 3]
