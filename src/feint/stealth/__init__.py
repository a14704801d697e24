"""The one-neuron stealth attack of Tyukin, Higham and Gorban (2020), and defences against it."""

from feint.stealth.comparing import fingerprint
from feint.stealth.exposing import exposure
from feint.stealth.planting import plant
from feint.stealth.repairing import repair
from feint.stealth.retraining import retrain
from feint.stealth.scanning import scan
from feint.stealth.triggers import trigger_survival

__all__ = ["exposure", "fingerprint", "plant", "repair", "retrain", "scan", "trigger_survival"]
