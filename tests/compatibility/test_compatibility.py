"""What a release stored still opens, predicts and continues.

Each folder here is named after a release. Never rewrite its files: add a folder for a new release.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import robotstack as rs
from tests.commands import call, contents

FIRST, SECOND = (Path(__file__).with_name(release) for release in ("e36f6d5", "83f4491"))
COMMANDS = json.loads((SECOND / "commands.json").read_text())
PREDICTIONS = json.loads((SECOND / "predictions.json").read_text())
TOLERANCE = 1e-5
REPAINTED_TOLERANCE = 1e-3
"""Where the released filter altered a frame, today's paints it a little differently."""


def slow(run):
    return pytest.param(run, marks=pytest.mark.slow)


def read_json(path):
    return json.loads(Path(path).read_text())


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def last_step(run):
    return max(int(path.name.removeprefix("step_")) for path in Path(run).glob("checkpoints/step_*"))


def rerun(folder, *flags):
    """Run the command that wrote a stored folder. A flag that is given again takes its later value."""
    assert call(*COMMANDS[folder].split(), *flags) == 0


def observation(scene):
    with np.load(SECOND / "observations.npz") as arrays:
        images = {camera: arrays[f"{scene}.{camera}"] for camera in ("top", "wrist", "corner")}
        return rs.Observation(arrays[f"{scene}.qpos"], images)


def assert_predicts(run, expected, tolerance=TOLERANCE):
    policy = rs.load_policy(run, device="cpu")
    for scene, answer in expected.items():
        chunk = policy.predict(observation(scene), seed=7)
        allowed = REPAINTED_TOLERANCE if answer.get("doubts") == {} and scene != "unchanged" else tolerance
        np.testing.assert_allclose(chunk, answer["actions"], rtol=0, atol=allowed, err_msg=scene)
        if "doubts" in answer:
            doubts = {camera: doubt.name for camera, doubt in policy.scene_filter.doubts.items()}
            assert doubts == answer["doubts"], scene


class TestFirstRelease:
    @pytest.fixture(autouse=True)
    def in_a_copy(self, tmp_path, monkeypatch):
        monkeypatch.chdir(shutil.copytree(FIRST, tmp_path / "stored"))

    @pytest.mark.parametrize("run", ["act", "bc", "drqv2"])
    def test_a_run_predicts_what_it_did(self, run):
        episode = rs.open_dataset("data")[0]
        episode.verify()
        seen = rs.Observation(episode.qpos[0], {"corner": episode.image("corner", 0)}, state=episode.state[0])
        chunk = rs.load_policy(run, device="cpu").predict(seen)
        np.testing.assert_allclose(chunk, read_json("predictions.json")[run], rtol=0, atol=TOLERANCE)

    def test_a_run_continues(self):
        flags = ["--encoder", "state", "--model.hidden", 4, "--steps", 4]
        assert call("train", "bc", "--data", "data", *flags, "--out", "bc") == 0
        assert [row["step"] for row in read_rows("bc/metrics.jsonl")] == [2, 4]

    def test_a_run_is_a_start_for_another(self):
        flags = ["--init-from", "act", "--lr", 0, "--steps", 1, "--device", "cpu"]
        assert call("train", "act", "--data", "data", *flags, "--out", "new") == 0
        episode = rs.open_dataset("data")[0]
        seen = rs.Observation(episode.qpos[0], {"corner": episode.image("corner", 0)})
        chunk = rs.load_policy("new", device="cpu").predict(seen)
        np.testing.assert_allclose(chunk, read_json("predictions.json")["act"], rtol=0, atol=TOLERANCE)

    def test_an_evaluation_gets_its_page(self):
        assert call("report", "evaluation") == 0
        page = Path("evaluation/report.html").read_text()
        assert "metaworld/drawer-close" in page and "darker" in page

    def test_a_study_keeps_its_jobs_and_its_numbers(self):
        results = contents(Path("study/results"))
        assert call("study", "study.toml", "--out", "study") == 0
        assert contents(Path("study/results")) == results
        numbers = read_json("study/numbers.json")["numbers"]
        assert [row["count"] for row in numbers if row["table"] == "cells"] == [1]

    def test_an_export_comes_back(self):
        assert call("data", "convert", "lerobot", "back") == 0
        back, first = (rs.open_dataset(name)[0] for name in ("back", "data"))
        assert back.info.seed == first.info.seed and np.allclose(back.action, first.action, atol=1e-6)


