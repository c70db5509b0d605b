"""What was released keeps working. Never rewrite the stored files: add a folder for a new version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import robotstack as rs
from robotstack.evaluation.results import read_outcomes, read_summary
from robotstack.studies.study import preview_study
from tests.commands import call

VERSIONS = sorted(Path(__file__).parent.glob("version_*"))


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.parametrize("method", ["act", "bc", "drqv2"])
def test_a_checkpoint_predicts_what_it_did(stored, method):
    episode = rs.open_dataset(stored / "data")[0]
    episode.verify()
    seen = rs.Observation(episode.qpos[0], {"corner": episode.image("corner", 0)}, state=episode.state[0])
    expected = json.loads((stored / "predictions.json").read_text())[method]
    assert np.allclose(rs.load_policy(stored / method, device="cpu").predict(seen), expected, atol=1e-4)


def test_a_run_continues(stored):
    flags = ["--encoder", "state", "--model.hidden", 4, "--steps", 4]
    assert call("train", "bc", "--data", stored / "data", *flags, "--out", stored / "bc") == 0
    assert [json.loads(line)["step"] for line in (stored / "bc/metrics.jsonl").open()] == [2, 4]


def test_an_evaluation_opens(stored):
    summary, outcomes = read_summary(stored / "evaluation"), read_outcomes(stored / "evaluation")
    assert summary.conditions["darker"].mean_return == outcomes["darker", summary.first_seed].total_reward


def test_a_study_keeps_its_jobs_and_its_numbers(stored):
    assert len(preview_study(stored / "study.toml", stored / "study").done) == 3
    assert call("report", stored / "study") == 0
    numbers = json.loads((stored / "study/numbers.json").read_text())["numbers"]
    assert [row["count"] for row in numbers if row["table"] == "cells"] == [1]


def test_an_export_comes_back(stored):
    assert call("data", "convert", stored / "lerobot", stored / "back") == 0
    back, first = (rs.open_dataset(stored / name)[0] for name in ("back", "data"))
    assert back.info.seed == first.info.seed and np.allclose(back.action, first.action, atol=1e-6)
