"""The audit's search for adversarial examples. Start at `one_radius.py` or `curve.py`."""
