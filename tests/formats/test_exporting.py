import errno
import json

import cv2
import h5py
import numpy as np
import pytest
from pyarrow import parquet

import robotstack as rs
from robotstack.core import files
from tests.commands import call, contents, refusal
from tests.data import aloha_files
from tests.data.recordings import write_dataset
from tests.formats.sources import TEXT


def read_aloha(path):
    """As the original loaders do."""
    with h5py.File(path) as file:
        names = ("action", "observations/qpos", "observations/qvel", "observations/effort", "base_action")
        arrays = {name: file[name][()] for name in names if name in file} | {"sim": file.attrs["sim"]}
        decode = (lambda row: cv2.imdecode(row, 1)) if file.attrs.get("compress") else np.asarray
        return arrays, {
            name: np.stack(list(map(decode, rows))) for name, rows in file["observations/images"].items()
        }


@pytest.mark.parametrize(("variant", "flags"), [("act_sim", ()), ("mobile", ("--jpeg",))])
@pytest.mark.parametrize("between", ["lerobot", "robotstack"])
def test_aloha_s_files_come_back(variant, flags, between, tmp_path):
    aloha_files.write_folder(tmp_path / "a", variant, 2)
    assert call("data", "convert", tmp_path / "a", tmp_path / "b", "--to", between) == 0
    assert call("data", "convert", tmp_path / "b", tmp_path / "c", "--to", "aloha", *flags) == 0
    for name in ("episode_0.hdf5", "episode_1.hdf5"):
        (arrays, frames), (returned, decoded) = (read_aloha(tmp_path / folder / name) for folder in "ac")
        np.testing.assert_equal(returned, arrays)
        assert returned["action"].dtype == np.float32 and decoded.keys() == frames.keys()
        for camera, images in decoded.items():
            assert np.abs(images.astype(int) - frames[camera]).mean() < 3
            assert np.allclose(aloha_files.red_patch(images[0]), aloha_files.RED, atol=8)
            assert np.allclose(images[:, -8:].mean((1, 2, 3)), list(map(aloha_files.grey, range(12))), atol=4)


def test_our_export_holds_what_lerobot_reads_and_comes_back_with_no_option(tmp_path, capsys):
    ours = rs.open_dataset(write_dataset(tmp_path / "a"))
    assert call("data", "convert", ours.path, tmp_path / "b", "--to", "lerobot", "--task", TEXT) == 0
    assert "snapshots" in capsys.readouterr().out
    actions = np.concatenate([episode.applied_action for episode in ours], dtype=np.float32)
    table = parquet.read_table(tmp_path / "b/data")
    assert np.array_equal(table["action"].to_pylist(), actions) and table["index"].to_pylist() == list(
        range(36)
    )
    stats = json.loads((tmp_path / "b/meta/stats.json").read_text())
    assert np.allclose(
        [stats["action"]["mean"], stats["action"]["std"]], [actions.mean(0), actions.std(0)], atol=1e-6
    )
    assert np.shape(stats["observation.images.top"]["mean"]) == (3, 1, 1)
    assert call("data", "convert", tmp_path / "b", tmp_path / "c") == 0
    back = rs.open_dataset(tmp_path / "c")[2]
    assert back.info.spec.name == ours.spec.name and back.info.task == TEXT
    for name in ("action", "applied_action", "qpos", "qvel", "time", "reward", "success"):
        assert np.allclose(back.column(name), ours[2].column(name), atol=1e-6), name


@pytest.mark.parametrize("to", ["lerobot", "aloha", "robotstack"])
def test_a_full_disk_leaves_nothing_whole_and_the_command_continues(to, tmp_path, capsys, monkeypatch):
    source, publish, published = aloha_files.write_folder(tmp_path / "in", "act_sim"), files.publish, []

    def watched(partial, path):
        if full and path.name in ("episode_1.hdf5", "file-001.mp4"):
            raise OSError(errno.ENOSPC, "No space left on device")
        published.append(path.name)
        publish(partial, path)

    monkeypatch.setattr(files, "publish", watched)
    full, command = True, ["data", "convert", source, tmp_path / "out", "--to", to]
    assert "No space left" in refusal(capsys, *command)
    assert [path.name for path in (tmp_path / "out").iterdir() if not path.name.startswith(".")] == []
    assert "unfinished" in refusal(capsys, "data", "convert", tmp_path / "out", tmp_path / "next")
    full = False
    assert call(*command) == 0
    assert published.count("file-000.mp4" if to == "lerobot" else "episode_0.hdf5") == 1
    assert call(*command[:3], tmp_path / "unbroken", *command[4:]) == 0
    assert call(*command) == 0 and "already" in capsys.readouterr().err
    whole, unbroken = (
        {path.relative_to(tmp_path / name): data for path, data in contents(tmp_path / name).items()}
        for name in ("out", "unbroken")
    )
    assert whole == unbroken


def test_destinations_and_sources_that_cannot_work_are_refused(tmp_path, capsys):
    source, other = write_dataset(tmp_path / "a", every=4), write_dataset(tmp_path / "b", 1)
    before = contents(tmp_path)
    assert "already holds other files" in refusal(capsys, "data", "convert", source, other)
    assert "change its source" in refusal(capsys, "data", "convert", source, source / "inner")
    assert "an export needs all" in refusal(
        capsys, "data", "convert", source, tmp_path / "c", "--to", "aloha"
    )
    assert "Leave those options out" in refusal(
        capsys, "data", "convert", source, tmp_path / "c", "--colours", "bgr"
    )
    assert contents(tmp_path) == before
