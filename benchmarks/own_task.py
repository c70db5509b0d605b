"""How well does the tutorial's task go from its file to a policy, with five sources dragged in Chromium?

python -m benchmarks.own_task OUT

The person is a script that misses by centimetres, corrects itself and pauses.
"""

import re
import time
from pathlib import Path

import numpy as np
import tyro

from benchmarks.generation import robotstack
from robotstack.data.dataset import episode_files
from robotstack.runtime.record import record
from tests.browser import until
from tests.runtime.mouse_user import at_the_page

TUTORIAL = Path(__file__).parent.parent / "docs" / "own-task.md"
SOURCES = 5


def stand_the_can_on_the_coaster(user, random):
    def settle():
        time.sleep(0.5 + random.exponential(0.3))
        until(lambda: user.operator._unasked > 0.2)

    def move(axes, missing):
        """`missing` gives the way that is left. A long drag misses, and a second one corrects it."""
        for tolerance in (0.02, 0.006, 0.006):
            for axis in axes:
                if abs(way := missing()["xyz".index(axis)]) > tolerance:
                    way += random.normal(0, 0.002 + 0.08 * abs(way))
                    user.slide("right", axis, way, random.uniform(0.5, 1.2))
                    settle()

    def place(name):
        return user.robot.data.body(name).xpos.copy()

    user.start()
    for label in random.permutation(["Point right down", "Open right"]).tolist():
        user.press(label)
        settle()
    move(random.permutation(["x", "y"]), lambda: place("can") - user.tips("right"))
    move("z", lambda: place("can") - user.tips("right"))
    user.press("Close right")
    settle()
    user.slide("right", "z", random.uniform(0.06, 0.1))
    settle()
    move(random.permutation(["x", "y"]), lambda: place("coaster") - place("can"))
    move("z", lambda: place("coaster") - place("can") + (0, 0, 0.036))
    user.press("Open right")
    settle()
    user.slide("right", "z", random.uniform(0.06, 0.1))
    settle()
    done = not user.operator._keep.disabled
    user.press("Keep" if done else "Discard")
    until(lambda: not user.operator._running)
    return done


def main(out: Path, /, rollouts: int = 50, workers: int = 1):
    out.mkdir(parents=True, exist_ok=True)
    (task := out / "coaster.toml").write_text(re.search(r"```toml\n(.*?)```", TUTORIAL.read_text(), re.S)[1])
    shown, random = out / "shown", np.random.default_rng(0)

    def play(user):
        kept = len(episode_files(shown))
        while kept < SOURCES:
            kept += stand_the_can_on_the_coaster(user, random)

    if len(episode_files(shown)) < SOURCES:
        with at_the_page(play, out / "profile"):
            record(str(task), shown, SOURCES, operator="mouse", frame_every=40, workers=workers)
    robotstack("data", "generate", shown, "--episodes", 200, "--out", out / "many", "--workers", workers)
    robotstack("train", "act", "--data", out / "many", "--out", out / "run")
    robotstack("eval", out / "run", "--episodes", rollouts, "--out", out / "eval", "--workers", workers)


if __name__ == "__main__":
    tyro.cli(main)
