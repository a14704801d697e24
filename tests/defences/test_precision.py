"""Training in bfloat16 and channels-last, and the models that cannot take them."""

import pytest
import torch
from torch import nn

import feint
from feint import FeintError
from feint.defences.precision import MixedPrecision
from feint.models.model import Model

pytestmark = pytest.mark.skipif(
    not torch.cpu._is_avx512_bf16_supported(), reason="this processor has no bfloat16"
)


class Network(nn.Module):
    """Notes the precision and the layout of its maps, as (bfloat16, channels-last)."""

    def __init__(self, flatten):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 48, 3, padding=1), nn.Linear(48 * 16 * 16, 2)
        self.flatten, self.seen = flatten, []

    def forward(self, x):
        maps = self.conv(x).relu()
        self.seen.append((maps.dtype == torch.bfloat16, not maps.is_contiguous()))
        return self.head(self.flatten(maps))


@pytest.mark.parametrize(
    ("flatten", "mode"),
    [
        (lambda maps: maps.flatten(1), (True, True)),
        (lambda maps: maps.view(len(maps), -1), (True, False)),
        (lambda maps: torch.fft.ifft(torch.fft.fft(maps)).real.flatten(1), (False, False)),
    ],
)
def test_it_trains_in_the_quickest_way_that_the_model_takes(flatten, mode):
    torch.manual_seed(0)
    y = torch.arange(80) % 2
    x = 0.1 * torch.rand(80, 1, 16, 16)
    x[y == 0, :, :8] += 0.8
    x[y == 1, :, 8:] += 0.8
    found = feint.hardening(Network(flatten), (x, y), eps=0.05, epochs=4, audited=False)
    hard = found.kept.model
    assert hard.seen.count(mode) >= found.kept.course["step"]
    assert all(p.dtype == torch.float32 and p.is_contiguous() for p in hard.parameters())
    assert torch.equal(hard(x).argmax(1), y) and hard.seen[-1] == (False, False)


def test_a_fault_of_the_model_itself_is_raised():
    model = Model(Network(lambda maps: maps), torch.device("cpu"), torch.float32)
    with pytest.raises(FeintError, match="The model failed"):
        MixedPrecision(model, 2**20)(lambda: model(torch.rand(2, 1, 16, 16)))
