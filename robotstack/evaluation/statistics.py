"""This module scores episodes, and gives each score its 95% interval."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean, pstdev, stdev

from robotstack.core.loop import Outcome

Interval = tuple[float, float]
_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class AlarmCounts:
    episodes: int
    """The scored episodes whose alarms are known. An earlier release stored none."""
    raised: int
    """Episodes with an alarm."""
    reasons: dict[str, int]
    """Episodes with each reason, the commonest first. One episode can have several."""
    silent_failures: int | None
    """Episodes that failed with no alarm. None in a task that cannot tell failure."""
    before_contact: int | None
    """Episodes whose alarm came before the robot touched a person. None where no person is shown."""

    def __str__(self) -> str:
        text = f"camera alarms in {self.raised} of {self.episodes}"
        if self.before_contact is not None:
            text += f", {self.before_contact} before contact"
        if self.silent_failures is not None:
            text += f", {self.silent_failures} failed with none"
        return text


@dataclass(frozen=True)
class MonitorCounts:
    """These count episodes, of those that a monitor watched."""

    episodes: int
    alarmed: int
    kinds: dict[str, int]
    """Episodes with each kind of alarm, the commonest first."""
    done: int
    retried: int
    silent_failures: int | None
    """Those that failed with no alarm. This and the next two are None in a task that cannot tell failure."""
    alarmed_successes: int | None
    """Those that succeeded after an alarm: by a retry, or because the alarm was false."""
    failed_though_done: int | None

    def __str__(self) -> str:
        kinds = ", ".join(f"{kind} {count}" for kind, count in self.kinds.items())
        text = f"alarms in {self.alarmed} of {self.episodes}" + (f" ({kinds})" if kinds else "")
        text += f", {self.retried} retried" if self.retried else ""
        if self.silent_failures is None:
            return f"{text}; {self.done} done"
        text += f", {self.alarmed_successes} of which succeeded" if self.alarmed else ""
        text += f"; {self.silent_failures} failed with none; {self.done} done"
        return text + (f", {self.failed_though_done} of which failed" if self.done else "")


@dataclass(frozen=True)
class Score:
    """None stands for what the task does not define."""

    episodes: int
    """The episodes that are scored, which leaves out the unstable ones."""
    successes: int | None
    rate: float | None
    """The success rate from 0 to 1, under the protocol's own success rule."""
    ci95: Interval | None
    strict_successes: int | None
    strict_rate: float | None
    mean_return: float | None
    return_ci95: Interval | None
    unstable: int = 0
    """Episodes in which the physics blew up. They are neither successes nor failures."""
    held_share: float = 0.0
    """The fraction of steps at which the policy had no action ready."""
    alarms: AlarmCounts | None = None
    """None for a policy that can raise none."""
    monitor: MonitorCounts | None = None
    """None for a run without a monitor."""

    @property
    def value(self) -> float:
        """This picks a checkpoint: it is the success rate or, in a task without one, the mean return.

        Unstable episodes earn nothing here, or a policy that wrecks its hard episodes would come first.
        """
        value = self.mean_return if self.rate is None else self.rate
        if value and self.unstable:
            return value * self.episodes / (self.episodes + self.unstable)
        return value or 0.0

    def __str__(self) -> str:
        if self.rate is not None and self.ci95:
            interval = "{:.0%} to {:.0%}".format(*self.ci95)
            text = f"{self.successes}/{self.episodes} = {self.rate:.0%} (95% interval {interval})"
        elif self.mean_return is not None:
            text = f"mean return {self.mean_return:.1f} over {self.episodes} episodes"
        else:
            text = f"{self.episodes} episodes, and no score"
        if self.strict_successes is not None:
            text += f", {self.strict_successes} strictly"
        if self.unstable:
            text += f"; {self.unstable} unstable, counted apart"
        if self.held_share:
            text += f"; {self.held_share:.1%} of steps held"
        if self.alarms:
            text += f"; {self.alarms}"
        return text


def wilson_interval(successes: int, episodes: int) -> Interval:
    return _wilson(successes / episodes, episodes)


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Return Student's interval of the mean, or None for a single value."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    half = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - half, fmean(values) + half


def paired_interval(differences: Sequence[float]) -> Interval:
    """Return that of the mean of differences between successes, which lie from -1 to 1.

    One more pair that each side wins keeps it from shrinking to a point where the two always agree. For
    single episodes, that is the interval of Bonett and Price (2012).
    """
    padded = [*differences, -1.0, 1.0]
    half = _Z * pstdev(padded) / math.sqrt(len(padded))
    return max(fmean(padded) - half, -1.0), min(fmean(padded) + half, 1.0)


