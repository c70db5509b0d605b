"""Through any chain of commands, every value stays with its joint, camera and time, or the command refuses.

A `Truth` follows each chain without our code. Every column has a curve of its own, and every frame shows its
camera, its episode and its row as three greys.
"""

import json
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import zarr
from scipy.interpolate import make_interp_spline

import robotstack as rs
from robotstack.core.loop import Transition
from robotstack.datatools.selection import merge_datasets
from robotstack.datatools.trimming import trim_dataset
from tests.commands import call, follow
from tests.data.recordings import SPEC, save
from tests.formats.layouts import hdf5

RATES, SIZES = (10, 20, 25, 30, 50), ((16, 48), (24, 48), (32, 96))
JOINTS = ("waist", "shoulder", "elbow", "left_wrist", "right_wrist", "gripper")
CAMERAS = ("top", "left_wrist", "right_wrist", "low")
GREY = 8  # levels from one number to the next


@dataclass(frozen=True)
class Take:
    number: int
    recorded_at: float
    seconds: np.ndarray
    """When each row happened."""
    slack: float
    """The seconds by which a frame may be from its row, since resampling takes the nearest."""
    qpos: dict
    action: dict

    def at(self, seconds, slack=0.0):
        def moved(columns):
            line = min(1, len(self.seconds) - 1)
            return {
                name: make_interp_spline(self.seconds, own, line)(seconds) for name, own in columns.items()
            }

        return Take(
            self.number, self.recorded_at, seconds, self.slack + slack, moved(self.qpos), moved(self.action)
        )


@dataclass(frozen=True)
class Truth:
    takes: list
    cameras: dict
    """The number that each camera's frames show."""
    rate: float
    size: tuple

    def resampled(self, rate):
        def again(take):
            return take.at(np.arange(take.seconds[0], take.seconds[-1] + 1e-7, 1 / rate), 0.5 / self.rate)

        return self if rate == self.rate else replace(self, takes=list(map(again, self.takes)), rate=rate)

    def check(self, folder):
        dataset = rs.open_dataset(folder)
        assert (dataset.rate_hz, dataset.cameras) == (self.rate, dict.fromkeys(self.cameras, self.size))
        for episode, take in zip(dataset, self.takes, strict=True):
            assert (episode.joint_names, episode.action_names) == (tuple(take.qpos), tuple(take.action))
            np.testing.assert_allclose(episode.qpos.T, list(take.qpos.values()), atol=1e-5)
            np.testing.assert_allclose(episode.action.T, list(take.action.values()), atol=1e-5)
            if (times := episode.times) is not None:
                np.testing.assert_allclose(times, take.seconds, atol=1e-6)
            for camera, number in self.cameras.items():
                for row in episode.frame_rows:
                    *shown, moment = numbers_in(episode.image(camera, row))
                    assert shown == [number, take.number]
                    assert abs(moment / take.recorded_at - take.seconds[row]) <= take.slack + 1e-6


