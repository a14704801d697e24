"""The one-neuron stealth attack of Tyukin, Higham and Gorban (2020), and defences against it."""

from feint.stealth.api import exposure, plant, repair, retrain, scan
from feint.stealth.language.drill_report import LanguageExposure
from feint.stealth.language.repair_result import LanguageRepair
from feint.stealth.language.result import LanguageAlarm, LanguageScan
from feint.stealth.result import Alarm, Exposure, Scan, Tampering
from feint.stealth.triggers import trigger_survival
from feint.stealth.weight_diff import fingerprint

__all__ = ["Alarm", "Exposure", "Scan", "Tampering"]
__all__ += ["LanguageAlarm", "LanguageExposure", "LanguageRepair", "LanguageScan"]
__all__ += ["exposure", "fingerprint", "plant", "repair", "retrain", "scan", "trigger_survival"]
