"""Which episodes a training learns from, and what it says of the others."""

import dataclasses
import json
import os
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import robotstack as rs
from robotstack.core.robot import Calibration
from robotstack.data.dataset import episode_path
from robotstack.data.episode import EpisodeInfo
from robotstack.hardware.virtual.launch import virtual_rig
from robotstack.hardware.virtual.options import VirtualOptions
from robotstack.policies.runs import find_checkpoint, read_run
from robotstack.runtime.commands import deploy
from robotstack.runtime.record import record
from robotstack.training.config import EpisodeChoice
from robotstack.training.demonstrations import data_identity, open_demonstrations
from robotstack.training.samples import Sampling
from tests.commands import call, refusal
from tests.data.aloha_files import picture, write_folder
from tests.data.recordings import SPEC, save, transitions
from tests.data.test_intervention import flagged
from tests.policies.tiny import ACT_FLAGS
from tests.runtime.test_supervision import arm  # noqa: F401
from tests.training.runs import metrics, train_act

GOOD, FAILED = EpisodeInfo(success=True), EpisodeInfo(success=False)
CUT, UNSTABLE = EpisodeInfo(notes={"incomplete": True}), EpisodeInfo(notes={"unstable": True})


def folder_of(folder, *infos, first=0, spec=SPEC, **options):
    """Each episode's seed is its own, and tells which were taken."""
    for seed, info in enumerate(infos, first):
        steps = transitions(seed=seed, spec=spec, **options)
        save(episode_path(folder, seed), steps, spec=spec, info=dataclasses.replace(info, seed=seed))
    return folder


def seeds(episodes):
    return [episode.info.seed for episode in episodes]


def training(*data, out):
    return ["train", "act", "--data", *data, *ACT_FLAGS, "--model.chunk", 5, "--steps", 1, "--out", out]


def learned(run):
    return list(find_checkpoint(run).info.training_seeds)


def test_only_demonstrations_are_imitated_unless_the_printed_flag_is_given(tmp_path, capsys):
    data = folder_of(tmp_path / "data", GOOD, FAILED, CUT, EpisodeInfo(), UNSTABLE)
    folder_of(data / "incomplete", CUT, first=9)
    assert call(*training(data, out=tmp_path / "run")) == 0
    said = capsys.readouterr().err
    assert learned(tmp_path / "run") == [0, 3]
    assert f"3 of the 5 episodes in {data} are left out: 2 failed, 1 cut short" in said
    assert "1 more episodes were cut short" in said
    flag = re.search(r"give (--include [a-z ]+)\.", said)[1].split()
    assert call(*training(data, out=tmp_path / "all"), *flag) == 0
    assert learned(tmp_path / "all") == [0, 1, 2, 3, 4]
    assert "holds another run" in refusal(capsys, *training(data, out=tmp_path / "all"))
    assert "holds another run" in refusal(capsys, *training(data, out=tmp_path / "run"), *flag)


@pytest.mark.parametrize("command", [("train", "bc"), ("train", "rot")])
def test_a_folder_of_failures_is_refused_and_not_dropped(command, tmp_path, capsys):
    folders = folder_of(tmp_path / "good", GOOD, GOOD), folder_of(tmp_path / "bad", FAILED)
    message = refusal(capsys, *command, "--data", *folders, "--demos", 2, "--out", tmp_path / "run")
    assert f"{folders[1]} holds no demonstration: 1 failed" in message and "--include failed" in message


