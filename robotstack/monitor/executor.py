"""This module plays a policy under its monitor, and backs off to try again after an alarm."""

from collections import deque
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from robotstack.core.chunks import ChunkExecutor, Execution, Predictor
from robotstack.core.loop import Alarm, Monitored
from robotstack.core.messages import RobotstackError
from robotstack.core.robot import Observation, RobotSpec
from robotstack.monitor.model import Monitor
from robotstack.monitor.views import thumbnail
from robotstack.monitor.watch import Watch
from robotstack.monitor.way_back import Retreat, Trail

_PAUSE = 4  # ticks after an alarm, in which the hands come to rest and show what they still hold


def usable_monitor(monitor: Monitor | None, spec: RobotSpec, execution: Execution) -> Monitor | None:
    """Return the monitor if it can watch this robot, and refuse retries that cannot be made."""
    if monitor and not monitor.can_watch(spec):  # a policy that reads no joints may meet other ones
        monitor = None
    if execution.retries is not None and monitor is None:
        raise RobotstackError(
            f"--retries needs a monitor, and this policy has none for {spec.name}. "
            "Give its run one with `robotstack monitor RUN`."
        )
    if execution.retries and not spec.absolute_actions:
        raise RobotstackError(
            f"{spec.name} takes no joint targets, so it cannot retrace its path. Leave out --retries, or "
            "give --retries 0 to stop at an alarm and when the task is done."
        )
    return monitor


class MonitoredExecutor(ChunkExecutor):
    """Without `retries`, the monitor's findings are only noted, and every action is the plain executor's.

    With them, the episode ends when the task is done. The way back is played a step at a time like any
    other action, so the guard, the stop keys and the cameras' alarms all apply to it. With no retry left, a
    real robot holds, and a simulator plays the attempt out.
    """

    def __init__(
        self,
        predictor: Predictor,
        cameras: Collection[str],
        spec: RobotSpec,
        execution: Execution,
        watcher: Predictor | None = None,
        monitor: Monitor | None = None,
    ) -> None:
        super().__init__(predictor, cameras, spec, execution, watcher)
        self._monitor = usable_monitor(monitor, spec, execution)
        self._attempts: _Attempts | None = None
        self._stopped, self._held_before = False, 0

    @property
    def monitored(self) -> Monitored | None:
        return self._attempts.found if self._attempts else None

    def reset(self) -> None:
        super().reset()
        self._attempts = _Attempts(self._monitor, self._spec, self._execution) if self._monitor else None
        self._stopped, self.needs_help, self._held_before = False, False, 0

    def take_control(self, action: np.ndarray | None) -> None:
        super().take_control(action)
        self._stopped = self.needs_help = False
        if self._attempts:
            self._attempts.take_over()

    def note_applied(self, action: np.ndarray) -> None:
        super().note_applied(action)
        if self._attempts:
            self._attempts.applied.append(action)

    def cameras(self, step: int) -> Collection[str]:
        return {*super().cameras(step), *(self._attempts.cameras(step) if self._attempts else ())}

    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        if self._stopped:
            return None
        if (attempts := self._attempts) is None:
            return super().act(observation, step)
        was_backing_off = attempts.backing_off
        # To wait for a slow policy is no failure, and no reason to move.
        waits = self.held_steps > self._held_before and not was_backing_off
        action = None if waits else attempts.step(observation, self._hold(observation), step)
        self._held_before = self.held_steps
        # Sending frames to a policy that fetches its own would delay the tick.
        own = {name: image for name, image in observation.images.items() if name in self._cameras}
        observation = replace(observation, images=own)
        if attempts.backing_off != was_backing_off:
            self.start_afresh()
        if action is not None:
            self._next_query = None
            if was_backing_off:
                self._watch(observation, step)
            return None if self._halted else action
        if was_backing_off:  # this observation lacks the policy's frames
            return self._hold(observation)
        self.needs_help = attempts.gave_up
        # One more action stops a robot that takes speeds, and leaves a step in which to call an operator.
        self._stopped = attempts.over(step)
        return self._hold(observation) if self._stopped else super().act(observation, step)

    def finish(self) -> None:
        if self._attempts:
            self._attempts.finish()