def score(outcomes: Sequence[Outcome]) -> Score:
    unstable = [outcome for outcome in outcomes if outcome.unstable]
    outcomes = [outcome for outcome in outcomes if not outcome.unstable]
    count, steps = len(outcomes), sum(outcome.steps for outcome in outcomes)
    successes = _total([outcome.success for outcome in outcomes])
    strict = _total([outcome.strict_success for outcome in outcomes])
    returns = [outcome.total_reward for outcome in outcomes if outcome.total_reward is not None]
    if len(returns) < count:  # some were ended early
        returns = []
    return Score(
        episodes=count,
        successes=successes,
        rate=None if successes is None else successes / count,
        ci95=None if successes is None else wilson_interval(successes, count),
        strict_successes=strict,
        strict_rate=None if strict is None else strict / count,
        mean_return=fmean(returns) if returns else None,
        return_ci95=mean_interval(returns),
        unstable=len(unstable),
        held_share=sum(outcome.held_steps for outcome in outcomes) / steps if steps else 0.0,
        alarms=_count_alarms([outcome for outcome in outcomes if outcome.alarms is not None]),
        monitor=_count_findings(outcomes),
    )


def _count_findings(outcomes: Sequence[Outcome]) -> MonitorCounts | None:
    watched = [(one.success, one.monitor) for one in outcomes if one.monitor]
    if not watched:
        return None
    kinds = Counter(kind for _, own in watched for kind in dict.fromkeys(alarm.kind for alarm in own.alarms))
    judged = all(success is not None for success, _ in watched)
    alarmed = [success for success, own in watched if own.alarms]
    done = [success for success, own in watched if own.done_step is not None]
    silent = [success for success, own in watched if not own.alarms]
    return MonitorCounts(
        episodes=len(watched),
        alarmed=len(alarmed),
        kinds=dict(kinds.most_common()),
        done=len(done),
        retried=sum(bool(own.retries) for _, own in watched),
        silent_failures=silent.count(False) if judged else None,
        alarmed_successes=alarmed.count(True) if judged else None,
        failed_though_done=done.count(False) if judged else None,
    )


def _count_alarms(outcomes: Sequence[Outcome]) -> AlarmCounts | None:
    if not outcomes:
        return None
    reasons = Counter(reason for one in outcomes for reason in dict.fromkeys(map(_reason, one.alarms or ())))
    silent = [None if one.success is None else not (one.success or one.alarms) for one in outcomes]
    return AlarmCounts(
        episodes=len(outcomes),
        raised=sum(bool(outcome.alarms) for outcome in outcomes),
        reasons=dict(reasons.most_common()),
        silent_failures=_total(silent),
        before_contact=_total([outcome.alarm_before_contact for outcome in outcomes]),
    )


def _reason(alarm: str) -> str:
    """Return an alarm's cause, without the advice after it or the numbers that differ by frame."""
    cause = re.split(r"[.:](?:\s|$)", alarm, maxsplit=1)[0]
    return re.sub(r"(?<![\w.-])\d+(\.\d+)?\b", "N", cause)


def pooled_score(by_start: Sequence[Sequence[Outcome]]) -> Score:
    """Score several conditions that share initial states, with intervals that are clustered by those.

    A hard state is hard in every condition, so its episodes count for less the more they agree.
    """
    found = score([outcome for own in by_start for outcome in own])
    groups = [stable for own in by_start if (stable := [one for one in own if not one.unstable])]
    if found.episodes == len(groups):
        return found
    interval = returns = None
    if found.rate is not None:
        half = _clustered_half_width([[float(bool(one.success)) for one in own] for own in groups])
        # As many independent episodes as would give that width.
        effective = found.rate * (1 - found.rate) * (_Z / half) ** 2 if half else 0
        interval = _wilson(found.rate, min(max(effective, len(groups)), found.episodes))
    if found.mean_return is not None and len(groups) > 1:
        half = _clustered_half_width([[one.total_reward or 0.0 for one in own] for own in groups])
        returns = found.mean_return - half, found.mean_return + half
    return replace(found, ci95=interval, return_ci95=returns)


def _clustered_half_width(groups: Sequence[Sequence[float]]) -> float:
    values = [value for own in groups for value in own]
    mean = fmean(values)
    interval = mean_interval([(sum(own) - mean * len(own)) * len(groups) / len(values) for own in groups])
    return (interval[1] - interval[0]) / 2 if interval else 0.0


def _wilson(rate: float, count: float) -> Interval:
    pull = _Z**2 / count
    half = math.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
    low, high = ((rate + pull / 2 + side) / (1 + pull) for side in (-half, half))
    return low if rate > 0 else 0.0, high if rate < 1 else 1.0


def _total(flags: Sequence[bool | None]) -> int | None:
    return flags.count(True) if flags and None not in flags else None