class TestSecondRelease:
    @pytest.fixture(autouse=True)
    def in_a_copy(self, tmp_path, monkeypatch, use_plugins):
        use_plugins(SECOND / "lab.py")
        monkeypatch.chdir(shutil.copytree(SECOND, tmp_path / "stored"))

    @pytest.mark.parametrize("run", PREDICTIONS)
    def test_a_run_predicts_what_it_did(self, run):
        assert_predicts(run, PREDICTIONS[run])

    @pytest.mark.parametrize("run", ["act", "bc", "flow", "corrected", "rot", "drqv2", slow("finetuned")])
    def test_a_run_continues(self, run, capsys):
        step, rows = last_step(run), read_rows(f"{run}/metrics.jsonl")
        rerun(run, "--steps", step + 6)
        assert f"from step {step}" in capsys.readouterr().err
        assert last_step(run) == step + 6
        assert read_rows(f"{run}/metrics.jsonl")[: len(rows)] == rows

    @pytest.mark.parametrize("run", ["act", "bc", "flow", "corrected", "rot", slow("finetuned")])
    def test_a_command_trains_what_it_did(self, run):
        """The tolerance is wider, since updates add up the rounding of another processor."""
        # A hardened run names its plain one by an absolute path, so this copy cannot hand on its settings.
        flags = {
            "corrected": ["--batch-size", 4],
            "act": ["--preset", "small"],
            "flow": ["--preset", "small"],
            "rot": ["--preset", "unwarped"],
        }
        rerun(run, "--out", "again", *flags.get(run, []))
        assert_predicts("again", {"unchanged": PREDICTIONS[run]["unchanged"]}, tolerance=1e-3)

    @pytest.mark.parametrize("run", ["act", "rot", "hardened", "tuned"])
    def test_a_finished_run_is_left_as_it_is(self, run, capsys):
        checkpoints = contents(Path(run, "checkpoints"))
        rerun(run)
        assert "already" in capsys.readouterr().err
        assert contents(Path(run, "checkpoints")) == checkpoints

    @pytest.mark.parametrize("run", ["act", "hardened", "tuned"])
    def test_a_run_is_a_start_for_another(self, run):
        flags = ["--init-from", run, "--lr", 0, "--steps", 1, "--device", "cpu"]
        frozen_encoder = ["--encoder-lr", 0] if run == "tuned" else []
        assert call("train", "act", "--data", "data", *flags, *frozen_encoder, "--out", "new") == 0
        assert_predicts("new", PREDICTIONS[run])

    def test_a_run_is_hardened(self):
        flags = ["--steps", 10, "--correct-steps", 2, "--tune-steps", 0, "--device", "cpu"]
        assert call("harden", "flow", "--data", "data", *flags, "--out", "new") == 0
        assert_predicts("new", {"covered": PREDICTIONS["flow"]["covered"] | {"doubts": {"top": "COVERED"}}})

    @pytest.mark.parametrize("folder", ["corrections", "improved/round_1/corrections"])
    def test_corrected_episodes_say_who_acted(self, folder):
        episodes = rs.open_dataset(folder)
        assert len(episodes) == 2
        for episode in episodes:
            episode.verify()
            assert episode.intervention[:3].tolist() == [False, False, True]

    def test_an_improvement_is_finished_and_takes_another_round(self, capsys):
        (first,) = read_json("improved/improvement.json")["rounds"]
        rerun("improved")
        assert "--rounds 2" in capsys.readouterr().err
        rerun("improved", "--rounds", 2)
        rounds = read_json("improved/improvement.json")["rounds"]
        assert len(rounds) == 2 and rounds[0]["effort"] == first["effort"]
        assert [episode.info.seed for episode in rs.open_dataset("improved/round_2/corrections")] == [12, 13]

    def test_an_evaluation_takes_more_episodes(self):
        rows = read_rows("evaluation/episodes.jsonl")
        rerun("evaluation", "--episodes", 3)
        assert read_rows("evaluation/episodes.jsonl")[:2] == rows
        assert read_json("evaluation/summary.json")["conditions"]["none"]["episodes"] == 3

    def test_a_study_keeps_its_jobs_and_its_numbers(self):
        results, numbers = contents(Path("study/results")), read_json("study/numbers.json")["numbers"]
        rerun("study")
        assert contents(Path("study/results")) == results
        assert read_json("study/numbers.json")["numbers"] == numbers
