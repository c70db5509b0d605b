"""A result is reused only if all that shaped it is the same."""

import dataclasses
import json
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import h5py
import pytest

import robotstack as rs
from robotstack.core.robot import Calibration
from robotstack.policies.runs import find_checkpoint, read_run
from robotstack.runtime.record import record
from robotstack.studies.jobs import StudyFolder
from robotstack.studies.plan import read_plan
from robotstack.training.demonstrations import data_stamps
from robotstack.training.hardening.harden import harden
from robotstack.training.improvement import rounds
from tests.commands import call, contents, refusal
from tests.data import aloha_files
from tests.data.recordings import SPEC, write_dataset
from tests.hardening.test_command import quick  # noqa: F401
from tests.policies.tiny import saved_resnet
from tests.training.runs import train_act
from tests.training.test_demonstrations import FAILED, GOOD, folder_of

ENCODER = """
import torch
import robotstack as rs
from my_layers import squash

class Net(torch.nn.Conv2d):
    def forward(self, pixels):
        return squash(super().forward(pixels))

def make():
    torch.manual_seed(0)
    return Net(3, 4, 8, stride=8)

rs.register_encoder("mine", make)
"""
STUDY = 'encoders = ["mine", "resnet18"]\nseeds = [0]\n[[grid]]\ndemos = [2]\nepisodes = 1\n'


@pytest.fixture
def lab(tmp_path, use_plugins, monkeypatch):
    """A folder with a robot's plug-in, an encoder's, and a module that the encoder imports."""
    shutil.copy(Path(__file__).with_name("training") / "slider.py", tmp_path / "my_robot.py")
    (tmp_path / "my_encoder.py").write_text(ENCODER)
    (tmp_path / "my_layers.py").write_text("def squash(x):\n    return x.tanh()\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ROBOTSTACK_CACHE", str(tmp_path / "cache"))
    use_plugins(tmp_path / "my_robot.py", tmp_path / "my_encoder.py")
    yield tmp_path
    sys.modules.pop("my_layers", None)


@contextmanager
def edited(path):
    text = path.read_text()
    path.write_text(f"{text}\nGAIN = 2\n")
    yield
    path.write_text(text)


@pytest.mark.parametrize(
    ("mapping", "changed"),
    [
        ('gripper_action = "trossen"', "the meaning of the data's joints and actions"),
        ('cameras = ["b=observations/images/a", "a=observations/images/b"]', "the data's frames"),
    ],
)
def test_a_mapping_that_leaves_the_numbers_alone_changes_a_stamp(mapping, changed, tmp_path):
    aloha_files.write_folder(tmp_path, "act_sim", 1, cameras=["a", "b"])
    with h5py.File(tmp_path / "episode_0.hdf5", "r+") as file:
        file["observations/images/b"][:] = 7
    before = data_stamps(rs.open_dataset(tmp_path))
    (tmp_path / "mapping.toml").write_text(mapping)
    assert [name for name, _ in data_stamps(rs.open_dataset(tmp_path)).items() - before.items()] == [changed]


def test_a_run_is_not_continued_at_a_rate_that_has_since_been_corrected(tmp_path):
    data = aloha_files.write_folder(tmp_path / "data", "act_sim", 1)
    run = train_act(data, tmp_path / "run", steps=1)
    before = contents(run)
    (data / "mapping.toml").write_text("rate = 30")
    with pytest.raises(rs.RobotstackError, match="rate changed from 50 Hz to 30 Hz"):
        train_act(data, run, steps=1)
    assert contents(run) == before
    stored = json.loads((run / "run.json").read_text())
    del stored["stamps"]  # as in a released run, whose checkpoint tells all the same
    (run / "run.json").write_text(json.dumps(stored))
    with pytest.raises(rs.RobotstackError, match="50 Hz for the policy, and 30 Hz for the data"):
        train_act(data, run, steps=2)


def test_a_run_is_not_continued_with_an_edited_plug_in_nor_hardened_into_its_data(lab, capsys):
    data = write_dataset(lab / "data", 1)
    run, before = train_act(data, lab / "run", encoder="mine", steps=1), contents(data)
    with edited(lab / "my_layers.py"), pytest.raises(rs.RobotstackError, match="encoder mine changed"):
        train_act(data, run, encoder="mine", steps=2)
    for given in [], ["--data", data]:
        assert "never changed" in refusal(capsys, "harden", run, *given, "--out", data / "h")
    assert contents(data) == before


