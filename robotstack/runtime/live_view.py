"""This module shows a robot's cameras, joints and actions in Rerun, while it runs."""

from pathlib import Path

import numpy as np

from robotstack.core.environment import variables
from robotstack.core.messages import RobotstackError, require_extra
from robotstack.core.robot import Observation, RobotSpec

WINDOW = "window"
_RATE_HZ = 5
_MAX_WIDTH = 320  # pixels; larger frames are thinned, so that showing them takes little of a tick
_NO_ANALYTICS = {"CI": "1", "FORCE_RERUN_ANALYTICS": None}
"""Rerun's only switch outside the user's own settings. Other libraries read CI too, so it is set briefly."""


class LiveView:
    @variables(_NO_ANALYTICS)
    def __init__(self, target: str, spec: RobotSpec) -> None:
        """`target` is `window`, or the name of an .rrd file to write."""
        require_extra("rerun", "view")
        import rerun

        if target != WINDOW and not target.endswith(".rrd"):
            raise RobotstackError(f"--view is {target!r}. Give {WINDOW}, or the name of an .rrd file.")
        self.period = max(1, round(spec.rate_hz / _RATE_HZ))
        self._rerun, self._spec, self._rows = rerun, spec, 0
        self._stream = rerun.RecordingStream("robotstack")
        if target == WINDOW:
            self._stream.spawn(hide_welcome_screen=True)  # which would fetch examples from its maker
        else:
            self._stream.save(Path(target).expanduser())
        for name, labels in (("qpos", spec.joint_names), ("action", spec.action_names)):
            self._stream.log(name, rerun.SeriesLines(names=list(labels)), static=True)

    def show(self, index: int, observation: Observation, action: np.ndarray) -> None:
        """Call this for every row of an episode. Only one in `period` is drawn."""
        self._rows += 1
        if index % self.period:
            return
        self._stream.set_time("time", duration=self._rows / self._spec.rate_hz)
        self._stream.log("qpos", self._rerun.Scalars(observation.qpos))
        self._stream.log("action", self._rerun.Scalars(action))
        for camera, image in observation.images.items():
            stride = -(-image.shape[1] // _MAX_WIDTH)
            self._stream.log(f"cameras/{camera}", self._rerun.Image(image[::stride, ::stride]))

    def close(self) -> None:
        self._stream.disconnect()
