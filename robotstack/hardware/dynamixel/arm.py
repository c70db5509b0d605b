"""One arm on its own serial bus."""

import struct
from collections.abc import Mapping
from contextlib import ExitStack

import numpy as np

from robotstack.core.clock import SystemClock
from robotstack.core.errors import RobotstackError
from robotstack.hardware.arm import ArmState, Part
from robotstack.hardware.config import RigConfig
from robotstack.hardware.dynamixel import registers as reg
from robotstack.hardware.dynamixel import settings
from robotstack.hardware.dynamixel.bus import Bus
from robotstack.hardware.dynamixel.registers import Register, Table
from robotstack.hardware.models import GRIPPER_ID

STATE = struct.Struct("<hii")
"""Present Current, Velocity and Position, which lie side by side."""
_SAG = 130
"""Ticks, or 0.2 rad. A powered joint that is no further than this from its goal is holding it."""
_MAX_OVERSHOOT = 200
"""Ticks, or 0.3 rad, by which a limp joint may lie beyond its limit and still be eased back."""
_EASING_SECONDS = 0.6


class DynamixelArm:
    """An `Arm`. Shadows are read as well, since one that shuts down leaves its partner the whole load."""

    def __init__(self, name: str, rig: RigConfig, clock: SystemClock) -> None:
        self.name, self.config, self._limits = name, rig.arms[name], rig.limits
        self._motors = self.config.hardware.motors
        self._mains = [motor for motor in self._motors if not motor.shadows]
        self._bus = Bus(name, self.config.port, self._motors, clock)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            tables = self._bus.tables()
            settings.check_models(self._bus, self.config, tables)
            self._refuse_unfit(tables)
            on_failure.pop_all()

    @property
    def retries(self) -> int:
        return self._bus.retries

    def request(self) -> None:
        self._bus.request(reg.PRESENT_CURRENT.address, STATE.size, list(self._bus.motors))

    def collect(self) -> ArmState:
        replies = self._bus.collect()
        for motor, reply in replies.items():
            if reply.alert:
                table = self._bus.tables([motor])[motor]
                raise RobotstackError(settings.hardware_error(self._bus, motor, table))
        current, velocity, ticks = np.array([STATE.unpack(replies[m.id].data) for m in self._mains]).T
        position = (ticks - reg.CENTRE_TICK) * reg.RADIANS_PER_TICK
        return ArmState(position, velocity * reg.VELOCITY_UNIT, current * reg.CURRENT_UNIT)

    def engage(self, part: Part = "all") -> np.ndarray:
        tables = self._bus.tables()
        self._refuse_unfit(tables)
        goals = self._standing_goals(tables)
        chosen = self._chosen(part)
        self._set_all(reg.WATCHDOG, 0, chosen, tables)  # once tripped, it makes a motor ignore goals
        limp = [motor for motor in chosen if not tables[motor][reg.TORQUE]]
        easing = {motor: self._easing(tables[motor], goals[motor]) for motor in limp}
        self._bus.store(reg.PROFILE_VELOCITY, {motor: value for motor, value in easing.items() if value})
        # Some firmware heads for the last goal at torque-on, and some drops it: write it before and after.
        holding = {motor: goals[motor] for motor in chosen}
        self._bus.send(reg.GOAL_POSITION, holding)
        if limp:
            self._check_goals_arrived(limp, goals)
            self._bus.store(reg.TORQUE, dict.fromkeys(limp, 1))
            self._bus.send(reg.GOAL_POSITION, holding)
            self._bus.clock.sleep(_EASING_SECONDS if any(easing.values()) else 0)
            tables = self._bus.tables()
        self._set_all(reg.PROFILE_ACCELERATION, 0, chosen, tables)
        self._set_all(reg.PROFILE_VELOCITY, 0, chosen, tables)
        if self.config.role == "follower" and GRIPPER_ID in chosen:
            self._set_all(reg.GOAL_CURRENT, tables[GRIPPER_ID][reg.CURRENT_LIMIT], [GRIPPER_ID], tables)
        return np.array([reg.to_radians(goals[motor.id]) for motor in self._mains])

    def command(self, goal: np.ndarray) -> None:
        ticks = {
            motor.id: _clip(reg.to_ticks(angle), motor.ticks)
            for motor, angle in zip(self._mains, goal.tolist(), strict=True)
        }
        self._bus.send(reg.GOAL_POSITION, ticks)

    def release(self, part: Part = "all") -> None:
        self._bus.store(reg.TORQUE, dict.fromkeys(self._chosen(part), 0))

    def close(self) -> None:
        self._bus.close()

    def _chosen(self, part: Part) -> list[int]:
        return [m.id for m in self._motors if part == "all" or (m.id == GRIPPER_ID) == (part == "gripper")]

    def _refuse_unfit(self, tables: dict[int, Table]) -> None:
        """Put right what can be without letting anything fall, updating `tables`, and refuse the rest."""
        bus = self._bus
        for motor in self._motors:
            if tables[motor.id][reg.HARDWARE_ERROR] and motor.id != GRIPPER_ID:
                raise RobotstackError(settings.hardware_error(bus, motor.id, tables[motor.id]))
            for problem in settings.wrong_settings(bus, motor.id, tables[motor.id], settings.wiring(motor)):
                raise RobotstackError(problem)
        if tables[GRIPPER_ID][reg.HARDWARE_ERROR]:
            bus.reboot([GRIPPER_ID])
            tables |= bus.tables([GRIPPER_ID])
        for motor in self._motors:
            table = tables[motor.id]
            if wrong := settings.differing(table, settings.modes(motor, self.config, self._limits)):
                if table[reg.TORQUE] and motor.id != GRIPPER_ID:
                    raise RobotstackError(
                        f"{bus.describe(motor.id)} is holding in Operating Mode {table[reg.OPERATING_MODE]}, "
                        "and changing that would let it fall. Support the arm, and run "
                        "`robotstack rig park --release`."
                    )
                for register, value in {reg.TORQUE: 0, **wrong}.items():
                    bus.store(register, {motor.id: value})
                tables |= bus.tables()
        for problem in settings.misaligned_shadows(bus, tables):
            raise RobotstackError(problem)

    def _standing_goals(self, tables: Mapping[int, Table]) -> dict[int, int]:
        """For every motor, the goal that keeps it where it is."""
        goals = {}
        for motor in self._mains:
            table = tables[motor.id]
            goal = present = table[reg.PRESENT_POSITION]
            if table[reg.OPERATING_MODE] == reg.POSITION_MODE and not table[reg.TORQUE]:
                goal = present % reg.TICKS_PER_TURN  # as torque-on will fold it
            # Taking a sagged pose for the goal would sag further, and loosen a grip.
            gripping = motor.id == GRIPPER_ID and table[reg.GOAL_POSITION] < present
            if table[reg.TORQUE] and (gripping or abs(table[reg.GOAL_POSITION] - present) <= _SAG):
                goal = table[reg.GOAL_POSITION]
            goals[motor.id] = _clip(goal, motor.ticks)
            if abs(goals[motor.id] - goal) > _MAX_OVERSHOOT:
                raise RobotstackError(
                    f"{self._bus.describe(motor.id)} is at {reg.to_radians(goal):.2f} rad, well beyond its "
                    "limit. Move it back by hand; if it is not there, its horn is fitted wrongly."
                )
        return {motor.id: goals[motor.shadows or motor.id] for motor in self._motors}

    @staticmethod
    def _easing(table: Table, goal: int) -> int:
        """The Profile Velocity that brings a joint lying beyond its limit back slowly; 0 for any other."""
        distance = abs(reg.shortest_turn(goal - table[reg.PRESENT_POSITION]))
        if distance <= settings.SHADOW_TOLERANCE:
            return 0
        if table[reg.DRIVE_MODE] & reg.TIME_BASED_PROFILE_BIT:
            return round(_EASING_SECONDS * 1000)
        return 1 + int(distance * reg.RADIANS_PER_TICK / _EASING_SECONDS / reg.VELOCITY_UNIT)

    def _check_goals_arrived(self, motors: list[int], goals: Mapping[int, int]) -> None:
        """A lost write would leave an old goal to jump to. A goal that tracks the joint is harmless."""
        stale = {
            motor: goals[motor]
            for motor, table in self._bus.tables(motors).items()
            if table[reg.GOAL_POSITION] != goals[motor]
            and abs(table[reg.GOAL_POSITION] - table[reg.PRESENT_POSITION]) > settings.SHADOW_TOLERANCE
        }
        self._bus.store(reg.GOAL_POSITION, stale)

    def _set_all(
        self, register: Register, value: int, motors: list[int], tables: Mapping[int, Table]
    ) -> None:
        self._bus.store(register, {motor: value for motor in motors if tables[motor][register] != value})


def _clip(ticks: int, limits: tuple[int, int]) -> int:
    return min(max(ticks, limits[0]), limits[1])
