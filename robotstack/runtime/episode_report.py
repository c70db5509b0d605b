"""This module reports how a session's episode went. It adds up each step, so an hour fits in memory."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from robotstack.core.cues import notify_soon
from robotstack.core.loop import Outcome, Transition, judge
from robotstack.core.robot import RobotSpec, Step
from robotstack.runtime.policy_runner import describe_latency
from robotstack.runtime.supervisor import MARKS, Verdict

_LATE_RATE, _LATE_GAP = 0.98, 2.5  # of the nominal rate, and of its period
_CLAMPS_NAMED = 3


@dataclass(frozen=True)
class EpisodeReport:
    outcome: Outcome
    verdict: Verdict | None
    """The key that the operator ended the episode with, if any."""
    rate_hz: float
    worst_gap: float
    """The longest time between two steps, in seconds."""
    late: bool
    clamps: int
    """Actions that were changed before they were applied."""
    held_steps: int
    """Steps at which a policy had no action ready."""
    stalled: bool = False
    """Whether a stall of the control process ended it."""
    latencies: tuple[float, ...] = ()
    """Seconds that each of a policy's predictions took to arrive."""
    outages: int = 0
    """How often it was paused because a server failed. The rate and the worst gap leave those pauses out."""
    clamped_by: Mapping[str, int] = field(default_factory=dict)
    """How many steps each joint spent at each limit, the commonest first."""
    takeovers: int = 0
    operator_steps: int = 0
    """Steps at which an operator acted in a policy's place."""
    lost_server: bool = False
    """Whether the failure of the policy's server ended it."""
    alarms: tuple[str, ...] = ()
    """The policy's doubts about what it saw, if those ended it."""

    @property
    def marked(self) -> bool | None:
        """Return the success or failure that the operator's key gave the episode, if any."""
        return MARKS.get(self.verdict)

    @property
    def fault(self) -> str | None:
        """Return in words what ended the episode, if that was neither the operator nor its length."""
        if self.stalled:
            return "a stall of the control process (STALLED)"
        if self.lost_server:
            return "the loss of its server (INTERRUPTED)"
        return f"an alarm (ALARM: {' '.join(self.alarms)})" if self.alarms else None

    @property
    def cut_short(self) -> bool:
        """Return whether a fault or the operator's quitting ended the episode, so its outcome is unknown."""
        return self.fault is not None or self.verdict is Verdict.QUIT

    @property
    def flagged(self) -> bool:
        return self.late or self.fault is not None or self.outages > 0 or not self.outcome.fair

    def __str__(self) -> str:
        outcome = self.outcome
        text = f"{outcome.steps} steps at {self.rate_hz:.1f} Hz, worst gap {self.worst_gap * 1e3:.0f} ms"
        if self.late:
            text += " (LATE)"
        text += f", {self.clamps} clamped"
        if self.clamped_by:
            text += f" ({_commonest(self.clamped_by)})"
        text += f", {self.held_steps} held"
        if self.takeovers:
            text += f", take-overs: {self.takeovers} ({self.operator_steps} steps)"
        if self.latencies:
            text += f", {describe_latency(self.latencies)}"
        if self.outages:
            text += f", pauses for the server: {self.outages} (INTERRUPTED)"
        if self.fault:
            return f"{text}, ended by {self.fault}"
        if outcome.mostly_held:
            return f"{text} (MOSTLY HELD: the policy is too slow on this machine, so this is no test of it)"
        if outcome.unstable:
            return f"{text} (UNSTABLE: the simulator's physics blew up, so this is not scored)"
        if self.verdict is Verdict.QUIT:
            return f"{text}, ended by q"
        if (success := outcome.success if self.marked is None else self.marked) is not None:
            text += ", success" if success else ", failure"
        return text


class Tally:
    """This adds up steps, and says which joint meets which limit: each pair once, at most one a second."""

    def __init__(self, spec: RobotSpec) -> None:
        self._spec = spec
        self.steps = self.outages = 0
        self._flags = bytearray()
        self._summed: Step | None = None
        self._last: Transition | None = None
        self._gaps, self._seconds, self._worst_gap = 0, 0.0, 0.0
        self._clamps, self._clamped_by = 0, Counter[str]()
        self._told: set[str] = set()
        self._quiet_until = 0.0  # a step
        self._takeovers = self._operator_steps = 0
        self._paused_at: int | None = None

    def add(self, transition: Transition) -> None:
        step, last = transition.step, self._last
        self._flags.append(bool(step.success))
        before = self._summed or Step(step.action)
        reward = (before.reward or 0.0) + (step.reward or 0.0)
        self._summed = replace(step, reward=reward, unstable=step.unstable or before.unstable)
        # The wait for an operator or for a server is no late tick.
        if last and transition.observation is last.next_observation and last.index != self._paused_at:
            gap = transition.observation.time - last.observation.time
            self._gaps, self._seconds = self._gaps + 1, self._seconds + gap
            self._worst_gap = max(self._worst_gap, gap)
        if transition.intervention:
            self._operator_steps += 1
            self._takeovers += not (last and last.intervention)
        self._add_clamps(list(self._limits_met(transition)))
        self.steps, self._last = self.steps + 1, transition

    def note_outage(self) -> None:
        """The step that is under way waits for a server."""
        self.outages, self._paused_at = self.outages + 1, self.steps

    def report(self, held_steps: int, verdict: Verdict | None, stalled: bool) -> EpisodeReport:
        held = min(held_steps, self.steps)  # the action that a key cut off does not count
        rule, nominal = self._spec.success_rule, self._spec.rate_hz
        outcome = replace(
            judge(self._spec, [self._summed] if self._summed else [], held),
            steps=self.steps,
            success=rule.judge(list(map(bool, self._flags))) if rule else None,
        )
        rate, worst = (
            (self._gaps / self._seconds, self._worst_gap) if self._seconds > 0 else (nominal, 1 / nominal)
        )
        return EpisodeReport(
            outcome,
            verdict,
            float(rate),
            float(worst),
            late=bool(rate < _LATE_RATE * nominal or worst > _LATE_GAP / nominal),
            clamps=self._clamps,
            held_steps=held,
            stalled=stalled,
            outages=self.outages,
            clamped_by=dict(self._clamped_by.most_common()),
            takeovers=self._takeovers,
            operator_steps=self._operator_steps,
        )

    def _limits_met(self, transition: Transition) -> Iterator[str]:
        spec, step = self._spec, transition.step
        for index in np.flatnonzero(transition.action != step.action):
            name = spec.action_names[index]
            in_range = spec.action_low[index] <= transition.action[index] <= spec.action_high[index]
            limit = step.clamped_by.get(name, "robot's own" if in_range else "position")
            yield f"{name} at the {limit} limit"

    def _add_clamps(self, limits: list[str]) -> None:
        self._clamps += bool(limits)
        self._clamped_by.update(limits)
        untold = [limit for limit in limits if limit not in self._told]
        if untold and self._spec.real_time and self.steps >= self._quiet_until:
            self._told.add(untold[0])
            self._quiet_until = self.steps + self._spec.rate_hz
            notify_soon(f"Clamped: {untold[0]}.")


def _commonest(clamped_by: Mapping[str, int]) -> str:
    named = [f"{count} with {limit}" for limit, count in clamped_by.items()]
    return ", ".join(named[:_CLAMPS_NAMED]) + (", and others" if len(named) > _CLAMPS_NAMED else "")
