"""A monitor holds what a run's demonstrations looked like, and the limits past which it raises an alarm."""

import json
import math
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
import safetensors.numpy

from robotstack.core.config import Between, Bounded, Count, from_plain, to_plain
from robotstack.core.messages import RobotstackError
from robotstack.core.robot import RobotSpec
from robotstack.monitor.course import Course
from robotstack.monitor.views import SHAPE, View

if TYPE_CHECKING:
    from robotstack.policies.info import PolicyInfo

FORMAT_VERSION = 1
JOINT_SIGNS = {"grip": 0.3, "blocked": 0.5, "astray": 1.2, "stalled": 20.0}
VIEW_SIGNS = {"frozen": 1.0, "jumped": 1.8, "unfamiliar": 0.15, "unfinished": 0.35}
"""Each sign's least limit. A policy is less tidy than a script, so that alone would set them too low."""


@dataclass(frozen=True)
class MonitorSettings(Bounded):
    period: Count
    """Steps from one tick to the next."""
    absolute: bool
    """Whether the actions are joint targets."""
    names: tuple[str, ...]
    """Those of a pose's values."""
    cameras: tuple[str, ...]
    limits: dict[str, float]
    """By sign, or by a camera's sign and its name, as in `frozen top`."""
    episodes: Count
    """How many it was calibrated on."""
    false_alarms: Annotated[float, Between(0, 1)]
    """The share of episodes like those in which it is expected to raise an alarm, at most."""
    format_version: Annotated[int, Between(1, FORMAT_VERSION)] = FORMAT_VERSION


@dataclass(frozen=True)
class Monitor:
    settings: MonitorSettings
    course: Course
    views: tuple[View, ...]
    """One for each camera."""

    def __str__(self) -> str:
        return (
            f"The monitor is calibrated on {self.settings.episodes} episodes. It should raise a false alarm "
            f"in at most {math.ceil(100 * self.settings.false_alarms)}% of those that are like them."
        )

    def can_watch(self, spec: RobotSpec) -> bool:
        values, joints = len(self.settings.names), len(spec.joint_names)
        if not self.settings.absolute:
            return (joints or len(spec.action_names)) == values
        return (joints == values) == bool(self.course.readings.size)

    def to_bytes(self) -> bytes:
        """Return a safetensors file."""
        arrays = {"settings": np.frombuffer(json.dumps(to_plain(self.settings)).encode(), np.uint8)}
        parts: list[tuple[object, Course | View]] = [("course", self.course), *enumerate(self.views)]
        for owner, part in parts:
            arrays |= {f"{owner}.{each.name}": getattr(part, each.name) for each in fields(part)}
        return safetensors.numpy.save({name: np.ascontiguousarray(each) for name, each in arrays.items()})

    @classmethod
    def from_bytes(cls, content: object, info: "PolicyInfo", source: object) -> Self:
        """Read the monitor of the policy that `info` describes, from a run or a server."""
        try:
            arrays = safetensors.numpy.load(content)  # type: ignore[arg-type]
            settings = from_plain(MonitorSettings, json.loads(arrays["settings"].tobytes()), "its settings")
            course = Course(*(arrays[f"course.{each.name}"] for each in fields(Course)))
            numbers = range(len(settings.cameras))
            views = tuple(View(*(arrays[f"{at}.{each.name}"] for each in fields(View))) for at in numbers)
            monitor = cls(settings, course, views)
            if not (monitor._fits(info) and all(np.isfinite(each).all() for each in arrays.values())):
                raise ValueError("its parts do not fit one another, or the policy")
        except (KeyError, TypeError, ValueError, RobotstackError, safetensors.SafetensorError) as error:
            raise RobotstackError(
                f"The monitor of {source} is damaged, or of a later robotstack ({error!s:.200}). "
                "Make it again with `robotstack monitor RUN`."
            ) from error
        return monitor

    def _fits(self, info: "PolicyInfo") -> bool:
        course, settings = self.course, self.settings
        count, ticks, values = course.poses.shape
        signs = [*JOINT_SIGNS, *(f"{sign} {camera}" for sign in VIEW_SIGNS for camera in settings.cameras)]
        return bool(
            min(count, ticks, values) > 0
            and set(settings.cameras) <= set(info.cameras)
            and (not settings.absolute or values == len(info.action_names))
            and course.readings.shape in ((count, ticks, values), (count, ticks, 0))
            and course.scale.shape == course.hands.shape == (len(settings.names),) == (values,)
            and (course.scale > 0).all()
            and all(settings.limits[sign] > 0 for sign in signs)
            and all(view.weights.shape == (values + 1,) for view in self.views)
            and all(
                view.firsts.shape == view.lasts.shape == (len(view.firsts), *SHAPE) for view in self.views
            )
        )
