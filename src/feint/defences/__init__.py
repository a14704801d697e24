"""Ways to make a model harder to fool. `feint.harden` puts them together."""

from feint.defences.losses import adversarial_loss
from feint.defences.remedies import with_bottleneck
from feint.defences.vone import VOneBlock, with_vone

__all__ = ["VOneBlock", "adversarial_loss", "with_bottleneck", "with_vone"]
