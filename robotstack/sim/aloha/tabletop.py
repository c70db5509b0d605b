"""The right arm puts one of three blocks on a plate or in a tray. Only a sentence says which, and where."""

import dataclasses
import re
from collections.abc import Collection
from itertools import combinations, product

import mujoco
import numpy as np

from robotstack.core.loop import Controller
from robotstack.core.robot import Observation
from robotstack.core.sentences import Wordings
from robotstack.core.takeover import Operator
from robotstack.sim.aloha.expert import CLOSED, OPEN, STEEP, Script, ScriptedExpert, Waypoint
from robotstack.sim.aloha.operator import Item, StagedOperator
from robotstack.sim.aloha.robot import AlohaRobot, Touching, empty_table
from robotstack.sim.rehearsal import Actions

_BLOCKS = {"red": (1, 0, 0, 1), "green": (0, 0.8, 0, 1), "blue": (0.1, 0.25, 1, 1)}
_PLACES = {"plate": "on", "tray": "in"}
_GOALS = tuple(product(_BLOCKS, _PLACES))
_HALF_BLOCK, _PLATE_RADIUS, _HALF_TRAY, _BASE = 0.02, 0.065, (0.06, 0.07), 0.006  # metres
_ROOM = {**dict.fromkeys(_BLOCKS, 0.055), "plate": 0.07, "tray": 0.085}  # radii that leave the fingers room
_AREA = (-0.1, 0.32), (0.2, 0.7)  # the corners between which every object's middle lies
_LIFTED, _MOVED = 0.04, 0.05  # metres: the height of a block's middle, and its distance from its start
_CARRY, _RELEASE = 0.13, 0.03  # heights of the finger tips

_DEMONSTRATION = 300  # steps; the rest of an episode leaves a policy time to mend a miss

_SYNONYMS = {"red": "crimson", "green": "emerald", "blue": "navy", "plate": "dish", "tray": "bin"}
# These test a policy, so tune nothing on them.
_UNSEEN = (
    "move the {colour} cube to the {place}",
    "pick up the {colour} block and drop it {on} the {place}",
    "the {place} is where the {colour} block goes",
    "could you set the {colour} one down {on} the {place}?",
    "{colour} brick, {place}",
    "transfer the {shade} cube {on}to the {place}",
    "place the {colour} box {on} the {vessel}",
    "I want the {colour} piece to end up {on} the {place}",
    "grab the {shade} block and leave it {on} the {vessel}",
    "load the {place} with the {colour} cube",
)


def _sentence(colour: str, place: str) -> str:
    return f"put the {colour} block {_PLACES[place]} the {place}"


