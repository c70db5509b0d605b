"""This module answers requests to a virtual rig: a person's actions, faults, and reports."""

import json
from typing import Any

import numpy as np

from robotstack.core.capabilities import offered
from robotstack.core.messages import unknown_name
from robotstack.core.seeds import MAX_SEED
from robotstack.core.sentences import TellsDeed
from robotstack.hardware.virtual.arm import GRIPPER
from robotstack.hardware.virtual.camera import CONDITIONS
from robotstack.hardware.virtual.emulator import Emulator
from robotstack.hardware.virtual.motor import HARDWARE_ERRORS, Motor
from robotstack.hardware.virtual.teleoperator import Corrections


class Requests:
    """A request is a line of JSON, whose `command` names a method here and whose other keys are arguments."""

    def __init__(self, rig: Emulator) -> None:
        self._rig = rig

    def answer(self, line: str) -> dict[str, Any]:
        try:
            request = json.loads(line)
            return getattr(self, f"do_{request.pop('command')}")(**request) or {}
        except Exception as error:  # a mistyped request must not stop the rig
            return {"error": f"{type(error).__name__}: {error}"}

    def do_reset(self, seed: int | None) -> None:
        self._rig.teleoperator.standing_by, self._rig.teleoperator.corrections = False, None
        seed = int(np.random.default_rng().integers(MAX_SEED)) if seed is None else seed
        self._rig.world.place(seed)
        self._rig.share_pose()
        self._rig.shared["seed"], self._rig.shared["began"] = seed, self._rig.clock.now()

    def do_contact(self) -> dict[str, Any]:
        """Say how many seconds into this episode an arm first touched the shift `forearm`, if it has."""
        return {"seconds": self._rig.world.touched_at}

    def do_outcome(self) -> dict[str, Any]:
        return dict(zip(("success", "strict_success"), self._rig.world.best, strict=True))

    def do_goal(self, sentence: str) -> dict[str, Any]:
        return {"taken": self._rig.world.set_goal(sentence)}

    def do_deed(self) -> dict[str, Any]:
        """Say what has been done, in a scene of several goals."""
        scene = offered(self._rig.world.scene, TellsDeed)
        return {"deed": scene and scene.deed()}

    def do_stand_by(self, corrects: bool = True) -> None:
        """A policy acts until the next reset. Given the leaders, the script corrects it, or keeps still."""
        self._rig.teleoperator.standing_by = True
        self._rig.teleoperator.corrections = Corrections(self._rig.world) if corrects else None

    def do_wish(self, has_control: bool) -> dict[str, Any]:
        """Say who should have control, in the view of a teleoperator that corrects."""
        corrections = self._rig.teleoperator.corrections
        assert corrections, "it does not stand by"
        return {"wish": corrections.wish(has_control)}

    def do_push_gripper(self, arm: str, to: str) -> None:
        """Push a limp gripper `to` an end: closed or open."""
        body = self._rig.arms[arm]
        horn = vars(body.gripper)[to]
        if body.follower:
            self._rig.world.push_gripper(body, horn)
        else:
            body.shafts[GRIPPER].angle = horn

    def do_force_leader(self, arm: str, angles: list[float | None]) -> None:
        """Hold joints at these angles against their motors. None leaves a joint alone."""
        self._rig.leaders[arm].reach(np.array(angles, float), self._rig.clock.now(), 0.1, overpowers=True)

    def do_let_go(self, after: float) -> None:
        """The teleoperator's hands leave the leaders in so many seconds, whether or not those hold."""
        for leader in self._rig.leaders.values():
            leader.in_hand_until = self._rig.clock.now() + after

    def do_corrupt(self, share: float) -> None:
        for seed, arm in enumerate(self._rig.arms.values()):
            arm.bus.corrupt(share, seed)

    def do_silence(self, arm: str, motor: int) -> None:
        self._motor(arm, motor).silent = True

    def do_fail(self, arm: str, motor: int, fault: str = "overload") -> None:
        self._motor(arm, motor).fail(HARDWARE_ERRORS[fault])

    def do_set(self, arm: str, motor: int, register: str, value: int) -> None:
        table = self._motor(arm, motor).table
        if register not in table:
            raise unknown_name("register", register, table)
        table[register] = int(value)

    def do_misalign(self, arm: str, motor: int, ticks: int) -> None:
        self._motor(arm, motor).misalignment = ticks

    def do_backlash(self, arm: str, motor: int, ticks: int) -> None:
        self._motor(arm, motor).backlash = ticks

    def do_lie(self, arm: str, motor: int, offset: float, reads: int | None = None) -> None:
        """Add radians to the position that a motor reports, in so many reads or for good. 0 ends it."""
        self._motor(arm, motor).lie(offset, reads)

    def do_unplug(self, arm: str) -> None:
        self._rig.ports[arm].unplug()

    def do_plug(self, arm: str) -> None:
        self._rig.ports[arm].plug()

    def do_camera(self, view: str, condition: str) -> None:
        """Put a camera into a `condition`: working, frozen or unplugged."""
        self._rig.shared["condition"][self._rig.views.index(view)] = CONDITIONS.index(condition)

    def do_report(self, goals: bool = False, clear: bool = False) -> dict[str, Any]:
        """Report what each arm has been through since the last `clear`."""
        report = {name: monitor.report(goals) for name, monitor in self._rig.monitors.items()}
        if clear:
            for monitor in self._rig.monitors.values():
                monitor.clear()
        return report

    def _motor(self, arm: str, number: int) -> Motor:
        return self._rig.arms[arm].motors[number - 1]
