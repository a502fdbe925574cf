"""Three claims about the methods, tested on differences that are paired by training seed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from openrlhf_lapo.methods.compliance import HOLD, WINDOW
from openrlhf_lapo.reports.study import Result, Spread, Study
from openrlhf_lapo.reports.verdict import Answer, Conclusion

Finding = Literal["holds", "fails", "not settled by these seeds"]
_UNSETTLED: Finding = "not settled by these seeds"
_COUNTED: dict[Finding | None, tuple[str, str]] = {
    "holds": ("holds", "hold"),
    "fails": ("fails", "fail"),
    _UNSETTLED: (f"is {_UNSETTLED}", f"are {_UNSETTLED}"),
    None: ("was not tested", "were not tested"),
}
_ACCURACY_MARGIN = 2
_LENGTH_MARGIN = 0.1
# In points or steps. Without it, no number of seeds could settle a claim whose true difference is 0.
_LEAST_GAIN = 1
# Of the difference of two whole numbers. Without it, seeds that agree by chance would give an interval of no width.
_ROUNDING_VARIANCE = 1 / 6


@dataclass(frozen=True)
class Contrast:
    """One entry against its rival."""

    entry: str
    against: str
    verdict: Finding
    differences: dict[str, Spread] = field(default_factory=dict)
    """The entry's figure minus the rival's."""
    remark: str = ""


@dataclass(frozen=True)
class Claim:
    text: str
    needs: str
    rule: str
    checks: list[Contrast]

    @property
    def verdict(self) -> Finding | None:
        """One failure is enough to fail, and it holds only if every check does. None if it was not tested."""
        found = {check.verdict for check in self.checks}
        return _finding(holds=found == {"holds"}, fails="fails" in found) if found else None


def check_claims(study: Study) -> list[Claim]:
    published = [result for result in _with_accuracy(study.of("lapo_i")) if not result.trainings[0].self_declares]
    additive = _with_accuracy(study.of("additive"))
    return [
        Claim(
            "LAPO-I is shorter than Acc-Only at equal accuracy",
            "lapo_i and acc_only",
            f"It holds if the intervals show fewer tokens and at most {_ACCURACY_MARGIN} points less accuracy, and "
            "fails if they rule out either.",
            [_shorter(ours, rival) for ours in published for rival in _with_accuracy(study.of("acc_only"))],
        ),
        Claim(
            "DARA reaches length compliance in fewer steps than GDPO",
            "gdpo, and dara_sym or dara_asym with the same channel weights",
            "It holds if the interval lies below 0. Otherwise it fails if the interval rules out a gain of "
            f"{_LEAST_GAIN} step.",
            [
                _sooner(ours, rival)
                for ours in study.of("dara_sym", "dara_asym")
                for rival in study.of("gdpo")
                if _channel_weights(ours) == _channel_weights(rival)
            ],
        ),
        Claim(
            "GR3 keeps more accuracy than the additive penalty at equal length",
            "gr3 and additive",
            "It holds if the interval for accuracy lies above 0. Otherwise it fails if the interval rules out a gain "
            f"of {_LEAST_GAIN} point. The rival is interpolated "
            "between the additive entries on either side in length, or else is the nearest. If that is more than "
            f"{_LENGTH_MARGIN:.0%} away, one side has to be both shorter and more accurate.",
            [_more_accurate(ours, additive) for ours in _with_accuracy(study.of("gr3")) if additive],
        ),
    ]


def _channel_weights(result: Result) -> dict[str, float]:
    """A heavier length channel makes any method comply sooner, so rivals need the same weights."""
    settings = result.trainings[0].settings
    return {key: weight for key, weight in settings.items() if key.startswith("method.weights.") and weight != 1}


def _with_accuracy(results: Sequence[Result]) -> list[Result]:
    return [result for result in results if result["pass1"].mean is not None]


def sum_up(study: Study, claims: Sequence[Claim]) -> Conclusion:
    details = []
    for claim in claims:
        held = sum(check.verdict == "holds" for check in claim.checks)
        partly = f" (it holds in {held} of {len(claim.checks)} tests)" if 0 < held < len(claim.checks) else ""
        details.append(f"{claim.text}: {claim.verdict or f'not tested, since it needs {claim.needs}'}{partly}.")
    if len(study.seeds) == 1:
        details.append("One seed gives no interval, so it settles no claim.")
    details.append(
        "This is not a reproduction of any paper. The report's files quote the DARA and GR3 papers' figures, and list "
        "where their set-ups differ from this one."
    )
    found = [claim.verdict for claim in claims]
    counts = [
        f"{count} {one if count == 1 else several}"
        for finding, (one, several) in _COUNTED.items()
        if (count := found.count(finding))
    ]
    tested = set(found) - {None}
    answer: Answer = "no" if "fails" in tested else "yes" if tested == {"holds"} else "incomplete"
    return Conclusion(
        "Do the claims hold in this comparison?", answer, f"Of {len(claims)} claims, {', '.join(counts)}.", details
    )


def _finding(*, holds: bool, fails: bool) -> Finding:
    return "fails" if fails else "holds" if holds else _UNSETTLED


def _ends(difference: Spread) -> tuple[float, float]:
    return difference.interval or (-math.inf, math.inf)


def _differences(ours: Result, rivals: Mapping[Result, float]) -> dict[str, Spread]:
    """Against a weighted mean of the rivals, seed by seed."""
    differences = {}
    for key in ("pass1", "tokens"):
        theirs = np.dot(list(rivals.values()), np.array([rival[key].by_seed for rival in rivals]))
        differences[key] = Spread.of((np.array(ours[key].by_seed) - theirs).round(10).tolist())
    return differences


def _shorter(ours: Result, rival: Result) -> Contrast:
    differences = _differences(ours, {rival: 1})
    (worst, best), (shortest, longest) = _ends(differences["pass1"]), _ends(differences["tokens"])
    verdict = _finding(
        holds=longest < 0 and worst >= -_ACCURACY_MARGIN, fails=shortest >= 0 or best < -_ACCURACY_MARGIN
    )
    return Contrast(ours.label, rival.label, verdict, differences)


def _sooner(ours: Result, rival: Result) -> Contrast:
    new, old = ours.compliance, rival.compliance
    if not new or not old:
        remark = f"compliance needs `exceed` logged for {WINDOW + HOLD} steps or more"
        return Contrast(ours.label, rival.label, _UNSETTLED, remark=remark)
    # One horizon for both sides, or the shorter run would look sooner. A capped difference keeps its sign or is 0.
    horizon = min(*new.horizons, *old.horizons)
    capped = [side.capped(horizon) for side in (new, old)]
    difference = Spread.of(np.subtract(capped[0], capped[1]).tolist(), _ROUNDING_VARIANCE)
    late = [steps.count(horizon) for steps in capped]
    remark = ""
    if any(late):
        remark = (
            f"{late[0]} and {late[1]} of their {len(capped[0])} seeds had not complied before step {horizon} and count "
            "as that step, so the true difference is unknown"
        )
    elif {*capped[0], *capped[1]} == {WINDOW}:
        remark = "both comply from the first step that can count, so the limit tests nothing"
    low, high = _ends(difference)
    # A censored difference may hide a gain of any size.
    fails = low > 0 or (not remark and low > -_LEAST_GAIN and high >= 0)
    return Contrast(ours.label, rival.label, _finding(holds=high < 0, fails=fails), {"steps": difference}, remark)


def _length(result: Result) -> float:
    return result["tokens"].mean or 0


def _more_accurate(ours: Result, additive: Sequence[Result]) -> Contrast:
    length = _length(ours)
    nearest = min(additive, key=lambda rival: abs(_length(rival) - length))
    near = abs(_length(nearest) - length) <= _LENGTH_MARGIN * length
    below = max((rival for rival in additive if _length(rival) <= length), key=_length, default=None)
    above = min((rival for rival in additive if _length(rival) >= length), key=_length, default=None)
    rivals, remark = {nearest: 1.0}, ""
    if below and above and _length(below) < _length(above):
        share = (length - _length(below)) / (_length(above) - _length(below))
        rivals = {below: 1 - share, above: share}
        remark = f"interpolated at {length:.1f} tokens, between {_length(below):.1f} and {_length(above):.1f}"
        remark += "" if near else f"; both are over {_LENGTH_MARGIN:.0%} away, and a straight line may flatter GR3"
    differences = _differences(ours, rivals)
    (worst, best), (shortest, longest) = _ends(differences["pass1"]), _ends(differences["tokens"])
    if near or len(rivals) > 1:
        verdict = _finding(holds=worst > 0, fails=worst <= 0 and best < _LEAST_GAIN)
    else:
        verdict = _finding(holds=worst > 0 > longest, fails=best < 0 < shortest)
        remark = f"the lengths are not comparable ({length:.1f} and {_length(nearest):.1f} tokens)"
        if verdict == _UNSETTLED:
            remark += "; add an additive entry nearer in length"
        else:
            remark += f", but {(ours if verdict == 'holds' else nearest).label} is both shorter and more accurate"
    return Contrast(ours.label, " and ".join(rival.label for rival in rivals), verdict, differences, remark)