class Tabletop(AlohaRobot):
    """Success is the goal's block at rest in its place, with the other two where they were."""

    stages = ("reach", "grasp", "carry", "release")
    image_size = (240, 320)
    _goal = _GOALS[0]
    _met: tuple[str, str] | None = None  # the last goal that this episode has met, whichever was asked

    def observe(self, cameras: Collection[str] = ()) -> Observation:
        return dataclasses.replace(super().observe(cameras), task=_sentence(*self._goal))

    def set_goal(self, sentence: str) -> bool:
        """Take any sentence that names one colour and one place."""
        words = set(re.findall(r"\w+", sentence.casefold()))
        named = [goal for goal in _GOALS if all(words & {name, _SYNONYMS[name]} for name in goal)]
        if len(named) == 1:
            self._goal = named[0]
        return len(named) == 1

    def unseen_wordings(self) -> Wordings:
        return {
            _sentence(colour, place): [text.format(colour=colour, place=place, **words) for text in _UNSEEN]
            for colour, place in _GOALS
            for words in [{"on": _PLACES[place], "shade": _SYNONYMS[colour], "vessel": _SYNONYMS[place]}]
        }

    def deed(self) -> str:
        if len(moved := self._moved()) != 1:
            return "moved several blocks" if moved else "moved no block"
        return _sentence(*self._met) if self._met else f"only moved the {moved[0]} block"

    def pending_stage(self) -> str | None:
        if set(self._moved()) - {self._goal[0]}:
            return "wrong block"
        return "wrong place" if self._met not in (None, self._goal) else super().pending_stage()

    def object_geoms(self) -> list[np.ndarray]:
        """The goal's block is the chief object."""
        geoms, chief = super().object_geoms(), self.model.geom(f"{self._goal[0]}_block").id
        return sorted(geoms, key=lambda own: chief not in own)

    def expert(self) -> Controller:
        return _Expert(self.model, self._script, _DEMONSTRATION)

    def operator(self) -> Operator:
        return _Operator(self)

    @property
    def block(self) -> Item:
        """Return the goal's block, and how to pick it up."""
        name = self._goal[0]
        return Item(name, f"{name}_block", "right", grasp_height=0.012, grasp_offset=-0.01, symmetry=90)

    def over_place(self, height: float) -> tuple[float, float, float]:
        """Return where the finger tips hold a block over the middle of the goal's place."""
        x, y = self._xy(self._goal[1])
        return x + self.block.grasp_offset, y, height

    def _scene(self) -> mujoco.MjSpec:
        scene, shapes = empty_table(), mujoco.mjtGeom
        scene.camera("top").fovy = 58  # in the stock view a block is seven pixels wide

        def add_body(name: str, height: float, mass: float) -> mujoco.MjsBody:
            body = scene.worldbody.add_body(name=name, pos=(0, 0, height), explicitinertial=True)
            body.mass, body.ipos, body.inertia = mass, (0, 0, 0), (0.002, 0.002, 0.002)
            body.add_freejoint(name=name)
            return body

        for name, rgba in _BLOCKS.items():
            add_body(name, _HALF_BLOCK, 0.05).add_geom(
                name=f"{name}_block",
                type=shapes.mjGEOM_BOX,
                size=(_HALF_BLOCK,) * 3,
                rgba=rgba,
                condim=4,
                solref=(0.01, 1),
            )
        plate, white = add_body("plate", _BASE / 2, 0.4), (0.95, 0.95, 0.95, 1)
        plate.add_geom(
            name="plate", type=shapes.mjGEOM_CYLINDER, size=(_PLATE_RADIUS, _BASE / 2, 0), rgba=white
        )
        tray, (x, y) = add_body("tray", _BASE / 2, 0.4), _HALF_TRAY
        tray.add_geom(name="tray", type=shapes.mjGEOM_BOX, size=(x, y, _BASE / 2), rgba=(0.9, 0.7, 0.1, 1))
        for side in (-1, 1):
            for middle, half in ((side * x, 0), (0.003, y)), ((0, side * y), (x, 0.003)):
                rim = {"pos": (*middle, _BASE), "size": (*half, _BASE / 2), "rgba": (0.7, 0.5, 0.05, 1)}
                tray.add_geom(type=shapes.mjGEOM_BOX, **rim)
        return scene

    def _reset(self, seed: int) -> None:
        """The goal goes by the seed's remainder, so that any six seeds in a row have all six."""
        super()._reset(seed)
        self._met = None
        self._goal, self._starts = _GOALS[seed % len(_GOALS)], np.array([self._xy(name) for name in _BLOCKS])

    def _place_objects(self, random: np.random.RandomState) -> None:
        while True:
            places = dict(zip(_ROOM, random.uniform(*_AREA, (len(_ROOM), 2)), strict=True))
            if all(np.hypot(*places[a] - places[b]) > _ROOM[a] + _ROOM[b] for a, b in combinations(_ROOM, 2)):
                break
        for name, place in places.items():
            self.data.joint(name).qpos[:2] = place

    def _score(self, touching: Touching) -> tuple[float, bool, bool]:
        """The reward is 1 for a touch, 2 for the pick-up, 3 over the place, and 4 once it rests there."""
        colour, place = self._goal
        moved = self._moved()
        met = next((goal for goal in _GOALS if moved == [goal[0]] and self._rests(*goal, touching)), None)
        self._met, done = met or self._met, met == self._goal
        touched, lifted = touching(self.block.geoms, "vx300s"), self.data.joint(colour).qpos[2] > _LIFTED
        stages = (True, touched, touched and lifted, self._within(colour, place), done)
        return float(max(stage for stage, reached in enumerate(stages) if reached)), done, done

    def _script(self) -> Script:
        x, y = self._xy(self._goal[0]) + np.array([self.block.grasp_offset, 0])
        grasp, over, down = (
            (x, y, self.block.grasp_height),
            self.over_place(_CARRY),
            self.over_place(_RELEASE),
        )
        return {
            "left": [],
            "right": [
                Waypoint(55, (x, y, _CARRY), OPEN, pitch=STEEP),
                Waypoint(90, grasp, OPEN, pitch=STEEP, careful=True),
                Waypoint(100, grasp, OPEN, pitch=STEEP, careful=True),
                Waypoint(125, grasp, CLOSED, pitch=STEEP, careful=True),
                Waypoint(150, (x, y, _CARRY), CLOSED, pitch=STEEP),
                Waypoint(205, over, CLOSED, pitch=STEEP),
                Waypoint(230, down, CLOSED, pitch=STEEP, careful=True),
                Waypoint(250, down, OPEN, pitch=STEEP, careful=True),
                Waypoint(275, over, OPEN, pitch=STEEP),
            ],
        }

    def _xy(self, name: str) -> np.ndarray:
        return self.data.joint(name).qpos[:2].copy()

    def _moved(self) -> list[str]:
        starts = zip(_BLOCKS, self._starts, strict=True)
        return [name for name, start in starts if np.hypot(*self._xy(name) - start) > _MOVED]

    def _within(self, colour: str, place: str) -> bool:
        body = self.data.body(place)
        offset = (self.data.body(colour).xpos - body.xpos) @ body.xmat.reshape(3, 3)
        if place == "plate":
            return bool(np.hypot(*offset[:2]) < _PLATE_RADIUS)
        return bool((np.abs(offset[:2]) < _HALF_TRAY).all())

    def _rests(self, colour: str, place: str, touching: Touching) -> bool:
        block = f"{colour}_block"
        return self._within(colour, place) and touching(block, place) and not touching(block, "vx300s")

    def _save_task(self) -> np.ndarray:
        return np.append(self._starts, _GOALS.index(self._goal))

    def _restore_task(self, saved: np.ndarray) -> None:
        self._starts, self._goal = saved[:-1].reshape(-1, 2).copy(), _GOALS[int(saved[-1])]
        self._met = None