class _Attempts:
    """This watches one episode, and decides what follows an alarm."""

    def __init__(self, monitor: Monitor, spec: RobotSpec, execution: Execution) -> None:
        self._monitor, self._spec, self._execution = monitor, spec, execution
        self._period, self._watch = monitor.settings.period, Watch(monitor)
        self.found = Monitored()
        self._step = self._began = 0  # the latest step, and the attempt's first
        self._begin(Trail(monitor.course))

    def _begin(self, trail: Trail) -> None:
        self._trail, self._watching = trail, self.found.done_step is None
        self.applied = deque[np.ndarray](maxlen=self._period)
        self._frames: dict[str, np.ndarray] = {}  # since the last tick
        self._pause = 0  # ticks that are left of it
        self._retreat: Retreat | None = None
        self._last_return = np.inf  # the tick of the trail at which the last retry began
        self._looks_at_the_end = False

    def take_over(self) -> None:
        """An operator has moved the robot, so the way by which it came is unknown."""
        self._watch.resume(None)
        self._begin(Trail(self._monitor.course, handed_over=True))

    @property
    def backing_off(self) -> bool:
        return bool(self._pause or self._retreat)

    @property
    def gave_up(self) -> bool:
        return self._execution.retries is not None and not self._watching and self.found.done_step is None

    def over(self, step: int) -> bool:
        if self.gave_up:
            return self._spec.real_time or step >= self._began + self._spec.episode_steps
        return self._execution.retries is not None and not self._watching

    def cameras(self, step: int) -> Collection[str]:
        """A simulator renders for the monitor only at the end, unless it is asked to `watch`."""
        looks = self._spec.real_time or self._execution.watch or self._looks_at_the_end
        due = self._watching and not self.backing_off and step % self._period == 0
        return self._monitor.settings.cameras if looks and due else ()

    def step(self, observation: Observation, held: np.ndarray, step: int) -> np.ndarray | None:
        """Return the action of the way back, or None while the policy is to act."""
        self._step, ticks = step, step % self._period == 0
        if self._retreat and self._retreat.stuck:
            self._retreat, self._watching = None, False
        elif self._retreat and self._retreat.arrived and ticks:
            self._watch.resume(self._trail.return_to(self._retreat.tick))
            self._retreat, self._began = None, step
            self._tick(observation, held)
            # If it has lost an object on the way, the same retry leads further back.
            if self._trail.lost_hold and self._trail.way_back(self._last_return).tick < self._last_return:
                self._go_back(self._last_return)
        elif self._watching and not self._retreat:
            self._frames |= observation.images
            if ticks:
                self._follow(observation, held)
        if self._retreat:
            return self._retreat.next_action(observation.qpos, held)
        return held if self._pause else None

    def finish(self) -> None:
        """A rollout may be ended at the demonstrations' end, before the robot has settled."""
        if self._watching and not self.backing_off and self._watch.at_the_end:
            self.found, self._watching = replace(self.found, done_step=self._step), False

    def _tick(self, observation: Observation, held: np.ndarray) -> None:
        tick = self._watch.tick(observation.qpos, np.array(self.applied or [held]))
        if self._execution.retries:
            self._trail.add(tick)

    def _follow(self, observation: Observation, held: np.ndarray) -> None:
        self._tick(observation, held)
        watch, cameras, frames, self._frames = self._watch, self._monitor.settings.cameras, self._frames, {}
        if self._pause:
            self._pause -= 1
            if not self._pause:
                self._retry()
            return
        small = {name: thumbnail(image) for name, image in frames.items() if name in cameras}
        watch.look(small)
        left = self._execution.episode_steps(self._spec) - self._step
        over = self._looks_at_the_end
        self._looks_at_the_end = watch.finished or (watch.at_the_end and 0 < left <= 2 * self._period)
        if over:
            watch.look_at_the_end(small)
        if alarm := watch.alarm(self._step):
            self._raise(alarm)
        elif over:
            self.found, self._watching = replace(self.found, done_step=self._step), False

    def _raise(self, alarm: Alarm) -> None:
        # No retry mends a frozen camera, and the robot would move blind.
        again = self.found.retries < (self._execution.retries or 0) and alarm.kind != "frozen"
        self.found = Monitored((*self.found.alarms, alarm), None, self.found.retries + again)
        self._watching, self._pause, self._looks_at_the_end = again, _PAUSE * again, False

    def _retry(self) -> None:
        """An unfinished task may have gone wrong at any stage, and a stage that fails twice began badly."""
        if self.found.alarms[-1].kind == "unfinished":
            self._go_back(0)
        else:
            self._go_back(self._last_return if self._trail.way_back().tick == self._last_return else np.inf)

    def _go_back(self, before: float) -> None:
        way = self._trail.way_back(before)
        self._retreat, self._last_return = Retreat(way, self._monitor, self._spec), way.tick
