"""This module plays a policy under its monitor, and backs off to try again after an alarm."""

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
from robotstack.monitor.way_back import Trail, WayBack

_SLOW_SPEED, _SLOW_SHARE = 1.0, 1 / 3  # radians a second, or of the robot's own limit, as in a reset
_BEHIND, _ARRIVED = 0.5, 0.15  # over the course's scale: how far an arm may be from its commands
_PAUSE, _PATIENCE = 0.3, 5.0  # seconds at both ends of the way back, and for an arm that does not follow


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
    real robot holds, and a simulator plays on.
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
        self._monitor = usable_monitor(monitor, spec, execution)
        super().__init__(predictor, cameras, spec, execution, watcher)
        self._forget_attempts()

    def _forget_attempts(self) -> None:
        self.monitored = Monitored() if self._monitor else None
        self.needs_help = False
        self._lookout = Watch(self._monitor) if self._monitor else None
        self._trail = Trail(self._monitor.course) if self._monitor else None
        self._watching = self._monitor is not None
        self._applied: list[np.ndarray] = []  # since the last tick
        self._way: _Retreat | None = None
        self._last_return = np.inf  # the tick of the trail at which the last retry began
        self._resumed = self._looks_at_the_end = self._stopped = False
        self._frames: dict[str, np.ndarray] = {}  # since the last tick
        self._step = 0

    def reset(self) -> None:
        super().reset()
        self._forget_attempts()

    def take_control(self, action: np.ndarray | None) -> None:
        super().take_control(action)
        if self._monitor and self._lookout and self.monitored:
            self._lookout.resume(None)
            self._trail, self._last_return = Trail(self._monitor.course, handed_over=True), np.inf
            self._way, self._applied, self._frames = None, [], {}
            self._watching, self.needs_help = self.monitored.done_step is None, False
            self._resumed = self._looks_at_the_end = self._stopped = False

    def note_applied(self, action: np.ndarray) -> None:
        super().note_applied(action)
        if self._watching and self._monitor:
            self._applied = [*self._applied, action][-self._monitor.settings.period :]

    def cameras(self, step: int) -> Collection[str]:
        """A simulator renders for the monitor only at the end, unless it is asked to `watch`."""
        own = super().cameras(step)
        if not (self._watching and self._monitor and not self._way and self._is_tick(step)):
            return own
        looks = self._spec.real_time or self._execution.watch or self._looks_at_the_end
        return {*own, *self._monitor.settings.cameras} if looks else own

    def act(self, observation: Observation, step: int) -> np.ndarray | None:
        self._step = step
        if self._stopped:
            return None
        if self._watching and not self._way:
            self._follow(observation, step)
        if len(observation.images) > len(self._cameras):  # sending frames to the policy would delay the tick
            own = {name: image for name, image in observation.images.items() if name in self._cameras}
            observation = replace(observation, images=own)
        if self._way:
            return self._back_off(self._way, observation, step)
        done = self._execution.retries is not None and self.monitored and self.monitored.done_step is not None
        # One more action stops a robot that takes speeds, and leaves a step in which to call an operator.
        self._stopped = bool(done) or (self.needs_help and self._spec.real_time)
        return self._hold(observation) if self._stopped else super().act(observation, step)

    def finish(self) -> None:
        """Time may run out at the demonstrations' end, before the robot has settled."""
        if self._watching and not self._way and self._lookout and self._lookout.at_the_end and self.monitored:
            self.monitored, self._watching = replace(self.monitored, done_step=self._step), False

    def _is_tick(self, step: int) -> bool:
        return self._monitor is not None and step % self._monitor.settings.period == 0

    def _follow(self, observation: Observation, step: int) -> None:
        assert self._monitor and self._lookout and self._trail and self.monitored
        cameras, watch = self._monitor.settings.cameras, self._lookout
        self._frames |= observation.images
        if not self._is_tick(step):
            return
        tick = watch.tick(observation.qpos, np.array(self._applied or [self._hold(observation)]))
        small = {name: thumbnail(image) for name, image in self._frames.items() if name in cameras}
        self._applied, self._frames = [], {}
        watch.look(small)
        if self._execution.retries:
            self._trail.add(tick)
        last = step + 2 * self._monitor.settings.period >= self._execution.episode_steps(self._spec) > step
        over, self._looks_at_the_end = self._looks_at_the_end, watch.finished or (last and watch.at_the_end)
        if over:
            watch.look_at_the_end(small)
        resumed, self._resumed = self._resumed, False
        if resumed and self._trail.lost_hold:  # on the way back, which then goes on as the same retry
            self._retreat(self._trail.way_back(self._last_return))
        elif alarm := watch.alarm(step):
            self._raise(alarm)
        elif over:
            self.monitored, self._watching = replace(self.monitored, done_step=step), False

    def _raise(self, alarm: Alarm) -> None:
        assert self._trail and self.monitored
        found = self.monitored = replace(self.monitored, alarms=(*self.monitored.alarms, alarm))
        # No retry mends a camera, and the robot would move blind.
        if found.retries >= (self._execution.retries or 0) or alarm.kind == "view":
            self._watching, self.needs_help = False, self._execution.retries is not None
            return
        self.monitored = replace(found, retries=found.retries + 1)
        # An unfinished task may have gone wrong at any stage, and one that fails twice began badly.
        way = self._trail.way_back(0 if alarm.kind == "unfinished" else np.inf)
        self._retreat(self._trail.way_back(way.tick) if way.tick == self._last_return else way)

    def _retreat(self, way: WayBack) -> None:
        assert self._monitor
        self._way, self._last_return = _Retreat(way, self._monitor, self._spec), way.tick
        self.start_afresh()
        self._next_query = None

    def _back_off(self, way: "_Retreat", observation: Observation, step: int) -> np.ndarray | None:
        assert self._lookout and self._trail and self._last_action is not None
        self._watch(observation, step)
        if self._halted:
            return None
        action = way.next_action(observation.qpos, self._last_action)
        if way.arrived:
            self._lookout.resume(self._trail.return_to(way.tick))
            self._resumed, self._looks_at_the_end = True, False
        elif way.stuck:
            self._watching, self.needs_help = False, True
        else:
            return action
        self._way = None
        self.start_afresh()
        return action


