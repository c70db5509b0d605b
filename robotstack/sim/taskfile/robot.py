"""This robot lays a task file over its base: the objects and their starts, the cameras, and the goal."""

import dataclasses
from collections import Counter
from collections.abc import Collection

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from robotstack.core.capabilities import HasOperator, lacks
from robotstack.core.messages import RobotstackError, unknown_name
from robotstack.core.registry import DEFINITIONS
from robotstack.core.robot import Observation
from robotstack.core.takeover import Operator
from robotstack.sim.aloha.robot import RATE_HZ, AlohaRobot, Touching, empty_table
from robotstack.sim.options import SimOptions
from robotstack.sim.task import Task
from robotstack.sim.taskfile.conditions import ARMS, Judge
from robotstack.sim.taskfile.definition import TABLE
from robotstack.sim.taskfile.loading import require_assets
from robotstack.sim.taskfile.scene import edit_scene

_REACH = 0.12, 0.68  # metres from an arm's base, between which its gripper can point down at the table
_TABLE_AREA = (-0.61, 0.61), (0.22, 0.98)
_OVERLAP, _RISE = 0.0002, 0.001  # metres: the depth of a contact that counts, and a step out of a support
_TRIALS, _SOUND_TRIALS = 200, 10  # a task needs so many sound starts, in so many trials
_DRAWS = 2000  # at a reset, which then as good as never fails


class EmptyTable(AlohaRobot):
    """This is the base of a task file that names none."""

    image_size = (240, 320)
    episode_steps = round(20 * RATE_HZ)

    def _scene(self) -> mujoco.MjSpec:
        scene = empty_table()
        for camera in ("top", "left_wrist", "right_wrist"):
            scene.camera(camera).fovy = 58  # the stock top view is too wide, and the wrists' too narrow
        return scene

    def _place_objects(self, random: np.random.RandomState) -> None:
        """It has none."""

    def _score(self, touching: Touching) -> tuple[float, bool, bool]:
        return 0.0, False, False