class _Expert(ScriptedExpert):
    def act(self, observation: Observation, step: int) -> np.ndarray | None:  # type: ignore[override]
        return super().act(observation, step) if step < _DEMONSTRATION else None


class _Operator(StagedOperator):
    """The stages are: the right arm holds the goal's block, and that rests in its place."""

    patience = (4.2, 3.2)
    _robot: Tabletop

    def reset(self) -> None:
        super().reset()
        self._items = (self._robot.block,)

    def _stages_passed(self) -> int:
        return 2 if self._robot.score()[1] else int(self._hands.holds(self._robot.block))

    def _gone_wrong(self, step: int) -> bool:
        """A block that is being set down is no longer held, and that is no drop."""
        if self._robot.score()[0] == 3:
            self._passed = max(self._passed, self._furthest)
        return super()._gone_wrong(step) or self._reaches_for_another()

    def _reaches_for_another(self) -> bool:
        """Nothing would mend the episode once another block had been moved."""
        tips = self._robot.data.site("cali_right_site1").xpos
        nearest = min(_BLOCKS, key=lambda name: np.hypot(*self._robot.data.joint(name).qpos[:2] - tips[:2]))
        over = np.hypot(*self._robot.data.joint(nearest).qpos[:2] - tips[:2]) < 2 * _HALF_BLOCK
        return bool(not self._furthest and over and tips[2] < 0.08 and nearest != self._robot.block.joint)

    def _recover(self, goal: int) -> Actions:
        for action in super()._recover(goal):
            if self._robot.pending_stage() == "wrong block":
                return
            yield action

    def _pass_stage(self, stage: int) -> Actions:
        hands = self._hands
        if stage == 0:
            yield from hands.let_go("right")
            yield from hands.pick_up(self._robot.block)
            yield from hands.move(25, right=hands.shifted("right", (0, 0, _CARRY)))
            return
        for steps, height in (40, _CARRY), (25, _RELEASE):
            yield from hands.move(
                steps, right=hands.pose("right", self._robot.over_place(height), CLOSED, pitch=STEEP)
            )
        yield from hands.let_go("right")
