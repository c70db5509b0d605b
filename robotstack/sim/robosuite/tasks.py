"""Hu's robosuite tasks and protocol."""

from collections.abc import Mapping
from dataclasses import dataclass

from robotstack.core.robot import SuccessRule
from robotstack.sim.protocols import Protocol
from robotstack.sim.robosuite import shifts
from robotstack.sim.shifts import Shift
from robotstack.sim.task import Task


@dataclass(frozen=True)
class Sized:
    """An object whose half sizes robosuite draws anew for each episode."""

    name: str
    low: tuple[float, ...]
    high: tuple[float, ...]


@dataclass(frozen=True)
class Scene:
    environment: str
    """robosuite's name for it."""
    decisions: int
    bodies: tuple[str, ...]
    """Those whose poses are in the privileged state."""
    shifts: Mapping[str, Shift]
    arms: int = 1
    sized: Sized | None = None
    objects: tuple[str, ...] = ()
    """The bodies that the task moves, if they are not all of `bodies`."""

    @property
    def protocol(self) -> Protocol:
        return Protocol(
            default_cameras=("agentview",),
            image_size=(224, 224),
            joint_names=(),
            action_repeat=2,
            episode_steps=self.decisions,
            success_rule=SuccessRule("any", more_than=5),
        )


@dataclass(frozen=True, kw_only=True)
class RobosuiteTask(Task):
    arm: str
    scene: Scene
    expert: str
    """`module:Class`, a Controller made from the robot."""


_SCENES = {
    "lift": Scene("Lift", 40, ("cube_main",), shifts.LIFT, sized=Sized("cube", (0.02,) * 3, (0.022,) * 3)),
    "door": Scene(
        "Door",
        40,
        ("Door_frame", "Door_door", "Door_latch"),
        shifts.DOOR,
        objects=("Door_latch", "Door_door"),
    ),
    "two_arm_peg_in_hole": Scene(
        "TwoArmPegInHole",
        40,
        ("peg_main", "hole_main"),
        shifts.PEG,
        arms=2,
        sized=Sized("peg", (0.015, 0.13), (0.03, 0.13)),
    ),
    "pick_place_can": Scene("PickPlaceCan", 75, ("Can_main",), shifts.CAN),
    "nut_assembly_square": Scene("NutAssemblySquare", 80, ("SquareNut_main",), shifts.SQUARE),
}

TASKS = [
    RobosuiteTask(
        name=f"robosuite/{arm.lower()}_{scene}",
        robot="robotstack.sim.robosuite.robot:RobosuiteRobot",
        package="robosuite",
        protocols=("hu",),
        shifts=_SCENES[scene].shifts,
        objects=_SCENES[scene].objects or _SCENES[scene].bodies,
        arm=arm,
        scene=_SCENES[scene],
        expert=f"robotstack.sim.robosuite.{expert}",
    )
    for arm, scene, expert in (
        ("Panda", "lift", "pick_experts:PandaLift"),
        ("Panda", "door", "door_experts:PandaDoor"),
        ("Panda", "two_arm_peg_in_hole", "peg_expert:PegInHole"),
        ("Panda", "pick_place_can", "pick_experts:PlaceCan"),
        ("Panda", "nut_assembly_square", "pick_experts:PlaceNut"),
        ("Jaco", "lift", "pick_experts:JacoLift"),
        ("Jaco", "door", "door_experts:JacoDoor"),
        ("Jaco", "two_arm_peg_in_hole", "peg_expert:PegInHole"),
    )
]
