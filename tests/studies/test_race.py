"""Races and treatments, with jobs whose episodes are made up."""

import json
from concurrent.futures import Future

import numpy as np
import pytest

from robotstack.evaluation.shared_starts import Sample, mean_estimate
from robotstack.reporting.measurements import select
from robotstack.studies import study
from robotstack.studies.analysis import analyse
from robotstack.studies.config import Grid, Study
from robotstack.studies.jobs import StudyFolder
from robotstack.studies.plan import Plan
from robotstack.studies.power import Design
from robotstack.studies.report import conclusions
from robotstack.studies.results import StudyScores

RATES = {"resnet18": 0.15, "r3m": 0.6, "vip": 0.58, "hardened": 0.95}
GRID = Grid(
    tasks=("kitchen/micro_open", "kitchen/light_on", "kitchen/sdoor_open"),
    demos=(5,),
    shifts=("darker", "brighter"),
    episodes=16,
    treatments=("hardened",),
    treated_encoders=("resnet18",),
)
PLAN = Plan(Study(("resnet18", "r3m", "vip"), grid=(GRID,), race=True))


class MadeUp:
    cpus, gpus = 1, 0

    def __init__(self, batches=10**6, failing=None):
        self.batches, self.failing, self.played = batches, failing, dict.fromkeys(RATES, 0)

    def submit(self, batch):
        self.batches -= 1
        if self.batches < 0:
            raise KeyboardInterrupt
        for job in batch.jobs:
            result = {}
            if job.kind == "evaluate":
                name = next(name for name in reversed(RATES) if f" {name}," in job.label)
                if name == self.failing:
                    batch.folder.fail(job, "It broke.")
                    continue
                random = np.random.default_rng([int(job.needs[0], 16), len(job.settings["condition"])])
                only = job.settings.get("only")
                scores = (random.random(16) < RATES[name])[only or slice(None)] * 1.0
                self.played[name] = max(self.played[name], len(scores))
                score = {"rate": scores.mean(), "ci95": [0, 1], "episodes": len(scores)}
                result = {
                    "score": score,
                    "scores": list(scores),
                    "only": only,
                    "checkpoint": "",
                    "family": None,
                }
            batch.folder.finish(job, result)
        (future := Future()).set_result(None)
        return future


@pytest.fixture(autouse=True)
def quick_files(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def race(path, runner):
    folder = StudyFolder(path)
    folder.write_manifest(PLAN.manifest())
    return study._run_rounds(PLAN, folder, runner)


def test_a_race_drops_only_the_hopeless_and_resumes_to_the_same_end(tmp_path):
    assert race(tmp_path / "whole", runner := MadeUp()) == []
    assert runner.played["resnet18"] <= 4 and runner.played["r3m"] == runner.played["hardened"] == 16
    folder = StudyFolder(tmp_path / "whole")
    assert study._pending(PLAN, PLAN.jobs.values(), folder) == []
    with pytest.raises(KeyboardInterrupt):
        race(tmp_path / "stopped", MadeUp(batches=70))
    race(tmp_path / "stopped", MadeUp())
    whole, resumed = (
        {path.name: json.loads(path.read_text()) for path in (tmp_path / name).glob("results/*")}
        for name in ("whole", "stopped")
    )
    assert whole == resumed

    numbers = analyse(StudyScores(folder))
    ranking, treatment = conclusions(numbers, PLAN.study.encoders)
    assert "It beats resnet18. The data cannot tell" in ranking and "fewer episodes: resnet18." in ranking
    assert "Hardened resnet18 beats every plain encoder" in treatment
    (gain,) = select(numbers, "gains", measure="shifted", at="resnet18")
    assert gain.low < 0.8 < gain.high and gain.high - gain.low < 0.5


def test_an_encoder_whose_jobs_fail_is_tried_once_and_does_not_hold_up_the_race(tmp_path):
    failures = race(tmp_path, runner := MadeUp(failing="vip"))
    results = StudyScores(StudyFolder(tmp_path))
    assert len(failures) == len(results.failures()) == 27 and runner.played["resnet18"] < 16
    assert list(results.eliminated) == [("BC, frozen", "resnet18")]


def test_a_design_says_what_it_can_detect():
    assert "too small to decide: no difference" in str(Design("BC", 5, 1, 10, 50))
    larger = [
        Design("BC", *size).detectable()
        for size in [(3, 2, 3, 5), (3, 3, 3, 5), (3, 3, 3, 20), (9, 3, 3, 20)]
    ]
    assert larger == sorted(larger, reverse=True) and 0.05 < larger[-1] < 0.2


def test_the_interval_that_a_design_with_own_starts_expects_is_that_of_simulated_studies():
    random, design = np.random.default_rng(0), Design("BC", 10, 6, 9, 2, own_starts=True)
    rates = random.normal(0.5, 0.1, (2, 200, design.seeds, design.tasks))
    first, second = random.binomial(18, rates.clip(0, 1)) / 18
    starts = np.zeros((design.seeds, design.tasks, 0))
    low, high = np.array([mean_estimate(Sample(scores, starts)).interval for scores in first - second]).T
    assert np.mean(high - low) / 2 == pytest.approx(design.reach(0.975), rel=0.05)
    assert 0.91 < np.mean((low < 0) & (high > 0)) < 0.99