def test_a_run_is_not_continued_with_other_weights_under_the_same_name(tmp_path):
    data, encoder = write_dataset(tmp_path / "data", 1), saved_resnet(tmp_path)
    run = train_act(data, tmp_path / "run", steps=1, **encoder)
    Path(saved_resnet(tmp_path, seed=1)["weights"]).replace(encoder["weights"])
    with pytest.raises(rs.RobotstackError, match="the weights of timm:test_resnet changed"):
        train_act(data, run, steps=1, **encoder)
    Path(encoder["weights"]).unlink()  # the checkpoint has its own copy
    assert find_checkpoint(train_act(data, run, steps=2, **encoder)).description.progress.step == 2


@pytest.mark.slow
def test_no_command_reuses_what_other_code_made(lab, quick, capsys, monkeypatch):  # noqa: F811
    robot, layers = lab / "my_robot.py", lab / "my_layers.py"
    recording = ["record", "--robot", "test/slider", "--episodes", 3, "--workers", 1, "--out", lab / "data"]
    run, few = lab / "run", ["--episodes", 1, "--workers", 1]
    training = ["train", "bc", "--preset", "hu", "--data", lab / "data", "--encoder", "mine", "--steps", 1]
    monkeypatch.setattr(rounds._Rounds, "_evaluate", lambda *_: rounds.BeforeAndAfter(None, None, None, ""))
    for command, files in [
        (recording, [robot]),
        ([*training, "--out", run], [layers]),
        (["eval", run, *few, "--videos", 0, "--out", lab / "eval"], [robot, layers]),
        (["harden", run, *quick, "--fixed", "top", "--out", lab / "hard"], [layers]),
        (["improve", run, *few, "--out", lab / "better"], [robot, layers]),
    ]:
        assert call(*command) == 0
        out = command[-1]
        before = contents(out)
        for file in files:
            name = "the robot test/slider" if file == robot else "the encoder mine"
            with edited(file):
                assert f"before the code of {name} changed" in refusal(capsys, *command)
        assert contents(out) == before

    (cached,) = (lab / "cache/features/v1").iterdir()
    with edited(layers):
        assert call(*training, "--out", lab / "again") == 0
    assert len(list(cached.parent.iterdir())) == 2

    description = find_checkpoint(run).folder / "policy.json"
    description.write_text(description.read_text().replace('"horizon": null', '"horizon": 1'))
    assert "policy.json" in refusal(capsys, "eval", run, *few, "--out", lab / "eval")
    assert "--frame-every is 1 there" in refusal(capsys, *recording, "--frame-every", 2)
    assert "--lossless is False there" in refusal(capsys, *recording, "--lossless")


@pytest.mark.slow
def test_a_trial_is_not_continued_with_other_code(lab, capsys):
    record("test/slider", lab / "data", 1, workers=1)
    run = train_act(lab / "data", lab / "run", encoder="mine", steps=1)
    command = [
        "trial",
        run,
        "--robot",
        "test/slider",
        "--placements",
        1,
        "--no-videos",
        "--out",
        lab / "trial",
    ]
    assert call(*command) == 0
    with edited(lab / "my_layers.py"):
        assert "the code of the encoder mine (run 1) changed" in refusal(capsys, *command)


@pytest.mark.slow
def test_record_counts_only_what_it_was_asked_for(lab):
    options = {"workers": 1, "task": "Slide", "cameras": []}
    assert record("test/slider", lab / "data", 1, steps=1, keep_failed=True, **options).new_episodes == 1
    with pytest.raises(rs.RobotstackError, match="the task is 'Slide' there and 'Stay' here"):
        record("test/slider", lab / "data", 1, **options | {"task": "Stay"})
    assert record("test/slider", lab / "data", 1, **options).new_episodes == 1
    assert [episode.flaw for episode in rs.open_dataset(lab / "data")] == ["failed", None]


