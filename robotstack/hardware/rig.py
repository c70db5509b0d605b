"""This module makes an ALOHA rig a Robot."""

from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from robotstack.core.aloha import joint_names
from robotstack.core.loop import Controller
from robotstack.core.messages import RobotstackError
from robotstack.core.process import signals_deferred
from robotstack.core.robot import Calibration, Observation, Robot, RobotSpec, Step
from robotstack.core.takeover import Operator
from robotstack.hardware.arm import GRIPPER, ArmGroup, ArmState
from robotstack.hardware.capture import Cameras
from robotstack.hardware.clock import rig_clock
from robotstack.hardware.config import RigConfig
from robotstack.hardware.frame_ring import RingHandle
from robotstack.hardware.guard import Guard
from robotstack.hardware.leaders import LeaderArms, LeaderOperator, Leaders
from robotstack.hardware.pacing import Rejoin, SupervisedTicker

_GRIPPING = 0.1
"""A horn that stays this many radians more open than its goal has something between its fingers."""
_SETTLED = 0.05  # rad/s
_SETTLE_SECONDS = 1.0
_DETOUR_SECONDS = 10.0


class Rig(Robot):
    """Opening moves nothing. Torque comes on with the first motion, and goes off only in `park`.

    Holding takes no code: a motor keeps its last goal, so the arms hold however this process ends.
    """

    def __init__(self, config: RigConfig) -> None:
        self.config = config
        self.clock = rig_clock(config)
        self.start_action = np.tile([*config.start, config.start_gripper], len(config.sides))
        """Where `reset` ends."""
        self._guard = Guard(config)
        self.spec = _spec(config, self._guard)
        self._ticker = SupervisedTicker(config.rate_hz, self.clock)
        self._leaders: Leaders | None = None
        self._rejoin = Rejoin.of_arms(config)
        self._engaged = self._closed = False
        self._measured_at = self._commanded_at = -np.inf
        with ExitStack() as stack:
            self._followers = stack.enter_context(closing(ArmGroup("follower", config, self.clock)))
            self.grippers = self._followers.grippers
            self.cameras = stack.enter_context(closing(Cameras(config.cameras, self.clock)))
            self._stack = stack.pop_all()

    def reset(self, seed: int | None = None) -> None:
        self.cameras.watched.clear()
        self._engaged = False  # so that modes are checked again, and an overloaded gripper restarts
        self._engage()
        start = self._followers.to_angles(self.start_action)
        gripping = self._measure().position[:, GRIPPER] > self._guard.goal[:, GRIPPER] + _GRIPPING
        # A gripper lets go of what it holds only at the start pose, and then closes again.
        if gripping.any():
            for horns in (self._guard.goal, self._guard.high):
                waypoint = start.copy()
                waypoint[gripping, GRIPPER] = horns[gripping, GRIPPER]
                self._travel(waypoint)
        self._travel(start)
        self._set_scene(seed)
        self.cameras.wait_for_frames_after(self.clock.now())
        self._ticker.restart()

    def observe(self, cameras: Collection[str] = ()) -> Observation:
        self.spec.check_cameras(cameras)
        position, velocity, effort = self._measure()
        qpos, qvel = position.copy(), velocity.copy()
        for arm, gripper in enumerate(self._followers.grippers):
            qpos[arm, GRIPPER] = gripper.opening(position[arm, GRIPPER])
            qvel[arm, GRIPPER] = gripper.opening_speed(position[arm, GRIPPER], velocity[arm, GRIPPER])
        frames = self.cameras.latest(cameras)
        return Observation(
            qpos=qpos.ravel(),
            images={name: frame.image for name, frame in frames.items()},
            time=self._measured_at,
            image_times={name: frame.time for name, frame in frames.items()},
            qvel=qvel.ravel(),
            effort=effort.flatten(),
        )

    def act(self, action: ArrayLike) -> Step:
        requested = self.spec.checked_action(action)
        self._engage()
        target = self._followers.to_angles(requested)
        goal = self._tick(target)
        # What passed unchanged is returned exactly, rather than through the linkage and back.
        in_range = requested.clip(self.spec.action_low, self.spec.action_high)
        applied = np.where((goal == target).ravel(), in_range, self._followers.to_action(goal))
        clamped = np.flatnonzero(applied != requested)
        # Where the guard changed nothing, the target was changed before it got there.
        rules, before = self._guard.limited_by.ravel(), "slow speed" if self._rejoin.active else "position"
        return Step(applied, clamped_by={self.spec.action_names[i]: rules[i] or before for i in clamped})

    def leaders(self) -> Leaders:
        """Connect to the leaders, once. Call it before `reset`, so that a fault shows before any motion."""
        self._require_open()
        if not self.config.named("leader"):
            raise RobotstackError(
                "This rig has no leader arms, so nobody can teleoperate or take over. Add them to its file, "
                "choose another operator, or leave out --takeover."
            )
        if self._leaders is None:
            self._leaders = Leaders(self.config, self.clock, self._ticker)
            self._stack.callback(self._leaders.close)
        return self._leaders

    def teleoperator(self) -> Controller:
        return LeaderArms(self.leaders(), self.start_action, self._stand_by)

    def operator(self) -> Operator:
        return LeaderOperator(self, self.leaders(), self.hold)

    def supervise(self, check: Callable[[float], None]) -> None:
        self._ticker.check = check

    def shared_frames(self, cameras: Collection[str]) -> dict[str, RingHandle]:
        return {name: self.cameras.rings[name] for name in cameras}

    def watch_cameras(self, cameras: Collection[str]) -> None:
        self.cameras.watched.update(cameras)

    def hold(self) -> np.ndarray:
        """Have the followers hold where they are. Returns the action that keeps them there."""
        self._engage()
        return self._followers.to_action(self._guard.goal)

    def move_to(self, action: ArrayLike) -> None:
        """Take the followers there slowly, through the guard. It is an error if the guard bars the way."""
        target = self._followers.to_angles(self.spec.checked_action(action))
        self._engage()
        self._travel(target)

    def park(self) -> None:
        """Take the followers, and the leaders if they are open, slowly to rest, and release them."""
        self._engage()
        for target in self._followers.way_to_rest(self._guard.goal):
            self._travel(target)
        self._engaged = False
        self._followers.release_at_rest()
        if self._leaders:
            self._leaders.park()

    def close(self) -> None:
        """Every arm holds where it is, released leaders too."""
        self._closed = True
        with signals_deferred():
            self._stack.close()

    def _set_scene(self, seed: int | None) -> None:
        """Set the scene, at the start pose and before the first frames. At a real rig, a person does."""

    def _stand_by(self) -> None:
        self._ticker.stand_by()
        self.observe()  # stops at a fault

    def _require_open(self) -> None:
        if self._closed:
            raise RobotstackError("The rig has been closed. Open it again.")

    def _engage(self) -> None:
        self._require_open()
        if not self._engaged:
            self._guard.start(self._followers.engage())
            self._engaged = True
            self._measured_at = self._commanded_at = -np.inf
            self._ticker.begin_motion()
            self._ticker.restart()

    def _measure(self) -> ArmState:
        """Every bus is asked before any is waited for."""
        self._require_open()
        self._followers.request()
        if self._leaders:
            self._leaders.request()
        try:
            self._measured = self._followers.collect()
        except RobotstackError:
            self._engaged = False  # so that a program which goes on has the motors checked again first
            raise
        if self.clock.now() == self._measured_at:  # a lockstep clock stands still at times
            self.clock.sleep(1e-6)
        self._measured_at = self.clock.now()
        if self._leaders:
            self._leaders.collect()
        return self._measured

    def _tick(self, target: np.ndarray) -> np.ndarray:
        """Send one guarded goal. No goal is sent unless every arm has answered since the last one."""
        if self._ticker.before_goal():
            self._engaged = False
            self._engage()
            self._rejoin.active = True
        if self._rejoin.active:
            target = self._rejoin.limit(self._guard.goal, target.clip(self._guard.low, self._guard.high))
        if self._measured_at <= max(self._commanded_at, self.clock.now() - 2 * self._ticker.period):
            self._measure()
        now = self.clock.now()
        goal = self._guard.step(target, self._measured, now - self._commanded_at)
        self._commanded_at = now
        self._followers.command(goal)
        self._ticker.wait()
        return goal

    def _travel(self, target: np.ndarray) -> None:
        for waypoint in self._guard.waypoints(target.clip(self._guard.low, self._guard.high)):
            self._travel_straight(waypoint)

    def _travel_straight(self, target: np.ndarray) -> None:
        self._ticker.begin_motion()
        self._ticker.restart()
        detour_ticks = None  # counted, not timed, since the supervisor may pause the move
        # Where the guard held a joint back, what is left becomes another slow move.
        while np.abs(target - self._guard.goal).max() > 1e-3:
            before = self._guard.goal
            path = list(self._followers.slow_path(before, target))
            for goal in path:
                # A joint that has fallen behind its path catches up no faster than the path's own speed.
                self._tick(self._rejoin.slowly(self._guard.goal, goal))
            detour_ticks = 0 if detour_ticks is None else detour_ticks + len(path)
            too_long = detour_ticks * self._ticker.period > _DETOUR_SECONDS
            if np.abs(before - self._guard.goal).max() < 1e-3 or too_long:
                joint = self.spec.joint_names[np.abs(target - self._guard.goal).argmax()]
                raise RobotstackError(
                    f"{joint} cannot reach its goal: it is blocked, or the way leads into the table or the "
                    "other arm. The arms hold. Clear the way, and check table_height and the bases in the "
                    "rig file; or support the arms and run `robotstack rig park --release`."
                )
        settled_by = self.clock.now() + _SETTLE_SECONDS
        while np.abs(self._measure().velocity).max() > _SETTLED and self.clock.now() < settled_by:
            self._ticker.before_goal()  # so that a stall is noticed here too
            self._ticker.wait()
        self._ticker.before_goal()
        self._rejoin.active = False
        self._ticker.begin_motion()


