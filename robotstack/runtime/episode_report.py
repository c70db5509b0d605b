"""This module reports how a session's episode went. It adds up each step, so an hour fits in memory."""

from array import array
from collections import Counter
from dataclasses import replace

import numpy as np

from robotstack.core.cues import notify_soon
from robotstack.core.loop import Monitored, Outcome, Transition, judge
from robotstack.core.robot import RobotSpec, Step
from robotstack.runtime.policy_runner import describe_latency
from robotstack.runtime.supervisor import MARKS, Verdict

_LATE_RATE, _LATE_GAP = 0.98, 2.5  # of the nominal rate, and of its period


class EpisodeReport:
    """A session adds each step to the report as it is played, and then ends the report."""

    def __init__(self, spec: RobotSpec) -> None:
        self.verdict: Verdict | None = None
        """The key that the operator ended the episode with, if any."""
        self.stalled = self.lost_server = False
        """Whether a stall of the control process, or the failure of the policy's server, ended it."""
        self.alarms: tuple[str, ...] = ()
        """The policy's doubts about what it saw. They end the episode of a real robot, and of no other."""
        self.alarm_step: int | None = None
        self.raises_alarms = False
        """Whether its controller could have raised one."""
        self.gave_up = False
        """Whether the run's monitor raised an alarm with no retry left, which also stops a real robot."""
        self.latencies: tuple[float, ...] = ()
        """Seconds that each of a policy's predictions took to arrive."""
        self.task: str | None = None
        """The sentence in its observations."""
        self.deed: str | None = None
        """What was done, where the robot can tell."""
        self.outages = 0
        """How often it paused because a server failed. The rate and the worst gap leave those pauses out."""
        self.clamps = 0
        """Actions that were changed before they were applied."""
        self.clamped_by = Counter[str]()
        """How many steps each joint spent at each limit."""
        self.takeovers = self.operator_steps = 0
        """How often, and for how many steps, an operator acted in a policy's place."""
        self._spec, self._successes = spec, bytearray()
        self._summed = Step(np.zeros(0))
        self._last: Transition | None = None
        self._gaps = array("d")  # seconds between steps
        self._told: set[str] = set()
        self._quiet_until, self._paused_at = 0.0, -1  # steps

    def add(self, transition: Transition) -> None:
        step, last = transition.step, self._last
        self._successes.append(bool(step.success))
        reward = (self._summed.reward or 0.0) + (step.reward or 0.0)
        self._summed = replace(step, reward=reward, unstable=step.unstable or self._summed.unstable)
        # The wait for an operator or for a server is no late tick.
        if last and transition.observation is last.next_observation and last.index != self._paused_at:
            self._gaps.append(transition.observation.time - last.observation.time)
        if transition.intervention:
            self.operator_steps += 1
            self.takeovers += not (last and last.intervention)
        self._add_clamps(transition)
        self.task = transition.observation.task
        self._last = transition

    def note_outage(self) -> None:
        """Note that the step which is under way waits for a server."""
        self.outages, self._paused_at = self.outages + 1, len(self._successes)

    def end(self, held_steps: int, monitor: Monitored | None = None) -> None:
        """Work out the outcome and the timing. `held_steps` are those at which a policy had no action."""
        steps, rule, nominal = len(self._successes), self._spec.success_rule, self._spec.rate_hz
        self.held_steps = min(held_steps, steps)  # the action that a key cut off does not count
        success = rule.judge(list(map(bool, self._successes))) if rule else None
        summed = judge(self._spec, [self._summed], self.held_steps)
        self.outcome: Outcome = replace(summed, steps=steps, success=success, monitor=monitor)
        gaps = self._gaps if sum(self._gaps) > 0 else [1 / nominal]
        self.rate_hz, self.worst_gap = len(gaps) / sum(gaps), max(gaps)
        self.late = bool(self.rate_hz < _LATE_RATE * nominal or self.worst_gap > _LATE_GAP / nominal)
        self._last = None  # its frames would outlive the episode

    @property
    def marked(self) -> bool | None:
        """Return the success or failure that the operator's key gave the episode, if any."""
        return MARKS.get(self.verdict)

    @property
    def halted(self) -> bool:
        """Return whether an alarm ended the episode."""
        return self._spec.real_time and (bool(self.alarms) or self.gave_up)

    @property
    def halted_by(self) -> str:
        monitor = self.outcome.monitor
        return " ".join(self.alarms) or (monitor.alarms[-1].reason if monitor and monitor.alarms else "")

    @property
    def fault(self) -> str | None:
        """Return in words what ended the episode, if that was neither the operator nor its length."""
        if self.stalled:
            return "a stall of the control process (STALLED)"
        if self.lost_server:
            return "the loss of its server (INTERRUPTED)"
        return f"an alarm (ALARM: {self.halted_by})" if self.halted else None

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
            named = [f"{count} with {limit}" for limit, count in self.clamped_by.most_common(3)]
            text += f" ({', '.join(named)}{', and others' if len(self.clamped_by) > len(named) else ''})"
        text += f", {self.held_steps} held"
        if self.takeovers:
            text += f", take-overs: {self.takeovers} ({self.operator_steps} steps)"
        if self.latencies:
            text += f", {describe_latency(self.latencies)}"
        if self.outages:
            text += f", pauses for the server: {self.outages} (INTERRUPTED)"
        if self.alarms and not self.halted:
            text += f", a real robot would hold at step {self.alarm_step} (ALARM: {self.alarms[0]})"
        if outcome.monitor and (found := str(outcome.monitor)):
            text += f", {found}"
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
        return f"{text}; done: {self.deed}" if self.deed else text

    def _add_clamps(self, transition: Transition) -> None:
        """Count clamps, and say which joint meets which limit: each pair once, at most one a second."""
        spec, step, limits = self._spec, transition.step, []
        for index in np.flatnonzero(transition.action != step.action):
            name = spec.action_names[index]
            in_range = spec.action_low[index] <= transition.action[index] <= spec.action_high[index]
            limit = step.clamped_by.get(name, "robot's own" if in_range else "position")
            limits.append(f"{name} at the {limit} limit")
        self.clamps += bool(limits)
        self.clamped_by.update(limits)
        untold = [limit for limit in limits if limit not in self._told]
        if untold and spec.real_time and transition.index >= self._quiet_until:
            self._told.add(untold[0])
            self._quiet_until = transition.index + spec.rate_hz
            notify_soon(f"Clamped: {untold[0]}.")
