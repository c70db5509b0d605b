"""One robot, in real time, with a person beside it: what teleop, record, replay, deploy and trial share."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from robotstack.core.chunks import Execution
from robotstack.core.controller import Controller
from robotstack.core.errors import RobotstackError
from robotstack.core.loop import CameraSchedule, Outcome, Transition, every, judge, run_episode
from robotstack.core.terminal import Terminal
from robotstack.hardware.rig import Rig
from robotstack.policies.info import PolicyInfo
from robotstack.policies.runs import Checkpoint
from robotstack.robots import is_rig_file, make_robot
from robotstack.runtime.deployment import Deployed
from robotstack.runtime.live_view import LiveView
from robotstack.runtime.operators import MARKS, Attended, Keyboard, Quit, Verdict
from robotstack.runtime.predictor import LoadCheckpoint
from robotstack.runtime.scenes import Scene, scene_for
from robotstack.sim.catalogue import make_simulated

LEADER, KEYBOARD = "leader", "keyboard"
_LATE_RATE, _LATE_GAP = 0.98, 2.5  # of the nominal rate, and of its period


@dataclass(frozen=True)
class EpisodeReport:
    outcome: Outcome
    verdict: Verdict | None
    """What the operator ended it with, if anything."""
    rate_hz: float
    worst_gap: float
    """Seconds."""
    late: bool
    clamps: int
    """Actions that were changed before they were applied."""
    held_steps: int
    """Steps at which a policy had no action ready."""

    @property
    def marked(self) -> bool | None:
        """The success that the operator ended it with, if any."""
        return MARKS.get(self.verdict)

    def __str__(self) -> str:
        parts = [
            f"{self.outcome.steps} steps at {self.rate_hz:.1f} Hz",
            f"worst gap {self.worst_gap * 1e3:.0f} ms" + " (LATE)" * self.late,
            f"{self.clamps} clamped",
            *[f"{self.held_steps} held"] * bool(self.held_steps),
            *[("failure", "success")[bool(self.outcome.success)]] * (self.outcome.success is not None),
        ]
        return ", ".join(parts)


class Session:
    """A context manager. However it ends, a rig's arms hold; the operator's quitting is no error."""

    def __init__(
        self, robot: str | Path, *, like: PolicyInfo | None = None, view: str | None = None, **options: Any
    ) -> None:
        """`options` are a simulator's. `like` is a policy, which supplies those that are not given."""
        with ExitStack() as stack:
            self.scene: Scene | None = None
            if is_rig_file(robot):
                self.robot = stack.enter_context(make_robot(robot, **options))
            else:
                scene = scene_for(like, str(robot), **options) if like else Scene.of(str(robot), **options)
                self.scene = scene.replace(state=True)
                self.robot = stack.enter_context(make_simulated(scene.task, self.scene.options))
            self._view = stack.enter_context(closing(LiveView(view, self.robot.spec))) if view else None
            self.terminal = stack.enter_context(Terminal())
            self.stack = stack.pop_all()
        self.rig = self.robot if isinstance(self.robot, Rig) else None

    def person(self, operator: str | None) -> Controller:
        """By default a rig's leaders, and a simulator's keyboard."""
        if (operator or (LEADER if self.rig else KEYBOARD)) == LEADER:
            if self.rig is None:
                raise RobotstackError("Only a rig has leaders. Give a rig file, or use --operator keyboard.")
            return self.rig.teleoperator()
        if not self.terminal.interactive:
            raise RobotstackError("The keyboard operator needs a terminal. Run this in one.")
        return Keyboard(self.robot.spec)

    def policy(
        self, checkpoint: Checkpoint, execution: Execution | None = None, device: str = "auto"
    ) -> Deployed:
        load = LoadCheckpoint(checkpoint.folder, device)
        deployed = Deployed(checkpoint, load, self.robot, execution or Execution(), self.terminal)
        return self.stack.enter_context(closing(deployed))

    def play(
        self,
        controller: Controller,
        seed: int | None,
        steps: int | None = None,
        cameras: Sequence[CameraSchedule] = (),
        consume: Callable[[Transition], None] = lambda transition: None,
    ) -> EpisodeReport:
        spec, attended = self.robot.spec, Attended(controller, self.terminal)
        schedules = [*cameras, *([every(self._view.period, spec.default_cameras)] if self._view else [])]
        applied, times, clamps = [], [], 0
        for transition in run_episode(self.robot, attended, seed=seed, cameras=schedules, steps=steps):
            consume(transition)
            if self._view:
                self._view.show(transition.index, transition.observation, transition.step.action)
            applied.append(transition.step)
            times.append(transition.observation.time)
            clamps += not np.array_equal(transition.action, transition.step.action)
        gaps = np.diff(times) if len(times) > 1 else np.array([1 / spec.rate_hz])
        rate, worst = float(1 / gaps.mean()), float(gaps.max())
        late = rate < _LATE_RATE * spec.rate_hz or worst > _LATE_GAP / spec.rate_hz
        held = controller.executor.held_steps if isinstance(controller, Deployed) else 0
        return EpisodeReport(judge(spec, applied), attended.verdict, rate, worst, late, clamps, held)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *exception: object) -> bool:
        self.stack.close()
        return kind is Quit
