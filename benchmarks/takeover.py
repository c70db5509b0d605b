"""Hand-overs at random moments, in real time, on a virtual rig with four arms and four cameras.

The keys are typed on a terminal, the cues are shown, and every rollout is recorded. The emulator's monitor
judges what reached the motors.

python benchmarks/takeover.py
"""

import os
import pty
import random
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import tyro

import robotstack as rs
from robotstack.core.chunks import ChunkExecutor, Execution
from robotstack.core.takeover import TakeOver
from robotstack.hardware.rig import Rig
from robotstack.hardware.virtual.launch import virtual_rig
from robotstack.hardware.virtual.options import VirtualOptions
from robotstack.runtime.demonstrations import FrameOptions
from robotstack.runtime.live_recording import LiveRecording
from robotstack.runtime.predictor import ProcessPredictor
from robotstack.runtime.session import Session

LETS_GO_AFTER = 0.5  # seconds from the key that hands back, whether or not the leaders hold by then
MOTOR_STEP = 2 * np.pi / 4096


def wandering_policy():
    """Each chunk leads to a random pose above the table, with the grippers anywhere."""
    draw = np.random.default_rng(0)
    middle, spread = [0, -0.8, 0.9, 0, 0, 0, 0.5], [0.5, 0.2, 0.2, 0.5, 0.4, 0.8, 0.5]

    def predict(observation):
        time.sleep(0.05)
        target = np.tile(middle, 2) + np.tile(spread, 2) * draw.uniform(-1, 1, 14)
        return np.linspace(observation.qpos, target, 50)

    return predict


@contextmanager
def on_a_terminal():
    """Yields its keyboard. What is written to standard error goes to its screen."""
    keyboard, terminal = pty.openpty()
    before = os.dup(0), os.dup(2)
    os.dup2(terminal, 0), os.dup2(terminal, 2)

    def watch():
        while True:
            os.read(keyboard, 65536)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield keyboard
    finally:
        os.dup2(before[0], 0), os.dup2(before[1], 2)


class Pedal(TakeOver):
    """Presses the key at random, until control has changed hands this often. Only the key decides."""

    def __init__(self, policy, session, rig, keyboard, hand_overs, seed):
        # The operator of a real rig, since the emulator's would press the pedal too.
        super().__init__(policy, Rig.operator(session.robot), session.supervisor.switch_pressed)
        session.supervisor.listen_for_switch(session.robot.spec.rate_hz)
        self.rig, self.keyboard, self.wanted, self.draw = rig, keyboard, hand_overs, random.Random(seed)
        self.hand_overs = self.presses = self.ticks = 0
        self.next_press, self.in_hand, self.began = 50, False, None

    def reset(self):
        super().reset()
        self.rig.ask("stand_by")

    def act(self, observation, step):
        self.ticks, self.began, self.ended = self.ticks + 1, self.began or observation.time, observation.time
        if self.ticks >= self.next_press:
            if self.hand_overs >= self.wanted:
                return None
            os.write(self.keyboard, b"b")
            self.presses, self.next_press = self.presses + 1, self.ticks + self.draw.randint(40, 130)
            if self.in_hand:
                self.rig.ask("let_go", after=LETS_GO_AFTER)
        action = super().act(observation, step)
        in_hand = self.intervening and not self.awaiting_operator
        if self.in_hand and not in_hand:
            self.rig.ask("wish", has_control=False)
        self.hand_overs, self.in_hand = self.hand_overs + (in_hand != self.in_hand), in_hand
        return action


def main(hand_overs: int = 100, seed: int = 0, lockstep: bool = False):
    """`--lockstep` is for a busy machine, on which the rate means nothing."""
    from takeover import wandering_policy  # by its module's name, so that the child can find it

    options = VirtualOptions(rendered=False, speed=1.0, lockstep=lockstep)
    with tempfile.TemporaryDirectory() as folder, virtual_rig(f"{folder}/rig.toml", options) as rig:
        with on_a_terminal() as keyboard, Session(rig.path) as session:
            robot = session.robot
            recording = LiveRecording(session, Path(folder, "data"), FrameOptions())
            with closing(ProcessPredictor(wandering_policy, 14, robot.clock)) as predictor:
                predictor.warm_up(robot.observe())
                policy = ChunkExecutor(predictor, (), robot.spec, Execution())
                pedal = Pedal(policy, session, rig, keyboard, hand_overs, seed)
                threading.Timer(2.0, os.write, (keyboard, b"\n")).start()  # the consent to move
                played = recording.play(pedal, seed, 100_000)
                recording.keep(played, seed, "benchmark")
        arms = rig.ask("report", goals=True)
        (episode,) = rs.open_dataset(Path(folder, "data"))
        changes = np.flatnonzero(np.diff(episode.intervention))
        asked = np.abs(episode.action[changes + 1] - episode.applied_action[changes])

    releases = arms["leader_left"]["torque_cuts"][0]
    print(
        f"{pedal.presses} presses made {len(changes)} hand-overs; the leaders were released {releases} times"
    )
    print(f"Largest change that a new controller asked for, before the guard: {asked.max():.4f}")
    limit = rig.config.limits.speed / rig.config.rate_hz
    for name, arm in arms.items():
        text = f"{name}: largest jump of a goal {max(arm['jump']):.4f} rad"
        if name.startswith("leader"):
            print(f"{text}, {'FELL' if arm['unsupported'] else 'never unsupported'}")
            continue
        times = np.array([goal[0] for goal in arm["goals"] if pedal.began <= goal[0] <= pedal.ended])
        gaps = np.diff(times)
        print(
            f"{text} (the limit is {limit:.4f}, and a motor's step {MOTOR_STEP:.4f}), "
            f"torque lost {sum(arm['torque_cuts'][:6])} times; "
            f"{1 / gaps.mean():.2f} Hz over {gaps.sum():.0f} s, "
            f"{np.mean(gaps <= 0.025):.2%} of ticks within 25 ms, the worst {gaps.max() * 1e3:.0f} ms"
        )


if __name__ == "__main__":
    tyro.cli(main)
