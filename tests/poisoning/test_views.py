"""The screen's linear algebra, against the plain way to compute each thing."""

import pytest
import torch

from feint.poisoning.views import Space, nearest


@pytest.mark.parametrize(("size", "count"), [(5, 5), (100, 3), (1000, 1), (1013, 20)])
def test_the_nearest_are_those_of_a_full_sort(size, count):
    generator = torch.Generator().manual_seed(size)
    queries, among = (torch.randn(n, 8, generator=generator).double() for n in (700, size))
    expected = torch.cdist(queries, among).argsort(1)[:, :count]
    assert torch.equal(nearest(queries, among, count).sort(1).values, expected.sort(1).values)


def test_an_input_is_not_its_own_neighbour_though_its_copy_is():
    places = torch.randn(300, 4, generator=torch.Generator().manual_seed(0)).repeat(2, 1)
    own = torch.arange(600)
    assert torch.equal(nearest(places, places, 1, own)[:, 0], (own + 300) % 600)


@pytest.fixture
def classes():
    torch.manual_seed(0)
    y, turn = torch.arange(900) % 3 * 2, torch.linalg.qr(torch.randn(400, 400)).Q
    return (torch.randn(900, 400) * 0.9 ** torch.arange(400)) @ turn + torch.randn(5, 400)[y], y


def test_whitened_products_are_those_of_the_inverse_covariance(classes):
    values, y = classes
    centred = (values - torch.stack([values[y == label].mean(0) for label in y])).double()
    covariance = centred.T @ centred / 900
    covariance += torch.eye(400) * covariance.trace() / 400 * (0.01 + 400 / 900)
    expected = centred[:50] @ torch.linalg.solve(covariance, centred[:50].T)
    z = Space(values, y).whitened(torch.arange(50)).double()
    torch.testing.assert_close(z @ z.T, expected, atol=0.01, rtol=0.001)


def test_the_leading_axes_are_those_of_a_full_decomposition(classes):
    values, y = classes
    left, sizes, _ = torch.linalg.svd(values - values.mean(0), full_matrices=False)
    found = Space(values, y).leading(8)
    torch.testing.assert_close(found.abs(), (left * sizes)[:, :8].abs(), atol=0.01, rtol=0)
