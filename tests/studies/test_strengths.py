"""A study with strengths and a pilot, whose episodes are made up."""

from concurrent.futures import Future

import numpy as np
import pytest
from scipy import stats

from robotstack.reporting.measurements import select
from robotstack.sim.shifts import split_strength
from robotstack.studies import analysis, report, study
from robotstack.studies.analysis import analyse
from robotstack.studies.jobs import StudyFolder
from robotstack.studies.plan import Plan, read_plan
from robotstack.studies.results import StudyScores
from tests.commands import refusal

FILE = """
encoders = ["resnet18", "r3m", "vip"]
seeds = [0, 1, 2]
[[grid]]
tasks = ["kitchen/micro_open", "kitchen/light_on", "kitchen/sdoor_open"]
demos = [5]
shifts = ["darker", "metal2"]
strengths = [0.2, 0.5]
episodes = 6
pilot = 2
"""
BEARS = {"resnet18": 0.0, "r3m": 0.2, "vip": 0.2}  # of `darker`; every encoder bears half of `metal2`


class MadeUp:
    cpus, gpus = 1, 0

    def __init__(self, *_):
        pass

    def submit(self, batch):
        for job in batch.jobs:
            result = {}
            if job.kind == "evaluate":
                shift, strength = split_strength(job.settings["condition"])
                limit = {"none": 1, "metal2": 0.5}.get(shift, BEARS[job.label.split(", ")[2]])
                scores = [float(strength <= limit)] * job.settings["episodes"]
                score = {"rate": scores[0], "ci95": None, "episodes": len(scores)}
                result = {"score": score, "scores": scores, "checkpoint": "", "family": None}
            batch.folder.finish(job, result)
        (future := Future()).set_result(None)
        return future

    def close(self):
        pass


def test_the_area_ranks_where_the_paper_s_conditions_tie(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr(study, "LocalRunner", MadeUp)
    monkeypatch.setattr(Plan, "check", lambda plan: None)
    monkeypatch.setattr(report, "write_study_report", lambda *_: [])
    monkeypatch.setattr(analysis, "AGGREGATES", {"mean": analysis.AGGREGATES["mean"]})
    (file := tmp_path / "study.toml").write_text(FILE)
    study.run_study(file, tmp_path / "out")
    numbers = analyse(StudyScores(StudyFolder(tmp_path / "out")))

    def mean(measure, encoder):
        return select(numbers, "ranks", measure=measure, encoder=encoder)[0].value

    strengths = [0, 0.2, 0.5, 1]
    for encoder, limit in BEARS.items():
        areas = [np.trapezoid(1.0 * np.less_equal(strengths, own), strengths) for own in (limit, 0.5)]
        assert (mean("area", encoder), mean("shifted", encoder)) == pytest.approx((np.mean(areas), 0))
    assert [row.value for row in select(numbers, "strengths", measure="lighting", encoder="vip")] == [
        1,
        1,
        0,
        0,
    ]
    # Nine pairs of policies all go one way, and there are three pairs of encoders.
    assert select(numbers, "pair_tests", measure="area", at="resnet18")[0].value == pytest.approx(
        3 * stats.binomtest(9, 9).pvalue
    )
    assert "r3m beats resnet18; vip beats resnet18." in report.conclusions(numbers, list(BEARS))[1]

    counts = {row.measure: row.count for row in select(numbers, "cells")}
    assert sum(counts.values()) == 7 * 6 and min(counts.values()) >= 2
    assert counts["darker@0.2"] > 2 * max(count for name, count in counts.items() if name != "darker@0.2")
    plan = read_plan(file, out=tmp_path / "out")
    assert plan.manifest() == StudyFolder(tmp_path / "out").manifest() and not plan.in_pilot


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("pilot = 2", "pilot = 6", "less than episodes"),
        ('"darker"', '"darker@0.5"', "give the grid strengths"),
        ('"darker"', '"sensor_noise"', "no strengths"),
        ("seeds =", "race = true\nseeds =", "Leave out race, or pilot"),
    ],
)
def test_what_cannot_work_is_refused(old, new, words, tmp_path, capsys):
    (tmp_path / "study.toml").write_text(FILE.replace(old, new))
    assert words in refusal(capsys, "study", tmp_path / "study.toml", "--dry-run")