def test_demos_are_taken_from_every_folder_and_leave_the_corrections_alone(tmp_path, capsys):
    first = folder_of(tmp_path / "a", FAILED, GOOD, GOOD, GOOD, GOOD)
    second, corrected = folder_of(tmp_path / "b", GOOD, GOOD, first=10), tmp_path / "corrected"
    for seed, flags in (20, [False, True]), (21, [False, False]), (22, [True, True]):
        save(episode_path(corrected, seed), flagged(flags), info=dataclasses.replace(FAILED, seed=seed))
    assert seeds(open_demonstrations([first, second, corrected], 3)) == [1, 2, 10, 20, 22]
    assert f"{second} gives 1 of its 2 episodes" in capsys.readouterr().err
    assert seeds(open_demonstrations([first, second], 5)) == [1, 2, 3, 10, 11]
    for count, words in (1, "too few to take an episode from each"), (7, "holds 6 demonstrations"):
        with pytest.raises(rs.RobotstackError, match=words):
            open_demonstrations([first, second, corrected], count)


def test_the_policy_s_rows_before_a_stop_are_never_learned(tmp_path):
    save(episode_path(tmp_path, 0), flagged([True, True, False, False]), info=CUT)
    (stopped,) = open_demonstrations([tmp_path], None, EpisodeChoice(include=("incomplete",)))
    assert Sampling().target_ends(stopped).tolist() == [2, 2, 0, 0]


@pytest.mark.slow
def test_a_rollout_is_a_demonstration_only_if_it_is_marked_as_a_success(arm, tmp_path):  # noqa: F811
    arm.answers, arm.spec = ["\n", "\n"], dataclasses.replace(arm.spec, default_cameras=("near",))
    record("bench", tmp_path / "data", 1)
    arm.answers = ["\n", "\n"]
    deploy(train_act(tmp_path / "data", tmp_path / "run"), "bench", steps=3, out=tmp_path / "rollouts")
    (rollout,) = rs.open_dataset(tmp_path / "rollouts")
    assert (rs.open_dataset(tmp_path / "data")[0].flaw, rollout.flaw) == (None, "unjudged")
    rollout.info = dataclasses.replace(rollout.info, success=True)
    assert rollout.flaw is None


def test_a_released_run_goes_on_with_the_episodes_that_it_began_with(
    tmp_path, monkeypatch, use_plugins, capsys
):
    """Its data gets a failure and a fragment, which are marks that its identity never had."""
    released = Path(__file__).parents[1] / "compatibility/83f4491"
    use_plugins(released / "lab.py")
    monkeypatch.chdir(tmp_path)
    for name in "data", "flow":
        shutil.copytree(released / name, name)
    for number, change in (0, {"success": False}), (5, {"notes": {"incomplete": True}}):
        with h5py.File(f"data/episode_{number}.hdf5", "r+") as file:
            file.attrs["info"] = json.dumps(json.loads(file.attrs["info"]) | change)
    command = json.loads((released / "commands.json").read_text())["flow"].split()
    before = read_run(Path("flow"))
    for steps in 21, 22:
        assert call(*command, "--steps", steps) == 0
        assert "episodes that it began with: 1 failed, 1 cut short" in capsys.readouterr().err
    assert all(read_run(Path("flow"))[key] == before[key] for key in ("data", "split"))
    assert len(open_demonstrations([Path("data")], None)) == 8
    folders = [Path("data"), released / "corrections"]
    first_three = data_identity(rs.open_dataset("data")[:3])
    assert seeds(open_demonstrations(folders, 3, began_with=first_three)) == [0, 1, 2]
    assert f"none of {folders[1]}" in capsys.readouterr().err


