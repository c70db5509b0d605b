"""The report, from results that are made up so that its numbers are known."""

import csv
import json

import numpy as np
import pytest

from robotstack.reporting.measurements import Measurement, select
from robotstack.studies.analysis import analyse
from robotstack.studies.config import Grid, Study
from robotstack.studies.jobs import Job, StudyFolder
from robotstack.studies.plan import Plan
from robotstack.studies.report import conclusions
from robotstack.studies.results import StudyScores
from tests.browser import look_at
from tests.commands import call, refusal
from tests.evaluation import test_tables

NAME = '=<script>alert("$\\x$")</script>'
ODD = "hf:$\\frac$ <b>"
SKILL = {"mocov3_vitb16": 0.8, "dino_vits16": 0.6, "mvp_vitb16": 0.4, ODD: 0.2, "r3m": 0.5}
GRID = Grid(
    name=NAME,
    tasks=("kitchen/micro_open", "kitchen/light_on"),
    demos=(5, 10),
    shifts=("darker", "brighter", "distractor_easy"),
)
FRACTION = {"none": 1, "darker": 0.9, "brighter": 0.6, "distractor_easy": 0.3}


def made_up(path, seeds, grid=GRID, skill=SKILL):
    """A score is skill x the condition's fraction x demos / 10, and a hundredth more for each seed."""
    plan = Plan(Study(tuple(skill), NAME, "burns", seeds, grid=(grid,), probe=({"kind": "jaccard"},)))
    folder, manifest = StudyFolder(path), plan.manifest()
    folder.write_manifest(manifest)
    for entry in manifest.policies:
        for name, job in entry.evaluations.items():
            rate = skill[entry.encoder] * FRACTION[name] * entry.demos / 10 + entry.seed / 100
            score = {"rate": rate, "ci95": [0, 1], "episodes": 20}
            result = {
                "score": score,
                "checkpoint": "final",
                "family": "ViT" if entry.encoder == ODD else None,
            }
            if job != manifest.policies[-1].evaluations["darker"] or entry.encoder != "r3m":
                folder.finish(plan.jobs[job], result)
    for entry in manifest.probes:
        values = {"best_head": skill[entry.encoder] / 2} if entry.encoder != "r3m" else {}
        folder.finish(
            plan.jobs[entry.job], {"values": values, "not_applicable": None if values else "No ViT."}
        )
    return folder


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = made_up(tmp_path_factory.mktemp("study"), (0, 1, 2, 3))
    assert call("report", folder.path) == 0
    return folder.path


@pytest.fixture(scope="module")
def numbers(study):
    return [Measurement(**row) for row in json.loads((study / "numbers.json").read_text())["numbers"]]


def value(numbers, table, **keys):
    (row,) = select(numbers, table, **keys)
    return row.value


def test_numbers_are_those_of_the_made_up_scores(numbers):
    best = {"encoder": "mocov3_vitb16"}
    assert value(numbers, "ranks", measure="shifted", statistic="mean", **best) == pytest.approx(0.48 + 0.015)
    assert value(numbers, "shifts", measure="lighting", statistic="Burns", **best) == pytest.approx(
        0.6 + 0.015
    )
    assert value(numbers, "distractors", at=1, statistic="Burns", **best) == pytest.approx(0.24 + 0.015)
    assert value(numbers, "demos", at=5, **best) == pytest.approx(0.4 + 0.015)
    assert value(numbers, "seed_sets", statistic="other seeds", **best) == pytest.approx(0.48 + 0.025)
    assert value(numbers, "improvement", at="dino_vits16", **best) == 1
    assert value(numbers, "runs", at=3, statistic="mean") == pytest.approx(0.48 + 0.01)
    (burns,) = select(numbers, "shifts", measure="shifted", statistic="Burns", **best)
    assert burns.high - burns.value == pytest.approx(1.96 * np.std([0, 0.01, 0.02, 0.03], ddof=1) / 2)
    fit = {"variant": NAME, "scope": "jaccard: best_head", "statistic": "r2"}
    assert value(numbers, "correlations", encoder="ViT", **fit) == pytest.approx(1)
    assert not select(numbers, "correlations", encoder="ResNet", **fit)


def test_burns_s_published_points_give_the_paper_s_correlation(numbers):
    fit = {"variant": "published", "scope": "burns_jaccard", "encoder": "ViT"}
    found = [round(value(numbers, "correlations", statistic=name, **fit), 2) for name in ("r2", "spearman")]
    assert found == [0.86, 0.90]


def test_an_incomplete_encoder_is_not_ranked_by_what_it_has(numbers):
    assert not select(numbers, "ranks", encoder="r3m", measure="shifted")
    assert select(numbers, "ranks", encoder="r3m", measure="unshifted")
    (answer,) = conclusions(numbers, list(SKILL))
    assert "mocov3_vitb16 leads" in answer and "The data can tell" in answer and "not ranked: r3m" in answer