def jobs_after(folder, text=None):
    """Plan the study as a further call would, and return its jobs' kinds and labels by id."""
    if text:
        (folder / "study.toml").write_text(text)
    plan = read_plan(folder / "study.toml", out=folder / "study")
    StudyFolder(folder / "study").write_manifest(plan.manifest())
    return plan.manifest().labels


def new_among(jobs, before):
    return {label.split()[0] for key, label in jobs.items() if key not in before}


def test_a_study_runs_again_just_the_jobs_that_an_edited_plug_in_shaped(lab):
    before = jobs_after(
        lab, STUDY + 'tasks = ["test/slider"]\ntreatments = ["hardened"]\n[[probe]]\nkind = "state"'
    )
    with edited(lab / "my_layers.py"):
        changed = jobs_after(lab)
        assert jobs_after(lab) == changed
    assert set(changed) - set(before) == {key for key, label in changed.items() if "mine" in label}
    assert new_among(changed, before) >= {"train", "harden", "evaluate", "probe"}
    with edited(lab / "my_robot.py"):
        assert not set(jobs_after(lab)) & set(before)
    assert jobs_after(lab) == before


def test_a_study_follows_its_data_s_mapping_and_its_pictures(lab):
    data = aloha_files.write_folder(lab / "data", "act_sim", 2)
    (picture := lab / "images/1.png").parent.mkdir()
    picture.write_bytes(b"one")
    grid = STUDY.replace("episodes = 1\n", f'data = ["{data}"]\n')
    before = jobs_after(lab, f'{grid}[[probe]]\nkind = "attention"\ndata = "{picture.parent}"')
    aloha_files.write_episode(data / "episode_2.hdf5", "act_sim", seed=2)
    assert jobs_after(lab) == before
    picture.write_bytes(b"two")
    assert new_among(jobs_after(lab), before) == {"probe"}
    before = jobs_after(lab)
    (data / "mapping.toml").write_text("rate = 30")
    assert new_among(jobs_after(lab), before) == {"encode", "train"}


def test_a_study_counts_demonstrations_and_learns_from_failures_only_if_asked(lab, capsys):
    data = folder_of(lab / "data", FAILED, GOOD)
    grid = STUDY.replace("episodes = 1\n", f'data = ["{data}"]\n')
    with pytest.raises(rs.RobotstackError, match="holds 1 demonstrations, and demos asks for 2"):
        jobs_after(lab, grid)
    assert 'left out: 1 failed. To use them all the same, put include = ["failed"]' in capsys.readouterr().err
    assert jobs_after(lab, grid + 'train = { include = ["failed"] }')


@pytest.mark.slow
def test_a_hardened_run_keeps_its_source_s_episodes_and_settings(tmp_path, quick):  # noqa: F811
    data = folder_of(tmp_path / "data", GOOD, FAILED, GOOD, FAILED, GOOD)
    run = train_act(data, tmp_path / "run", include=["failed"], demos=4, lr=0.003, steps=2)
    hardened = harden(run, None, tmp_path / "hard", steps=10, correct_steps=0, tune_steps=0, fixed=["top"])
    assert read_run(hardened)["data"] == read_run(run)["data"]
    shutil.rmtree(run)
    source = find_checkpoint(hardened)
    dataset, count = rounds.open_source_data(source, (), None, rounds.EpisodeChoice(), tmp_path / "x", None)
    training = rounds._Rounds(
        source, dataset, tmp_path / "x", rounds.ImproveConfig(), {"demos": count}
    )._training(1, 0)
    assert (training.include, training.demos, training.lr, training.steps) == (("failed",), 4, 0.003, 2)


def test_a_run_that_starts_from_another_keeps_the_checks_that_its_data_cannot_give(tmp_path):
    rig = dataclasses.replace(SPEC, gripper_action="horn", calibration=Calibration({}))
    source = train_act(write_dataset(tmp_path / "rig", 1, spec=rig), tmp_path / "source", steps=1)
    run = train_act(write_dataset(tmp_path / "other", 1), tmp_path / "run", init_from=source, steps=1)
    info = find_checkpoint(run).info
    assert info.spec.calibration == rig.calibration
    with pytest.raises(rs.RobotstackError, match="gripper_action is horn"):
        info.require_fit(dataclasses.replace(rig, gripper_action="opening"))