@pytest.mark.parametrize("order", [1, pytest.param(-1, marks=pytest.mark.slow)])
def test_a_rig_and_its_simulated_twin_train_together_with_an_error_each(order, tmp_path, capsys):
    twin = dataclasses.replace(SPEC, simulated=True, protocol="act", quality="fast")
    rig = dataclasses.replace(SPEC, name="aloha1", calibration=Calibration({}), gripper_action="opening")
    simulated = folder_of(tmp_path / "sim", GOOD, GOOD, GOOD, spec=twin)
    options = {"cameras": ("top", "side"), "draw": lambda row, size: 255 - picture(row, size)}
    real = folder_of(tmp_path / "<rig>", GOOD, GOOD, GOOD, first=3, spec=rig, **options)
    run = train_act([simulated, real][::order], tmp_path / "run", cameras=["top"], steps=1)

    policy, row = rs.load_policy(run, device="cpu"), metrics(run)[-1]
    spec = policy.info.spec
    assert (spec.name, spec.protocol, spec.calibration) == (SPEC.name, "act", rig.calibration)
    assert spec.gripper_action == "opening" and policy.info.reference_seed is None
    np.testing.assert_array_equal(policy.reference_frames["top"], rs.open_dataset(real)[0].image("top", 0))
    said, page = capsys.readouterr().err, (run / "report.html").read_text()
    for held_out in read_run(run)["split"]["held_out"]:
        folder = held_out["folder"]
        (episode,) = (each for each in rs.open_dataset(folder) if each.name == held_out["name"])
        errors = []
        for number, seen in enumerate(episode.observations()):
            shown = episode.applied_action[number : number + policy.chunk]
            with pytest.MonkeyPatch.context() as patch:  # recorded frames are not compressed again
                patch.setattr("robotstack.policies.jpeg.as_stored", lambda frame, *_: frame)
                errors += list(np.abs(policy.predict(seen)[: len(shown)] - shown) / policy.action_std.numpy())
        error = row["validation_by_folder"].pop(f"$HERE/{(name := os.path.relpath(folder, run))}")
        assert error == pytest.approx(np.mean(errors), rel=0.01)
        assert f"{folder}: {error:.3g} on its held-out episodes" in said
        assert f"{name.replace('<', '&lt;').replace('>', '&gt;')}</td><td>{error:.3g}" in page
    assert not row["validation_by_folder"] and len(row["holding_still_by_folder"]) == 2


def test_two_simulated_tasks_are_still_two(tmp_path):
    specs = [dataclasses.replace(SPEC, name=name, simulated=True) for name in ("test/reach", "test/push")]
    specs.append(dataclasses.replace(SPEC, name="aloha1", calibration=Calibration({})))
    folders = [folder_of(tmp_path / str(number), GOOD, spec=spec) for number, spec in enumerate(specs)]
    with pytest.raises(rs.RobotstackError, match="the task is test/reach"):
        open_demonstrations(folders, None)


@pytest.mark.slow
def test_a_policy_of_the_virtual_rig_and_the_simulator_runs_on_both(tmp_path):
    simulated = record("aloha/screwdriver", tmp_path / "sim", 3, image_size=(48, 64), frame_every=50).folder
    options = VirtualOptions(("top",), (48, 64), fps=5, speed=1.0, lockstep=True)
    with virtual_rig(tmp_path / "rig.toml", options) as rig:
        flags = ["--robot", rig.path, "--steps", 30, "--yes"]
        assert call("record", *flags, "--episodes", 3, "--out", tmp_path / "real") == 0
        run = train_act([simulated, tmp_path / "real"], tmp_path / "run", cameras=["top"])
        assert call("deploy", run, *flags) == 0
        quick = ["--steps", 10, "--correct-steps", 0, "--tune-steps", 2, "--out", tmp_path / "hard"]
        assert call("harden", run, *quick) == 0
    assert read_run(tmp_path / "hard")["data"] == data_identity(rs.open_dataset(tmp_path / "real"))
    assert list(metrics(run)[-1]["validation_by_folder"]) == [f"$HERE/../{simulated.name}", "$HERE/../real"]
    assert call("eval", run, "--episodes", 1, "--videos", 0, "--out", tmp_path / "eval") == 0
    assert json.loads((tmp_path / "eval/summary.json").read_text())["warnings"] == []


@pytest.mark.slow
def test_a_driven_base_stops_a_new_run_and_not_one_that_has_begun(tmp_path, capsys):
    command = training(write_folder(tmp_path / "data", "mobile", 1, cameras=["top"]), out=tmp_path / "run")
    flag = re.search(r"give (--drop-base True)", refusal(capsys, *command))[1].split()
    assert call(*command, *flag) == 0 and call(*command, "--steps", 2) == 0
