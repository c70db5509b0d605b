"""Plays a person at the page of `--operator mouse`, with real pointer events in Chromium."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from robotstack.runtime import mouse
from robotstack.sim import viewer
from tests.browser import open_tab, until

_ARC = 0.65  # an arc's radius, as a share of its scale


class User:
    """Its hand is the pointer alone. It reads the simulator and the handles, as eyes would."""

    def __init__(self, operator, tab=None):
        self.operator, self.tab, self.robot = operator, tab, operator._robot

    def handle(self, side):
        return self.operator._handles[("left", "right").index(side)]

    def tips(self, side):
        return self.robot.data.site(f"cali_{side}_site1").xpos.copy()

    def start(self):
        self.press("Start")
        until(lambda: "Open right" in self.tab.text())
        self.tab.wait_for_frames()

    def press(self, label):
        self.tab.click(label)

    def drag(self, points, seconds):
        """Press at the first of these points of the scene, and let go at the last."""
        places = self._on_screen(points).tolist()
        self.tab.pointer("Moved", places[0], pressed=False)
        self.tab.pointer("Pressed", places[0])
        for place in places[1:]:
            time.sleep(seconds / len(places))
            self.tab.pointer("Moved", place)
        self.tab.pointer("Released", places[-1])

    def slide(self, side, axis, distance, seconds=0.5):
        """Drag the arrow of x, y or z."""
        along, middle = np.eye(3)["xyz".index(axis)], self.handle(side).goal()[0]
        self.drag(middle + np.outer(0.9 * mouse._ARROWS + _eased(seconds) * distance, along), seconds)

    def turn(self, side, axis, degrees, seconds=0.5):
        """Drag the arc of z (yaw), y (pitch) or x (roll), where no other arc or arrow crosses it."""
        middle, along = self.handle(side).goal()[0], np.linspace(15, 75, 13)
        others = [self._arc(side, other, np.linspace(0, 90, 30)) for other in "zyx" if other != axis]
        others += [middle + np.outer(np.linspace(0, 1.2, 12), each) * mouse._ARROWS for each in np.eye(3)]
        room = cdist(self._on_screen(self._arc(side, axis, along)), self._on_screen(np.vstack(others))).min(1)
        self.drag(self._arc(side, axis, along[room.argmax()] + np.linspace(0, degrees, 6)), seconds)

    def _arc(self, side, axis, degrees):
        handle, level, frame = self.handle(side), "zyx".index(axis), Rotation.identity()
        for arc in handle._parts[1 : level + 2]:
            frame = frame * Rotation.from_quat(arc.wxyz, scalar_first=True)
        first = _ARC * mouse._RINGS[level] * np.eye(3)[(3 - level) % 3]
        return handle.goal()[0] + (frame * Rotation.from_euler(axis, degrees[:, None], True)).apply(first)

    def _on_screen(self, points):
        canvas = "document.querySelector('canvas[data-engine]')"
        box = self.tab.evaluate(f"{canvas}.getBoundingClientRect().toJSON()")
        ahead = np.subtract(viewer._LOOK_AT, viewer._EYE)
        right = np.cross(ahead, (0, 0, 1))
        axes = np.array([right, np.cross(ahead, right), ahead])
        seen = np.subtract(points, viewer._EYE) @ (axes.T / np.linalg.norm(axes, axis=1))
        middle = np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])
        return middle + box["height"] / 2 / np.tan(viewer._FOV / 2) * seen[:, :2] / seen[:, 2:]


class UserWithoutBrowser(User):
    """It does to viser's buttons and handles what the page's messages would."""

    def start(self):
        self.press("Start")
        until(lambda: self._button("Discard").visible)

    def press(self, label):
        button = self._button(label)
        until(lambda: button.visible and not button.disabled)
        asyncio.run(button._impl.update_cb[0](None))

    def slide(self, side, axis, distance, seconds=0.5):
        arrows = self.handle(side)._parts[0]
        for step in np.diff(_eased(seconds)):
            time.sleep(seconds / len(_eased(seconds)))
            arrows.position = arrows.position + np.eye(3)["xyz".index(axis)] * step * distance

    def turn(self, side, axis, degrees, seconds=0.5):
        arc = self.handle(side)._parts[1 + "zyx".index(axis)]
        turned = Rotation.from_quat(arc.wxyz, scalar_first=True) * Rotation.from_euler(axis, degrees, True)
        arc.wxyz = turned.as_quat(scalar_first=True)
        time.sleep(seconds)

    def _button(self, label):
        buttons = self.operator._viewer.gui._gui_input_handle_from_uuid.values()
        return next(button for button in buttons if button.label == label)


def _eased(seconds):
    return (1 - np.cos(np.linspace(0, np.pi, max(4, round(8 * seconds))))) / 2


@contextmanager
def at_the_page(play, scratch=None):
    """While the block runs a command, `play(user)` runs beside it: in Chromium, given `scratch`."""
    opened, build = [], mouse.Mouse.__init__

    def built(self, *arguments):
        build(self, *arguments)
        opened.append(self)

    def person():
        operator = until(lambda: opened)[0]
        try:
            if operator and scratch:
                with open_tab(operator._viewer.address, scratch) as tab:
                    play(User(operator, tab))
            elif operator:
                play(UserWithoutBrowser(operator))
        except BaseException:
            operator._supervisor.press("q")
            raise

    with patch.object(mouse.Mouse, "__init__", built), ThreadPoolExecutor(1) as thread:
        playing = thread.submit(person)
        try:
            yield
        finally:
            opened.append(None)
        playing.result()