class FileTask(AlohaRobot):
    """This class goes in front of the base's, whose own parts stay wherever the file is silent."""

    def __init__(self, task: Task, options: SimOptions) -> None:
        assert task.definition
        require_assets(task)
        self._definition = definition = task.definition
        self._goals, self._passed = list(definition.goals().values()), 0
        if definition.success:
            self.stages = tuple(definition.goals()) if definition.stages else ()
        if definition.seconds:
            self.episode_steps = round(definition.seconds * RATE_HZ)
        self.image_size = definition.image_size or self.image_size
        self.default_cameras = tuple(definition.cameras) or self.default_cameras
        self.cameras = tuple(dict.fromkeys((*self.cameras, *definition.cameras)))
        try:
            super().__init__(task, options)
            self.spec = dataclasses.replace(self.spec, definition=DEFINITIONS[task.name])
            self._judge = Judge(self.model, self.data, list(self.object_poses()))
            self._require_known_objects()
            self._require_reach()
            self._require_sound_starts()
        except RobotstackError as error:
            raise RobotstackError(f"{task.name}: {error}") from error
        except ValueError as error:
            reason = " ".join(str(error).split())
            raise RobotstackError(
                f"{task.name} cannot be built ({reason:.300}). Correct that object."
            ) from error

    def observe(self, cameras: Collection[str] = ()) -> Observation:
        seen = super().observe(cameras)
        return dataclasses.replace(seen, task=self._definition.sentence or seen.task)

    def operator(self) -> Operator:
        if self._goals or not hasattr(super(), "operator"):  # the base's would pursue the base's goal
            raise lacks(self.spec.name, HasOperator)
        return super().operator()  # type: ignore[misc]

    def pending_stage(self) -> str | None:
        return AlohaRobot.pending_stage(self) if self._goals else super().pending_stage()

    def _scene(self) -> mujoco.MjSpec:
        edit_scene(scene := super()._scene(), self._definition)  # type: ignore[safe-super]
        return scene

    def _place_objects(self, random: np.random.RandomState) -> None:
        for _ in range(_DRAWS):
            if not (fault := self._draw_start(random)):
                return
        raise RobotstackError(f"{self.spec.name}: {fault}")

    def score(self) -> tuple[float, bool, bool]:
        """The reward counts the stages that have been passed, and then success."""
        if not self._goals:
            return super().score()
        self._judge.find_contacts()
        last = len(self._goals) - 1
        while (done := self._judge.all_hold(self._goals[self._passed])) and self._passed < last:
            self._passed += 1
        return float(self._passed + done), done, done

    def _save_task(self) -> np.ndarray:
        return np.append(super()._save_task(), [self._passed] * bool(self._goals))

    def _restore_task(self, saved: np.ndarray) -> None:
        if self._goals:
            saved, self._passed = saved[:-1], int(np.clip(saved[-1], 0, len(self._goals) - 1))
        super()._restore_task(saved)

    def _draw_start(self, random: np.random.RandomState) -> str | None:
        """Place the objects, and return what is wrong with that start, if anything is."""
        model, judge = self.model, self._judge
        poses = {name: joint.qpos for name, joint in self.object_joints().items()}
        for name, pose in poses.items():
            pose[:] = *model.body(name).pos, *model.body(name).quat
        super()._place_objects(random)  # type: ignore[safe-super]
        for name, item in self._definition.objects.items():
            pose, under = poses[name], poses.get(item.on or "")
            for axis, span in enumerate((item.x, item.y)):
                pose[axis] = random.uniform(*span) if span else 0 if item.on else pose[axis]
            if item.turn:
                mujoco.mju_axisAngle2Quat(pose[3:], np.eye(3)[2], np.radians(random.uniform(*item.turn)))
            if under is not None:
                pose[:2] = under[:2] + Rotation.from_quat(under[3:], scalar_first=True).apply(pose[:3])[:2]
                mujoco.mju_mulQuat(pose[3:], under[3:], pose[3:].copy())
            if item.on or item.fixed:
                judge.find_contacts()
                pose[2] += (judge.lowest(item.on) if item.on else 0) - judge.lowest(name)
            while item.on and self._overlap(name, item.on):
                pose[2] += _RISE
        for name in poses:
            for other in (other for other in (*poses, *ARMS) if other != name and self._overlap(name, other)):
                what = f"the {other} arm" if other in ARMS else other
                return f"{name} and {what} overlap at the start. Move their x and y apart, or use `on`."
        self._passed = 0
        met, self._passed = self._goals and self.score()[1], 0
        return "The goal is already met at the start. Change it, or where the objects start." if met else None

    def _overlap(self, name: str, other: str) -> bool:
        self._judge.find_contacts()
        return bool((self.data.contact.dist[self._judge.contacts(name, other)] < -_OVERLAP).any())

    def _require_known_objects(self) -> None:
        known = list(self.object_poses())
        for condition in (condition for goal in self._goals for condition in goal):
            others = [*known, TABLE] if condition.word == "on" else known
            for name, choices in (condition.subject, known), (condition.other, others):
                if name and name not in choices:
                    raise unknown_name("object", name, choices)
            if condition.word == "opened" and not self._judge.joints[condition.subject].size:
                raise RobotstackError(f"{condition.subject} has no joint to open. Give it an mjcf with one.")

    def _require_reach(self) -> None:
        bases = np.array([self.model.body(f"vx300s_{side}").pos[:2] for side in ARMS])
        for name, item in self._definition.objects.items():
            if item.on or not (item.x or item.y):
                continue
            x, y = self.model.body(name).pos[:2]
            spans = item.x or (x, x), item.y or (y, y)
            places = np.stack(np.meshgrid(*(np.linspace(*span) for span in spans)), -1)
            nearest = np.linalg.norm(places[..., None, :] - bases, axis=-1).min(-1)
            low, high = np.transpose(_TABLE_AREA)
            for wrong, fault in (
                (nearest > _REACH[1], f"out of reach, over {_REACH[1]} m from both arms"),
                (nearest < _REACH[0], f"out of reach, under {_REACH[0]} m from an arm's base"),
                (((places < low) | (places > high)).any(-1), "off the table"),
            ):
                for x, y in places[wrong][:1]:
                    raise RobotstackError(
                        f"{name} may start at x = {x:.2f}, y = {y:.2f}, which is {fault}. "
                        "The arms work best between x = -0.3 and 0.3, and y = 0.25 and 0.8, in metres."
                    )

    def _require_sound_starts(self) -> None:
        """A reset draws again after a bad start. If nearly all are bad, the file has a mistake."""
        self._start_arms()
        random, faults = np.random.RandomState(0), Counter[str | None]()
        for _ in range(_TRIALS):
            faults[self._draw_start(random)] += 1
            if faults[None] == _SOUND_TRIALS:
                return
        raise RobotstackError(faults.most_common(1)[0][0])
