"""The one-neuron stealth attack of Tyukin, Higham and Gorban (2020), and defences against it."""

from feint.stealth.clamps import repair
from feint.stealth.exposure_by_layer import exposure
from feint.stealth.planter import plant
from feint.stealth.retraining import retrain
from feint.stealth.scanner import scan
from feint.stealth.triggers import trigger_survival
from feint.stealth.weight_diff import fingerprint

__all__ = ["exposure", "fingerprint", "plant", "repair", "retrain", "scan", "trigger_survival"]