def test_two_seeds_give_no_interval_and_no_verdict(tmp_path):
    numbers = analyse(StudyScores(made_up(tmp_path, (0, 1))))
    assert all(row.low is None for row in numbers if row.table != "cells")
    assert "cannot tell" in conclusions(numbers, list(SKILL))[0]


def test_the_csv_holds_every_number_and_no_formula(study, numbers):
    with (study / "numbers.csv").open(newline="") as file:
        table = list(csv.DictReader(file))
    assert [float(row["value"]) if row["value"] else None for row in table] == [row.value for row in numbers]
    assert table[0]["variant"] == "'" + NAME


def test_the_tables_hold_each_mean_and_each_pair(study):
    means = {(row["name"], row["measure"]): float(row["value"]) for row in test_tables.table(study)}
    assert means["dino_vits16", "lighting"] == pytest.approx(0.6 * 0.75 + 0.015)
    pairs = {
        (row["name"], row["against"]): float(row["value"]) for row in test_tables.table(study, "differences")
    }
    assert len(pairs) == 6 and pairs["dino_vits16", ODD] == pytest.approx(0.4 * 0.6)


def test_a_browser_shows_the_page(study, tmp_path):
    seen = look_at(study / "report.html", tmp_path)
    assert seen["text"].startswith(NAME) and ODD in seen["text"] and not seen["scripts"]
    assert len(seen["images"]) == 13 and all(seen["images"]) and not seen["outside"] and not seen["overflows"]
    for words in "incomplete (3 of 4)", "not applicable", "(published)", "R² 0.86", "right is better", "↑":
        assert words in seen["text"]


def test_report_refuses_another_folder(tmp_path, capsys):
    assert "holds no study" in refusal(capsys, "report", tmp_path)


def test_unstable_episodes_are_counted_apart_and_a_cell_of_nothing_else_has_no_score(tmp_path):
    folder = made_up(tmp_path, (0,))
    for entry, rate, unstable in zip(folder.manifest().policies[1::2], (0.5, None), (3, 20), strict=False):
        score = {"rate": rate, "ci95": None, "episodes": 20 - unstable, "unstable": unstable}
        job = Job(entry.evaluations["darker"], "evaluate", "", "", (), {})
        folder.finish(job, {"score": score, "checkpoint": "final", "family": None})
    numbers = analyse(StudyScores(folder))
    assert [(row.value, row.count) for row in select(numbers, "unstable")] == [(3, 17), (20, 0)]
    ranking, warning = conclusions(numbers, list(SKILL))
    assert "not ranked: dino_vits16" in ranking
    assert "unstable in 23 episodes, of mocov3_vitb16, dino_vits16" in warning


@pytest.mark.parametrize(
    ("under_drq", "other_task", "answer"),
    [
        ((0.2, 0.6), False, "r3m leads vip under BC, frozen, and trails it under DrQ-v2, frozen."),
        ((0.4, 0.41), False, "cannot tell that from chance"),
        ((0.5, 0.1), False, "No two encoders change places. From the best"),
        # Student's interval of three leads 0.02 apart is 0.0497 either way. vip's lead is the smaller one.
        ((0.4, 0.41), False, "rule out that two each lead the other by more than 6 points."),
        (
            (0.42, 0.4),
            False,
            "change places. The 95% intervals rule out that two each lead the other by more than 3",
        ),
        ((0.2, 0.6), True, None),
    ],
)
def test_learners_on_the_same_tasks_share_a_table_and_a_verdict(tmp_path, under_drq, other_task, answer):
    bc = Grid(tasks=("metaworld/hammer",), demos=(5,))
    drq = Grid("drqv2", tasks=("metaworld/lever-pull",) if other_task else bc.tasks)
    plan, folder = Plan(Study(("r3m", "vip"), grid=(bc, drq))), StudyFolder(tmp_path)
    folder.write_manifest(plan.manifest())
    for entry in plan.manifest().policies:
        first, second = (0.7, 0.3) if entry.demos else under_drq
        rate = first + 0.02 * (entry.seed - 1) if entry.encoder == "r3m" else second
        result = {"score": {"rate": rate, "ci95": [0, 1], "episodes": 20}, "checkpoint": "final"}
        folder.finish(plan.jobs[entry.evaluations["none"]], result | {"family": None})
    last = conclusions(analyse(StudyScores(folder)), ["r3m", "vip"])[-1]
    assert answer in last if answer else "learner" not in last
    if answer and "leads" in answer:
        assert call("report", tmp_path) == 0
        assert "<td>vip</td><td>30%</td><td>60%</td>" in (tmp_path / "report.html").read_text()
