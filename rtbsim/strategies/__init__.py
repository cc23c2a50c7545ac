"""Bidding strategies and ad selectors."""

from rtbsim.strategies.ad_selection import Epsilon, Greedy, Thompson
from rtbsim.strategies.base import PerAuction, PerClick, PerImpression, Strategy, Truthful
from rtbsim.strategies.formulas import ORTB, Linear
from rtbsim.strategies.manual import Logged, Manual
from rtbsim.strategies.requests import RequestBatch, Requests
from rtbsim.strategies.rlb import RLB
from rtbsim.strategies.shading import Shading
from rtbsim.strategies.target_cpa import TargetCPA

__all__ = [
    "ORTB",
    "RLB",
    "Epsilon",
    "Greedy",
    "Linear",
    "Logged",
    "Manual",
    "PerAuction",
    "PerClick",
    "PerImpression",
    "RequestBatch",
    "Requests",
    "Shading",
    "Strategy",
    "TargetCPA",
    "Thompson",
    "Truthful",
]
