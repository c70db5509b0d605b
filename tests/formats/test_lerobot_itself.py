"""Against LeRobot itself. LEROBOT_PYTHON is the Python of an environment with lerobot[dataset,training]."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import robotstack as rs
from tests.commands import call
from tests.data.aloha_files import picture
from tests.data.recordings import write_dataset
from tests.formats import so_arms, sources
from tests.robots.test_lerobot import robotstack_in_lerobot
from tests.shared_files import CHECKOUT

PYTHON = os.environ.get("LEROBOT_PYTHON")
SIDE = Path(__file__).with_name("lerobot_side.py")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="LEROBOT_PYTHON is not set")]


def in_lerobot(folder, *arguments):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub"), "PYTHONSAFEPATH": "1"}
    subprocess.run([PYTHON, *map(str, arguments)], check=True, cwd=folder, env=os.environ | offline)


def train_act(folder, data):
    flags = (
        f"--dataset.repo_id=local/export --dataset.root={data} --dataset.video_backend=pyav "
        "--policy.type=act --policy.device=cpu --policy.push_to_hub=false "
        "--policy.pretrained_backbone_weights=null "
        "--policy.chunk_size=5 --policy.n_action_steps=5 --policy.dim_model=64 --policy.dim_feedforward=64 "
        "--steps=3 --batch_size=2 --num_workers=0 --output_dir=run"
    )
    in_lerobot(folder, "-m", "lerobot.scripts.lerobot_train", *flags.split())
    return folder / "run/checkpoints/last/pretrained_model"


def test_it_loads_our_export_and_trains_act_on_it(tmp_path):
    ours, export = rs.open_dataset(write_dataset(tmp_path / "ours")), tmp_path / "export"
    assert call("data", "convert", ours.path, export, "--to", "lerobot", "--task", sources.TEXT) == 0
    in_lerobot(tmp_path, SIDE, "read", export, "seen.npz")
    seen = np.load(tmp_path / "seen.npz")
    assert np.array_equal(seen["action"], np.concatenate([e.applied_action for e in ours], dtype=np.float32))
    assert (
        set(seen["task"]) == {sources.TEXT}
        and seen["episode_index"].tolist() == np.repeat(range(3), 12).tolist()
    )
    frames = seen["observation.images.top"].transpose(0, 2, 3, 1) * 255
    assert np.abs(frames - [picture(row % 12) for row in range(36)]).mean((1, 2, 3)).max() < 3
    assert (train_act(tmp_path, export) / "model.safetensors").exists()


def test_we_read_what_it_wrote_frame_for_frame(tmp_path):
    frames = np.concatenate([sources.frames(number) for number in range(3)]).repeat(2, 1).repeat(2, 2)
    actions = np.concatenate([sources.actions(number) for number in range(3)])
    np.savez(
        tmp_path / "given.npz", frames=frames, action=actions, lengths=sources.LENGTHS, task=sources.TEXT
    )
    in_lerobot(tmp_path, SIDE, "write", tmp_path / "theirs", "given.npz")
    in_lerobot(tmp_path, SIDE, "read", tmp_path / "theirs", "seen.npz")
    assert len(list(tmp_path.glob("theirs/videos/*/*/*.mp4"))) == 1
    flags = ["--colours", "rgb", "--units", "radians", "--lossless"]
    assert call("data", "convert", tmp_path / "theirs", tmp_path / "ours", *flags) == 0
    ours = rs.open_dataset(tmp_path / "ours")
    assert tuple(map(len, ours)) == sources.LENGTHS and ours[2].info.task == sources.TEXT
    assert np.array_equal(np.concatenate([episode.action for episode in ours]), actions)
    decoded = np.stack([episode.image("top", row) for episode in ours for row in range(len(episode))])
    theirs = np.load(tmp_path / "seen.npz")["observation.images.top"].transpose(0, 2, 3, 1) * 255
    errors = np.abs(decoded - theirs).mean((1, 2, 3))
    assert errors.max() < 2.5  # its decoder rounds down, and one frame off would be 5


@pytest.mark.parametrize("units", ["degrees", "normalised"])
def test_its_so101_s_recording_and_checkpoint_take_that_arm_to_the_recorded_ticks(units, tmp_path):
    ticks, data = so_arms.ticks(24), tmp_path / "recording"
    rig = so_arms.on_motors(tmp_path, units, lambda text: text.replace("koch_", "so101_"))
    np.savez(tmp_path / "given.npz", ticks=ticks)
    in_lerobot(tmp_path, SIDE, "record", data, "given.npz")

    assert call("data", "convert", data, tmp_path / "ours", "--colours", "rgb") == 0
    read = np.concatenate([episode.action for episode in rs.open_dataset(tmp_path / "ours")])
    np.testing.assert_allclose(read, so_arms.ours(ticks, units), atol=1e-6)
    assert call("data", "convert", tmp_path / "ours", tmp_path / "export", "--to", "lerobot") == 0
    in_lerobot(tmp_path, SIDE, "read", tmp_path / "export", "seen.npz")
    seen = np.load(tmp_path / "seen.npz")
    assert seen["names"].tolist() == [f"{joint}.pos" for joint in so_arms.JOINTS]
    np.testing.assert_allclose(seen["observation.state"], so_arms.readings(ticks, units), atol=1e-5)

    checkpoint, run = train_act(tmp_path, data), tmp_path / "imported"
    assert call("import-act", checkpoint, "--cameras", "front", "--image-size", 48, 64, "--out", run) == 0
    np.savez(tmp_path / "asked.npz", state=so_arms.readings(ticks, units)[0], image=picture(0))
    in_lerobot(tmp_path, SIDE, "predict", checkpoint, "asked.npz")
    theirs = np.load(tmp_path / "asked.npz")["actions"].astype(float)
    joints = np.radians(theirs[:, :5]) if units == "degrees" else theirs[:, :5] / 200 + 0.5
    ours = rs.load_policy(run, device="cpu").predict(rs.Observation(read[0], {"front": picture(0)}))
    np.testing.assert_allclose(ours, np.c_[joints, theirs[:, 5] / 100], atol=1e-6, rtol=0)

    # LeRobot's environment has an older PyAV than ours, and must read and write videos too.
    again = ["-m", "robotstack", "data", "convert", "export", "again", "--to", "lerobot"]
    subprocess.run([PYTHON, *again], check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(CHECKOUT)})
    frames = [rs.open_dataset(folder)[0].image("front", 0) for folder in (tmp_path / "again", data)]
    np.testing.assert_allclose(frames[0].astype(int), frames[1], atol=1)

    for command, wanted, slack in (
        (("deploy", run, "--steps", 90), ticks.mean(0), 40),
        (("replay", data), ticks[11], 1),
    ):
        result = robotstack_in_lerobot(*command, "--robot", rig, plugin="lerobot_motors.py")
        assert result.returncode == 0, result.stderr
        np.testing.assert_allclose(so_arms.registers(tmp_path, 0, "present_position"), wanted, atol=slack)
