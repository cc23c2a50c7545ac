"""`Recommended`: `IV` or `EU` on the features and on nonlinear terms that score tests select."""

from rtbsim.models.recommended.model import Recommended

__all__ = ["Recommended"]
