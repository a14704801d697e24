"""Gradients that see past kinks, rounding, discrete choices and closed functions."""
