"""This module drives one arm on its own serial bus."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, suppress

import numpy as np

from robotstack.core.clock import SystemClock
from robotstack.core.messages import RobotstackError
from robotstack.hardware import registers as reg
from robotstack.hardware.arm import GRIPPER, Arm, Part
from robotstack.hardware.config import RigConfig
from robotstack.hardware.dynamixel import settings
from robotstack.hardware.dynamixel.bus import Bus
from robotstack.hardware.dynamixel.gravity import GravityCompensation
from robotstack.hardware.models import GRIPPER_ID
from robotstack.hardware.readings import ArmState, FalseReading, Reading
from robotstack.hardware.registers import Register, Table

STATE = struct.Struct("<hii")
"""Present Current, Velocity and Position, which lie side by side."""
_SAG = 130
"""Ticks, or 0.2 rad. A powered joint that is no further than this from its goal is holding it."""
_MAX_OVERSHOOT = 200
"""Ticks, or 0.3 rad, by which a limp joint may lie beyond its limit and still be eased back."""
_EASING_SPEED = 0.4
"""Rad/s at which a motor heads for its first goal, which may be a little way off."""
_MAX_SHADOW_GAP = 100
"""Ticks, or 0.15 rad, between the two motors of a joint in motion."""
_UNEXPLAINED_ERROR = 52
"""Ticks, or 0.08 rad, by which a joint may read further from its setpoint than its PWM accounts for."""
_WRIST_ROTATE_ID = 8
_P_GAIN_SCALE = 128  # PWM = P gain x error in ticks / 128


class DynamixelArm(Arm):
    """Shadows are read as well, since one that shuts down leaves its partner the whole load."""

    def __init__(self, name: str, rig: RigConfig, clock: SystemClock) -> None:
        super().__init__(name, rig, clock)
        self._motors = self.config.hardware.motors
        self._mains = [motor for motor in self._motors if not motor.shadows]
        self._shadows = [(motor.id, motor.shadows) for motor in self._motors if motor.shadows]
        self._compensation: GravityCompensation | None = None
        self._bus = Bus.of_arm(name, rig, clock)
        with ExitStack() as on_failure:
            on_failure.callback(self._bus.close)
            self._tables = self._bus.tables()
            settings.check_models(self._bus, self.config, self._tables)
            self._refuse_unfit()
            for problem in settings.misaligned_shadows(self._bus, self._tables):
                raise RobotstackError(problem)
            on_failure.pop_all()

    @classmethod
    def force_release(cls, name: str, rig: RigConfig, clock: SystemClock) -> None:
        # Opening the arm would refuse one with a fault, which is when this is needed.
        with closing(Bus.of_arm(name, rig, clock)) as bus:
            bus.store(reg.TORQUE, dict.fromkeys(bus.motors, 0))
            bus.reboot([motor for motor, table in bus.tables().items() if table[reg.HARDWARE_ERROR]])

    def request(self) -> None:
        self._asked_at = self._clock.now()
        self._bus.request(reg.PRESENT_CURRENT.address, STATE.size, list(self._bus.motors))

    def collect(self) -> ArmState:
        state = super().collect()
        if self._compensation:
            self._compensation.update(state.position[:GRIPPER])
        return state

    def compensate_gravity(self) -> None:
        self._compensation = GravityCompensation(self._bus, self.config.gravity_compensation)
        self.read()

    def close(self) -> None:
        with closing(self._bus), suppress(RobotstackError):  # if it is unplugged, its watchdog stops it
            self._stop_compensating("all")

    def _receive(self) -> Reading:
        states = {}
        for motor, (data, alert) in self._bus.collect().items():
            if alert:
                table = self._bus.tables([motor])[motor]
                raise RobotstackError(settings.hardware_error(self._bus, motor, table))
            states[motor] = STATE.unpack(data)
        for shadow, main in self._shadows:
            if (gap := abs(reg.shortest_turn(states[main][-1] - states[shadow][-1]))) > _MAX_SHADOW_GAP:
                problem = f"reads {gap * reg.RADIANS_PER_TICK:.2f} rad from its shadow motor"
                raise FalseReading.of(self._bus.describe(main), problem)
        current, velocity, ticks = np.array([states[motor.id] for motor in self._mains]).T
        position = (ticks - reg.CENTRE_TICK) * reg.RADIANS_PER_TICK
        state = ArmState(position, velocity * reg.VELOCITY_UNIT, current * reg.CURRENT_UNIT)
        return Reading(state, self._asked_at, self._clock.now())

    def _prepare(self, part: Part) -> None:
        if self._compensation and part == "gripper":
            self._tables |= self._bus.tables([GRIPPER_ID])
            return
        self._stop_compensating(part)
        self._tables = self._bus.tables()
        self._refuse_unfit()

    def _power_on(self, part: Part, position: np.ndarray) -> np.ndarray:
        goals, chosen = self._standing_goals(position), self._chosen(part)
        self._store_changes(reg.WATCHDOG, dict.fromkeys(chosen, 0))  # once tripped, it refuses goals
        self._store_changes(reg.PROFILE_ACCELERATION, dict.fromkeys(chosen, 0))  # a ramp would only add lag
        if limp := [motor for motor in chosen if not self._tables[motor][reg.TORQUE]]:
            goals |= self._ease_on({motor: goals[motor] for motor in limp})
        self._store_changes(reg.PROFILE_VELOCITY, self._profile_velocities(chosen, self._rig.limits.speed))
        self._bus.send(reg.GOAL_POSITION, {motor: goals[motor] for motor in chosen})
        if self.config.role == "follower":
            pwm, hand = reg.hand_pwm(self._rig.limits.speed), set(chosen) & {_WRIST_ROTATE_ID, GRIPPER_ID}
            allowed = {motor: min(pwm, self._tables[motor][reg.PWM_LIMIT]) for motor in hand}
            self._store_changes(reg.GOAL_PWM, allowed)
        if self.config.role == "follower" and GRIPPER_ID in chosen:
            self._store_changes(reg.GOAL_CURRENT, {GRIPPER_ID: self._tables[GRIPPER_ID][reg.CURRENT_LIMIT]})
        return np.array([reg.to_radians(goals[motor.id]) for motor in self._mains])

    def _power_on_unchecked(self, position: np.ndarray) -> None:
        bus, joints = self._bus, self._chosen("joints")
        angles = dict(zip((motor.id for motor in self._mains), position.tolist(), strict=True))
        goals = {
            motor.id: _clip(reg.to_ticks(angles[motor.shadows or motor.id]) % reg.TICKS_PER_TURN, motor.ticks)
            for motor in self._motors
            if motor.id in joints
        }
        if self.config.gravity_compensation and not self._powered[0]:
            self._compensation = None  # or closing would turn the torque off again
            bus.send(reg.TORQUE, dict.fromkeys(joints, 0))  # a mode changes only without it
            bus.send(reg.OPERATING_MODE, dict.fromkeys(joints, reg.POSITION_MODE))
            bus.send(reg.WATCHDOG, dict.fromkeys(joints, 0))
        bus.send(reg.PROFILE_VELOCITY, self._profile_velocities(joints, _EASING_SPEED))
        bus.send(reg.GOAL_POSITION, goals)  # for firmware that heads for its last goal at torque-on
        bus.send(reg.TORQUE, dict.fromkeys(joints, 1))

    def _send_goal(self, goal: np.ndarray) -> None:
        angles = zip(self._mains, goal.tolist(), strict=True)
        ticks = {motor.id: _clip(reg.to_ticks(angle), motor.ticks) for motor, angle in angles}
        self._bus.send(reg.GOAL_POSITION, ticks)

    def _power_off(self, part: Part) -> None:
        self._stop_compensating(part)
        self._bus.store(reg.TORQUE, dict.fromkeys(self._chosen(part), 0))

    def _stop_compensating(self, part: Part) -> None:
        if self._compensation and part != "gripper":
            compensation, self._compensation = self._compensation, None
            compensation.stop()

    def _chosen(self, part: Part) -> list[int]:
        return [m.id for m in self._motors if part == "all" or (m.id == GRIPPER_ID) == (part == "gripper")]

    def _refuse_unfit(self) -> None:
        """Put right what can be without letting anything fall, and refuse the rest."""
        bus, tables = self._bus, self._tables
        for motor in self._motors:
            if tables[motor.id][reg.HARDWARE_ERROR] and motor.id != GRIPPER_ID:
                raise RobotstackError(settings.hardware_error(bus, motor.id, tables[motor.id]))
            for problem in settings.wrong_settings(bus, motor.id, tables[motor.id], settings.wiring(motor)):
                raise RobotstackError(problem)
        if tables[GRIPPER_ID][reg.HARDWARE_ERROR]:
            bus.reboot([GRIPPER_ID])
            tables |= bus.tables([GRIPPER_ID])
        changes: dict[Register, dict[int, int]] = defaultdict(dict)
        for motor in self._motors:
            table = tables[motor.id]
            wrong = settings.differing(table, settings.modes(motor, self.config, self._rig.limits))
            if table[reg.DRIVE_MODE] & reg.TIME_BASED_PROFILE_BIT and not table[reg.TORQUE]:
                wrong[reg.DRIVE_MODE] = table[reg.DRIVE_MODE] & ~reg.TIME_BASED_PROFILE_BIT
            if wrong and table[reg.TORQUE] and not self._may_lose_torque(motor.id):
                raise RobotstackError(
                    f"{bus.describe(motor.id)} is holding in Operating Mode {table[reg.OPERATING_MODE]}, "
                    "and changing that would let it fall. Support the arm, and run "
                    "`robotstack rig park --release`."
                )
            if wrong:
                for register, value in {reg.TORQUE: 0, **wrong}.items():
                    changes[register][motor.id] = value
        for register, values in changes.items():
            self._store_changes(register, values)

    def _may_lose_torque(self, motor: int) -> bool:
        """A gripper carries nothing, and a leader under gravity compensation holds no pose."""
        compensating = self._tables[motor][reg.OPERATING_MODE] == reg.CURRENT_MODE
        return motor == GRIPPER_ID or (self.config.role == "leader" and compensating)

    def _standing_goals(self, position: np.ndarray) -> dict[int, int]:
        """Return, for every motor, the goal that keeps it where it is."""
        goals = {}
        for motor, angle in zip(self._mains, position.tolist(), strict=True):
            table, goal = self._tables[motor.id], reg.to_ticks(angle)
            if not table[reg.TORQUE]:
                if table[reg.OPERATING_MODE] == reg.POSITION_MODE:
                    goal %= reg.TICKS_PER_TURN  # as torque-on will fold it
            elif motor.id == GRIPPER_ID:
                goal = table[reg.GOAL_POSITION]  # its measured angle would loosen a grip
            else:
                if _contradicts(table, reg.GOAL_POSITION) and _contradicts(table, reg.POSITION_TRAJECTORY):
                    raise self._contradiction(motor.id, table)
                # Taking a sagged pose for the goal would sag further. A joint further off is blocked.
                holding = _distance(table, reg.GOAL_POSITION) <= _SAG
                goal = table[reg.GOAL_POSITION if holding else reg.PRESENT_POSITION]
            goals[motor.id] = _clip(goal, motor.ticks)
            if abs(goals[motor.id] - goal) > _MAX_OVERSHOOT:
                raise RobotstackError(
                    f"{self._bus.describe(motor.id)} is at {reg.to_radians(goal):.2f} rad, well beyond its "
                    "limit. Move it back by hand; if it is not there, its horn is fitted wrongly."
                )
        return {motor.id: goals[motor.shadows or motor.id] for motor in self._motors}

    def _ease_on(self, goals: dict[int, int]) -> dict[int, int]:
        """Turn limp motors on under a slow profile, check their readings, and return their goals.

        A hand goes on moving a leader meanwhile, for longer on a busy machine. A goal from the first reading
        would pull it back, so a leader's is renewed just before torque comes on, and again just after.
        """
        bus, speed = self._bus, min(_EASING_SPEED, self._rig.limits.speed)
        in_hand = self.config.role == "leader"
        slow = self._profile_velocities(goals, speed)
        bus.send(reg.PROFILE_VELOCITY, slow)
        # Some firmware heads for the last goal at torque-on, and some drops it: write it before and after.
        bus.send(reg.GOAL_POSITION, goals)
        self._tables |= bus.tables(goals)
        self._store_changes(reg.PROFILE_VELOCITY, slow)
        # A lost write would leave an old goal to head for. A goal that tracks the joint is harmless.
        distances = {motor: _distance(self._tables[motor], reg.GOAL_POSITION) for motor in goals}
        stale = [motor for motor in goals if distances[motor] > settings.SHADOW_TOLERANCE]
        self._store_changes(reg.GOAL_POSITION, {motor: goals[motor] for motor in stale})
        if in_hand:
            with suppress(FalseReading):  # the earlier goal is better than a leader without torque
                latest = self._standing_goals(self.read().position)
                bus.send(reg.GOAL_POSITION, {motor: latest[motor] for motor in goals})
        self._store_changes(reg.TORQUE, dict.fromkeys(goals, 1))
        setpoints = {
            motor.id: _clip(self._tables[motor.shadows or motor.id][reg.POSITION_TRAJECTORY], motor.ticks)
            for motor in self._motors
            if motor.id in goals
        }
        # A profile starts where the joint really is, which is a second opinion on the reading.
        for motor in self._mains:
            table = self._tables[motor.id]
            if motor.id in goals and _contradicts(table, reg.POSITION_TRAJECTORY):
                bus.send(reg.GOAL_POSITION, setpoints)
                raise self._contradiction(motor.id, table)
        goals = setpoints if in_hand else goals
        bus.send(reg.GOAL_POSITION, goals)
        beyond_limits = [
            abs(goal - self._tables[motor][reg.PRESENT_POSITION])
            for motor, goal in goals.items()
            if goal in bus.motors[motor].ticks
        ]
        self._clock.sleep(min(max(beyond_limits, default=0), _MAX_OVERSHOOT) * reg.RADIANS_PER_TICK / speed)
        return goals

    def _profile_velocities(self, motors: Iterable[int], speed: float) -> dict[int, int]:
        values = {}
        for motor in motors:
            table = self._tables[motor]
            time_based = bool(table[reg.DRIVE_MODE] & reg.TIME_BASED_PROFILE_BIT)
            value = reg.profile_velocity(speed, self._rig.rate_hz, time_based)
            # Older firmware refuses more than the Velocity Limit.
            values[motor] = min(value, table[reg.VELOCITY_LIMIT] or value)
        return values

    def _contradiction(self, motor: int, table: Table) -> FalseReading:
        present = reg.to_radians(table[reg.PRESENT_POSITION])
        setpoint = reg.to_radians(table[reg.POSITION_TRAJECTORY])
        problem = f"reads {present:.2f} rad, while its controller holds it at {setpoint:.2f}"
        return FalseReading.of(self._bus.describe(motor), problem)

    def _store_changes(self, register: Register, values: Mapping[int, int]) -> None:
        changed = {motor: value for motor, value in values.items() if self._tables[motor][register] != value}
        self._tables |= self._bus.store(register, changed)


def _contradicts(table: Table, setpoint: Register) -> bool:
    """Return whether a powered motor pushes too little to be as far from this setpoint as it reads."""
    pwm = abs(table[reg.PRESENT_PWM])
    if pwm >= 0.9 * abs(table[reg.GOAL_PWM]) or not table[reg.P_GAIN]:
        return False
    return _distance(table, setpoint) > pwm * _P_GAIN_SCALE / table[reg.P_GAIN] + _UNEXPLAINED_ERROR


def _distance(table: Table, setpoint: Register) -> int:
    return abs(table[setpoint] - table[reg.PRESENT_POSITION])


def _clip(ticks: int, limits: tuple[int, int]) -> int:
    return min(max(ticks, limits[0]), limits[1])
