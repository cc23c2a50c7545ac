"""Sources of bid requests, and the ground truth of how users respond to ads."""

from rtbsim.traffic.base import Traffic
from rtbsim.traffic.curve import Curve
from rtbsim.traffic.log_traffic import LogTraffic
from rtbsim.traffic.settings import Burst, Conversions, Delay, Drift, Floors, Outside, Users
from rtbsim.traffic.structure import Bots, Category, Nonlinearity, Segments
from rtbsim.traffic.synthetic import SyntheticTraffic

__all__ = [
    "Bots",
    "Burst",
    "Category",
    "Conversions",
    "Curve",
    "Delay",
    "Drift",
    "Floors",
    "LogTraffic",
    "Nonlinearity",
    "Outside",
    "Segments",
    "SyntheticTraffic",
    "Traffic",
    "Users",
]