class _Retreat:
    """This plays a way back slowly, and waits for an arm that falls behind."""

    def __init__(self, way: WayBack, monitor: Monitor, spec: RobotSpec) -> None:
        course, self.tick = monitor.course, way.tick
        slow = _SLOW_SHARE * np.array(spec.max_speed) if spec.max_speed else _SLOW_SPEED
        fastest = np.minimum(course.speed / monitor.settings.period, slow / spec.rate_hz / course.scale)
        corners, pause = way.poses[[0, *range(len(way.poses)), -1]], _PAUSE * spec.rate_hz
        lasts = (np.abs(np.diff(corners, axis=0)) / fastest).max(1)  # steps
        lasts[[0, -1]] = pause
        times = np.append(0, lasts.cumsum())
        steps = np.arange(np.ceil(times[-1]) + 1)
        poses = np.column_stack([np.interp(steps, times, values) for values in corners.T])
        letting_go = (np.diff(course.hands * poses, axis=0, prepend=np.inf)[:, way.put_down] > 0).any(1)
        letting_go[-1] = True  # the policy, too, must find the arm where it is meant to be
        self._actions, self._allowed = poses * course.scale, np.where(letting_go, _ARRIVED, _BEHIND)
        self._arms, self._scale = course.hands == 0, course.scale
        # An arm sags under its weight, as it did in the demonstrations.
        self._sag = np.quantile(np.abs(course.readings), 0.9, axis=(0, 1)) if course.readings.size else None
        self._at, self._waited, self._patience = 0, 0, _PATIENCE * spec.rate_hz

    @property
    def arrived(self) -> bool:
        return self._at == len(self._actions) - 1

    @property
    def stuck(self) -> bool:
        return self._waited > self._patience

    def next_action(self, qpos: np.ndarray, applied: np.ndarray) -> np.ndarray:
        where, sag = (applied, 0.0) if self._sag is None else (qpos, self._sag)
        behind = np.abs(where - self._actions[self._at]) / self._scale - sag
        follows = behind[self._arms].max(initial=0) <= self._allowed[self._at + 1]
        self._at, self._waited = self._at + follows, 0 if follows else self._waited + 1
        return self._actions[self._at]