def frame(size, *numbers):
    greys = np.repeat(np.array(numbers) * GREY + 16, size[1] // 3).astype(np.uint8)
    return np.broadcast_to(greys[:, None], (*size, 3)).copy()


def numbers_in(image):
    return [round((float(np.median(third)) - 16) / GREY) for third in np.array_split(image, 3, 1)]


class Chain:
    def __init__(self, seed, folder):
        self.random, self.root, self.takes, self.folders = np.random.default_rng(seed), folder, 0, 0
        cameras = self.some(CAMERAS, 1)[:3]
        joints = self.some(JOINTS, 3)
        self.folder, self.truth = self.record(joints, joints, {name: CAMERAS.index(name) for name in cameras})

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def some(self, names, least):
        return self.random.permutation(list(names))[: self.random.integers(least, len(names) + 1)].tolist()

    def new_folder(self):
        self.folders += 1
        return self.root / f"it's set {self.folders}"

    def record(self, joints, actions, cameras):
        """Write a few episodes in some format. The robot waits at both ends of each."""
        rate, takes = self.pick(RATES), []
        for self.takes in range(self.takes + 1, self.takes + self.random.integers(2, 5)):  # noqa: B020
            rows = np.arange(self.random.integers(14, 24))
            progress = np.clip(rows - self.random.integers(5), 0, 9)
            curves = {
                name: np.sin(self.random.uniform(0, 6) + 0.3 * progress) for name in (*joints, *actions)
            }
            qpos, action = {n: curves[n] for n in joints}, {n: curves[n] + 0.05 for n in actions}
            takes.append(Take(self.takes, rate, rows / rate, 0.0, qpos, action))
        folder, truth = self.new_folder(), Truth(takes, cameras, rate, self.pick(SIZES))
        self.pick([self.write_ours, self.write_ours, self.write_theirs, self.write_theirs])(folder, truth)
        return folder, truth

    def write_ours(self, folder, truth):
        every, first = self.pick([1, 1, 2]), truth.takes[0]
        bounds = {"action_low": (-3,) * len(first.action), "action_high": (3,) * len(first.action)}
        names = {"joint_names": tuple(first.qpos), "action_names": tuple(first.action)}
        cameras = dict.fromkeys(truth.cameras, truth.size)
        spec = replace(SPEC, rate_hz=truth.rate, cameras=cameras, **names, **bounds)
        for number, take in enumerate(truth.takes):
            steps = []
            for row, (qpos, action) in enumerate(zip(table(take.qpos), table(take.action), strict=True)):
                shown = truth.cameras.items() if row % every == 0 else ()
                images = {name: frame(truth.size, own, take.number, row) for name, own in shown}
                seen = rs.Observation(qpos, images, take.seconds[row])
                steps.append(Transition(row, seen, action, rs.Step(action), seen))
            save(folder / f"episode_{number}.hdf5", steps, spec=spec)

    def write_theirs(self, folder, truth):
        """As a file for each episode, or as one table of all in HDF5 or in Zarr."""
        episodes, first = [], truth.takes[0]
        for take in truth.takes:
            arrays = {"data/cmd": table(take.action), "data/q": table(take.qpos)}
            for name, own in truth.cameras.items():
                frames = np.stack(
                    [frame(truth.size, own, take.number, row) for row in range(len(take.seconds))]
                )
                arrays[f"data/{name}"] = self.pick([frames, frames / 255])
            episodes.append(arrays)
        mapping = {
            "action": "data/cmd",
            "qpos": "data/q",
            "rate": truth.rate,
            "units": "radians",
            "colours": "rgb",
        }
        mapping |= {"joint_names": list(first.qpos), "action_names": list(first.action)}
        mapping["cameras"] = [f"{name}=data/{name}" for name in truth.cameras]
        whole = {key: np.concatenate([own[key] for own in episodes]) for key in episodes[0]}
        whole["meta/episode_ends"] = np.cumsum([len(take.seconds) for take in truth.takes])
        match layout := self.pick(["files", "table", "zarr"]):
            case "files":
                for number, arrays in enumerate(episodes):
                    hdf5(folder / f"take{9 + number}.h5", arrays)
            case "table":
                hdf5(folder / "all.h5", whole)
            case "zarr":
                store = zarr.open_group(folder, zarr_format=2)
                for key, values in whole.items():
                    store.create_array(key, data=values, chunks=(16, *values.shape[1:]))
        mapping |= {} if layout == "files" else {"episode_ends": "meta/episode_ends"}
        (folder / "mapping.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in mapping.items()))

    def convert(self, to):
        """Return a command's words, without its folders, and what it should make."""
        truth, flags = self.truth, ["--to", to]
        flags += ["--jpeg"] * (to == "aloha" and self.pick([0, 1]))
        if self.pick([0, 1]):
            truth = truth.resampled(rate := self.pick(RATES))
            flags += ["--resample", rate]
        if self.pick([0, 1]):
            truth = replace(truth, size=self.pick(SIZES))
            flags += ["--image-size", *truth.size]
        if self.pick([0, 1]):
            names = dict(zip(self.some(CAMERAS, 4), self.some(truth.cameras, 1), strict=False))
            truth = replace(truth, cameras={new: truth.cameras[old] for new, old in names.items()})
            flags += ["--keep-cameras", *(f"{new}={old}" for new, old in names.items())]
        if way := self.pick([None, "names", "keep"]):
            old = list(truth.takes[0].qpos)
            names = dict(
                zip(self.some(JOINTS, 6), old if way == "names" else self.some(old, 3), strict=False)
            )
            entries = [f"{new}={own}" for new, own in names.items()]
            flags += ["--joint-names", *names, "--action-names", *names] * (way == "names")
            flags += ["--keep-joints", *entries, "--keep-actions", *entries] * (way == "keep")
            truth = replace(truth, takes=[renamed(take, names) for take in truth.takes])
        return ["convert", self.folder], flags, truth

    def trim(self):
        cuts = trim_dataset(self.folder, keep_before=0, keep_after=0)
        takes = [take.at(take.seconds[cut.rows]) for take, cut in zip(self.truth.takes, cuts, strict=True)]
        return (
            ["trim", self.folder, "--keep-before", 0, "--keep-after", 0, "--out"],
            [],
            replace(self.truth, takes=takes),
        )

    def select(self):
        kept = sorted(self.some(range(len(self.truth.takes)), 1))
        takes = [self.truth.takes[number] for number in kept]
        return ["select", self.folder, "--keep", *kept, "--out"], [], replace(self.truth, takes=takes)

    def merge(self):
        """The other dataset has another order of columns, other names for the cameras, and maybe more."""
        truth, joints = self.truth, list(self.truth.takes[0].qpos)
        shuffled, names = self.some(joints, len(joints)), self.some(truth.cameras, len(truth.cameras))
        aliases = {"cam_high" if name == "top" else f"cam_{name}": truth.cameras[name] for name in names}
        other, theirs = self.record(shuffled, shuffled, aliases)
        rate, size = min(truth.rate, theirs.rate), tuple(map(min, truth.size, theirs.size))
        added = [renamed(take, {name: name for name in joints}) for take in theirs.resampled(rate).takes]
        folders = [str(self.folder), str(other)]
        with pytest.raises(rs.RobotstackError) as refusal:
            merge_datasets(folders, self.new_folder())
        for command in follow(str(refusal.value)):
            folders[folders.index(command[2])] = command[3]
        return (
            ["merge", *folders, "--out"],
            [],
            Truth(truth.resampled(rate).takes + added, truth.cameras, rate, size),
        )


def table(columns):
    return np.transpose(list(columns.values()))


def renamed(take, names):
    qpos, action = ({new: own[old] for new, old in names.items()} for own in (take.qpos, take.action))
    return replace(take, qpos=qpos, action=action)


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 50))]
)
def test_every_value_stays_with_its_joint_camera_and_time(seed, tmp_path, capsys):
    chain = Chain(seed, tmp_path)
    chain.truth.check(chain.folder)
    exports = [partial(chain.convert, to) for to in ("robotstack", "lerobot", "aloha")]
    for step in chain.random.permutation([*exports, chain.trim, chain.select, chain.merge]):
        words, flags, truth = step()
        if call("data", *words, out := chain.new_folder(), *flags) == 0:
            truth.check(out)
            chain.folder, chain.truth = out, truth
        else:  # the one good reason: an export of rows that lack frames
            assert "an export needs all" in capsys.readouterr().err
            chain.truth.check(chain.folder)
