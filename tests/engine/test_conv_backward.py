import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from feint.engine import conv_backward


@given(
    stride=st.integers(1, 4),
    extra=st.tuples(st.integers(0, 4), st.integers(0, 4)),
    padding=st.tuples(st.integers(0, 4), st.integers(0, 4)),
    size=st.tuples(st.integers(8, 15), st.integers(8, 15)),
    channels=st.integers(1, 3),
)
def test_same_output_and_gradient_as_pytorch(stride, extra, padding, size, channels):
    kernel = max(2, stride + extra[0]), max(2, stride + extra[1])
    conv = nn.Conv2d(channels, 4, kernel, stride, padding).double().requires_grad_(False)
    assert conv_backward.suits(conv)
    x = torch.rand(100, channels, *size, dtype=torch.float64, requires_grad=True)
    expected, actual = conv(x), conv_backward.FastBackwardConv(conv)(x)
    assert type(actual.grad_fn) is not type(expected.grad_fn)
    push = torch.randn_like(expected)
    assert torch.equal(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, x, push) for out in (actual, expected)))