def park(config: RigConfig, check: Callable[[float], None] | None = None) -> None:
    """Park every arm. `check` is a supervisor's, which can stop the move: see `Guarded.supervise`."""
    with Rig(replace(config, cameras={})) as rig:
        if check:
            rig.supervise(check)
        if config.named("leader"):
            rig.leaders()
        rig.park()


def park_leaders(config: RigConfig, check: Callable[[float], None]) -> None:
    """Park the leaders, and leave the followers' ports closed."""
    if not config.named("leader"):
        raise RobotstackError("This rig has no leader arms. Leave out --leaders-only.")
    ticker = SupervisedTicker(config.rate_hz, clock := rig_clock(config))
    ticker.check = check
    with closing(Leaders(config, clock, ticker)) as leaders:
        leaders.park()


def _spec(config: RigConfig, guard: Guard) -> RobotSpec:
    names = joint_names(config.sides)
    low, high = guard.low.copy(), guard.high.copy()
    low[:, GRIPPER], high[:, GRIPPER] = 0, 1
    return RobotSpec(
        name=config.name,
        rate_hz=config.rate_hz,
        joint_names=names,
        action_names=names,
        action_low=tuple(low.ravel().tolist()),
        action_high=tuple(high.ravel().tolist()),
        absolute_actions=True,
        cameras={name: camera.size for name, camera in config.cameras.items()},
        default_cameras=tuple(config.cameras),
        episode_steps=config.episode_steps,
        calibration=Calibration({name: config.calibration.grippers[name] for name in config.arms}),
        gripper_action=config.gripper_action,
    )
