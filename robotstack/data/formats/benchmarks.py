"""The HDF5 files of two benchmarks: robomimic's, and D4RL's kitchen."""

import json
import re
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from robotstack.data.episode import EpisodeInfo
from robotstack.data.formats.foreign import TASK_NOTE, Camera, ForeignEpisode, Source, plain_spec
from robotstack.data.hdf5 import MAX_READ_BYTES, StoredArray, damage_reported

MODEL_NOTE = "robosuite_model"
"""The key, in an episode's notes, of the MJCF in which its `state` column can be rendered."""

_PROPRIOCEPTION = re.compile(r"robot\d_(eef_pos|eef_quat|gripper_qpos)")
_D4RL_RATE = 12.5  # 40 physics steps of 2 ms
_D4RL_JOINTS, _D4RL_WIDTHS = 9, (30, 59, 60)  # the arm, then the objects, then perhaps the goal


def _vetted(file: h5py.File, name: str) -> h5py.Dataset:
    StoredArray(file, name)  # which refuses one that lies in another file, or claims more than it holds
    return file[name]


def _numbers(file: h5py.File, name: str) -> np.ndarray:
    if (dataset := _vetted(file, name)).nbytes > MAX_READ_BYTES:
        raise ValueError(f"/{name} is over the limit of {MAX_READ_BYTES / 1e6:.0f} MB")
    return dataset[...]


def read_robomimic(path: Path, file: h5py.File) -> Source:
    demos = sorted(
        (name for name in file["data"] if re.fullmatch(r"demo_\d+", name)), key=lambda n: int(n[5:])
    )
    settings = dict(json.loads(file["data"].attrs["env_args"]))
    task, rate = str(settings["env_name"]), dict(settings.get("env_kwargs", {})).get("control_freq")

    def frame(name: str, row: int) -> np.ndarray:
        with damage_reported(path, f"/{name}: "):
            return file[name][row]

    def episode(index: int) -> ForeignEpisode:
        group = f"data/{demos[index]}"
        with damage_reported(path, f"{demos[index]}: "):
            columns = {"action": _numbers(file, f"{group}/actions")}
            for ours, theirs in ("state", "states"), ("reward", "rewards"):
                if theirs in file[group]:
                    columns[ours] = _numbers(file, f"{group}/{theirs}")
            views, parts = {}, {}
            for key in file[group].get("obs", ()):
                array = _vetted(file, name := f"{group}/obs/{key}")
                if _PROPRIOCEPTION.fullmatch(key):
                    parts[key] = _numbers(file, name)
                elif array.ndim == 4 and array.shape[3] == 3:
                    if len(array) != len(columns["action"]):
                        raise ValueError(f"{key} has {len(array)} frames for {len(columns['action'])} rows")
                    views[key.removesuffix("_image")] = Camera(array.shape[1:3], partial(frame, name))
            if parts:
                columns["qpos"] = np.hstack(list(parts.values()))
            joints = [f"{key}_{number}" for key, part in parts.items() for number in range(part.shape[-1])]
            spec = plain_spec(
                columns, list(views), float(rate or 1), name=f"robomimic/{task}", joint_names=joints
            )
            model = file[group].attrs.get("model_file", "")
            notes = {TASK_NOTE: task, MODEL_NOTE: model.decode() if isinstance(model, bytes) else str(model)}
            return ForeignEpisode(path, EpisodeInfo(spec, notes=notes), columns, views)

    notes = (
        "The hands' poses and grippers become qpos. Other observations, next_obs and masks are left out.",
    )
    return Source("robomimic", len(demos), episode, () if rate else ("rate",), notes)


def read_d4rl(path: Path, file: h5py.File) -> Source:
    """One table of steps, in which a flag ends each episode."""
    states, actions, rewards = (_numbers(file, name) for name in ("observations", "actions", "rewards"))
    if actions.shape[1:] != (_D4RL_JOINTS,) or states.shape not in [(len(actions), n) for n in _D4RL_WIDTHS]:
        raise ValueError(f"of D4RL's data only the kitchen is read, and its observations are {states.shape}")
    ends = np.zeros(len(actions), bool)
    for name in ("terminals", "timeouts") if "timeouts" in file else ("terminals",):
        ends |= _numbers(file, name).reshape(len(actions)).astype(bool)
    ends[-1:] = True
    bounds = [0, *(np.flatnonzero(ends) + 1)]

    def episode(index: int) -> ForeignEpisode:
        rows = slice(bounds[index], bounds[index + 1])
        columns = {"action": actions[rows], "qpos": states[rows, :_D4RL_JOINTS], "state": states[rows]}
        columns["reward"] = rewards.reshape(-1)[rows]
        with damage_reported(path, f"episode {index}: "):
            return ForeignEpisode(
                path, EpisodeInfo(plain_spec(columns, (), _D4RL_RATE, name="d4rl/kitchen")), columns
            )

    note = "It has only state, and an action of 1 is 2 rad/s there but 2 pi rad/s in our kitchen."
    return Source("D4RL", len(bounds) - 1, episode, notes=(note,))
