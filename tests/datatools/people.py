"""Teleoperation as a person gives it, and the faults that a recorder may add to it."""

import dataclasses
from pathlib import Path

import h5py
import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.signal import lfilter

from robotstack.data.array_episode import ArrayEpisode
from robotstack.data.episode import EpisodeInfo
from tests.data.recordings import SPEC

NAMES = ("pan", "lift", "elbow", "flex", "roll", "gripper")
_POSES = np.array(
    [[0, -1, 1, 0.8, 0], [0.5, 0.2, -0.2, 1.1, 0.4], [0.3, -0.4, 0.3, 0.6, 0.1], [-0.5, 0, 0.1, 1, -0.3]]
)


def teleoperated(seed, rate=30, lag=0.1):
    """Return the action and the joints of a pick and a place, by a servo that lags and sags."""
    random = np.random.default_rng(seed)
    times = np.r_[0, np.cumsum(random.uniform(0.9, 1.6, 3))]
    clock = np.arange(0, times[-1], 1 / rate)
    arm = PchipInterpolator(times, _POSES + random.normal(0, 0.08, _POSES.shape))(clock)
    holding = (times[1] < clock) & (clock < times[-1] - 0.4)
    action = np.c_[arm + random.normal(0, 0.002, arm.shape), ~holding]
    kept = np.exp(-1 / (rate * lag))  # the share of its distance from the target that is left after a row
    qpos = lfilter([0, 1 - kept], [1, -kept], action - action[0], axis=0) + action[0]
    qpos[:, 1] -= 0.04 * np.cos(qpos[:, 1])
    qpos[:, -1] = qpos[:, -1].clip(random.uniform(0.2, 0.6))  # the fingers stop at the object
    return action, qpos


def later(values, rows):
    """Return, for each row, the one that comes so many later."""
    return values[np.clip(np.arange(len(values)) + rows, 0, len(values) - 1)]


def waiting(values, rows):
    return np.r_[np.repeat(values[:1], rows, 0), values]


def changed(values, column, gain=1, offset=0):
    values = values.copy()
    values[:, column] = values[:, column] * gain + offset
    return values


def as_episodes(pairs, names=NAMES, rate=30, folder="data", **spec):
    low, high = (-3,) * len(names), (3,) * len(names)
    spec = {"joint_names": names, "action_names": names, "action_low": low, "action_high": high} | spec
    info = EpisodeInfo(dataclasses.replace(SPEC, rate_hz=rate, **spec))
    return [
        ArrayEpisode(Path(folder, f"episode_{number}.hdf5"), info, {"action": action, "qpos": qpos})
        for number, (action, qpos) in enumerate(pairs)
    ]


def write_takes(folder, pairs, mapped=True):
    """Write another tool's files, and return the flags that read them, unless a mapping.toml does."""
    folder.mkdir()
    for number, (action, qpos) in enumerate(pairs):
        with h5py.File(folder / f"take{number}.h5", "w") as file:
            file["command"], file["joints"] = action, qpos
            file["top"] = np.arange(len(qpos), dtype="u1")[:, None, None, None] + np.full((8, 8, 3), 20, "u1")
    settings = {"action": "command", "qpos": "joints", "rate": 30, "actions": "absolute"}
    if mapped:
        settings |= {"joint_names": list(NAMES), "action_names": list(NAMES)}
        (folder / "mapping.toml").write_text(
            "".join(f"{key} = {value!r}\n" for key, value in settings.items())
        )
    return [] if mapped else [word for key, value in settings.items() for word in (f"--{key}", value)]
