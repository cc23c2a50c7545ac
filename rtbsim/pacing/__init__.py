"""Budget and cost controllers.

A pacer has an `interval` and `update(status)`, which returns a bid multiplier or a `Control`.
"""

from rtbsim.pacing.dual import Dual, ReturnOnSpend
from rtbsim.pacing.dual_descent import DualDescent
from rtbsim.pacing.goal import Goal
from rtbsim.pacing.model_predictive import ModelPredictive
from rtbsim.pacing.pid import PID
from rtbsim.pacing.recommended import Recommended
from rtbsim.pacing.smart import Smart
from rtbsim.pacing.status import Control, Status
from rtbsim.pacing.throttling import AsFastAsPossible, Throttle

__all__ = [
    "PID",
    "AsFastAsPossible",
    "Control",
    "Dual",
    "DualDescent",
    "Goal",
    "ModelPredictive",
    "Recommended",
    "ReturnOnSpend",
    "Smart",
    "Status",
    "Throttle",
]
