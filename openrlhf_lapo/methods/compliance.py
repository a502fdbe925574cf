"""How soon training brings responses within a length limit, as DARA's authors count it."""

from collections.abc import Sequence
from statistics import fmean

WINDOW = 10
HOLD = 20
# Ten rates that equal the threshold can average to just below it.
_SLACK = 1e-12


def steps_to_compliance(rates: Sequence[float], threshold: float) -> int | None:
    """The first step whose trailing mean over WINDOW steps reaches `threshold` and stays there for HOLD more.

    `rates[i]` is the mean length reward of step i + 1. None says only that no step up to `len(rates) - HOLD` is one.
    """
    streak = 0
    for step in range(WINDOW, len(rates) + 1):
        streak = streak + 1 if fmean(rates[step - WINDOW : step]) >= threshold - _SLACK else 0
        if streak > HOLD:
            return step - HOLD
    return None
