import base64
import html.parser
import io
import json
import shlex
import shutil
from pathlib import Path
from unittest.mock import ANY

import av
import numpy as np
import pytest
from PIL import Image

from robotstack.core.chunks import Execution
from robotstack.core.files import exclusive_folder
from robotstack.evaluation.evaluate import evaluate
from robotstack.evaluation.results import read_summary
from robotstack.runtime.record import record
from tests.commands import call, contents, refusal
from tests.data import aloha_files
from tests.evaluation.test_tables import table
from tests.training.runs import train_act

ODD_NAME = "run <script>$x_{&'"
MODEL = {"width": 32, "heads": 2, "feed_forward": 32, "encoder_layers": 1, "chunk": 100}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cube")
    record("aloha/transfer_cube", folder / "data", 3, image_size=(48, 64), frame_every=50)
    return train_act(folder / "data", folder / ODD_NAME, preset="small", model=MODEL)


@pytest.fixture(scope="module")
def evaluation(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluation")
    flags = ["--shifts", "all", "--episodes", 2, "--shift-episodes", 1, "--videos", 2, "--workers", 2]
    assert call("eval", run, *flags, "--out", folder) == 0
    return folder


def rows(folder):
    return [json.loads(line) for line in (folder / "episodes.jsonl").read_text().splitlines()]


def test_the_summary_counts_the_episodes_of_all_eleven_conditions(evaluation):
    summary = json.loads((evaluation / "summary.json").read_text())
    assert len(summary["conditions"]) == 11 and summary["warnings"] == [] and summary["quality"] == "fast"
    for name, result in summary["conditions"].items():
        own = [row for row in rows(evaluation) if row["condition"] == name]
        assert [row["seed"] for row in own] == [2_000_000_000, 2_000_000_001][: 2 if name == "none" else 1]
        assert result["episodes"] == len(own) and result["successes"] == sum(row["success"] for row in own)
        assert result["ci95"][0] <= result["rate"] == result["successes"] / len(own) <= result["ci95"][1]


def test_the_report_is_one_file_and_keeps_text_as_text(evaluation):
    tags, text = [], []

    class Page(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

        def handle_data(self, data):
            text.append(data)

    Page().feed((evaluation / "report.html").read_text())
    assert not {"script", "link"} & {tag for tag, _ in tags} and ODD_NAME in "".join(text)
    assert "change only the shading" in "".join(text) and "Generated objects" in "".join(text)
    media = {
        kind: [base64.b64decode(found["src"].split(";base64,")[1]) for tag, found in tags if tag == kind]
        for kind in ("img", "video")
    }
    assert len({Image.open(io.BytesIO(image)).tobytes() for image in media["img"]}) == 11 + 1  # and the map
    assert "Loss" in [found["aria-label"] for tag, found in tags if tag == "svg"]
    assert len(media["video"]) == 2
    with av.open(io.BytesIO(media["video"][0])) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode()]
        skipped = read_summary(evaluation).videos[0].first_step / 50  # it begins near the alarm
        assert video.duration / 1e6 == pytest.approx(8 - skipped, abs=0.2)
    assert np.abs(frames[0] - frames[-1].astype(int)).max() > 30 and frames[0].shape == (240, 644, 3)


def test_failures_have_their_start_and_stage_and_a_weak_policy_is_sent_for_more_data(evaluation, run):
    summary, first = read_summary(evaluation), rows(evaluation)[0]
    assert first["start"] == pytest.approx(
        np.random.RandomState(first["seed"]).uniform((0, 0.4), (0.2, 0.6)), abs=1e-4
    )
    assert {kind: score.episodes for kind, score in summary.by_kind.items()} == {
        "none": 2,
        "lighting": 4,
        "texture": 3,
        "distractor": 3,
    }
    assert summary.failed_stages["none"] == {"reach": 2}
    assert shlex.split(summary.advice.command)[1:3] == ["improve", str(run)]
    starts = [np.random.RandomState(seed).uniform((0, 0.4), (0.2, 0.6)) for seed in range(3)]
    assert np.allclose(list(summary.coverage.starts.values()), starts, atol=1e-4)
    nearest = np.linalg.norm(np.subtract(starts, first["start"]), axis=1).argmin()
    assert (summary.videos[0].seed, summary.videos[0].beside) == (
        first["seed"],
        f"data/episode_{nearest}.hdf5",
    )


def test_several_runs_play_the_same_starts_and_are_tested_against_the_first(run, tmp_path, capsys):
    flags = ["--episodes", 2, "--seed", 1, "--horizon", 50, "--videos", 0, "--workers", 1, "--out", tmp_path]
    assert "Did you mean" in refusal(capsys, "eval", run, "expert", "--shifts", "darkr", *flags)
    assert "Give 2" in refusal(capsys, "eval", run, "expert", "--names", "One", *flags)
    assert call("eval", run, "expert", "--names", "One", "Two", *flags) == 0
    assert [row["name"] for row in table(tmp_path / "2_expert")] == ["Two"]
    stored = json.loads((tmp_path / "comparison.json").read_text())
    assert [[row["seed"] for row in rows(tmp_path / own)] for own in stored["folders"]] == [[3, 4]] * 2
    assert stored["tests"] == {"none": [None, {"difference": 1, "starts": 2, "p_value": 0.5, "ci95": ANY}]}
    assert call("report", tmp_path, "--names", "Ours", "A script") == 0
    assert [(row["name"], row["value"]) for row in table(tmp_path)] == [("Ours", "0.0"), ("A script", "1.0")]
    assert [(row["against"], row["p_value"]) for row in table(tmp_path, "differences")] == [("Ours", "0.5")]
    page = (tmp_path / "report.html").read_text()
    assert "+100 points" in page and "<script>" not in page and "p = 0.5" in capsys.readouterr().out
    assert "another comparison" in refusal(capsys, "eval", "expert", run, *flags)


def test_results_do_not_depend_on_the_workers_or_on_an_interruption(tmp_path):
    settings = {
        "robot": "metaworld/door-open",
        "image_size": (32, 32),
        "shifts": ["none", "darker"],
        "videos": 0,
    }
    summary = evaluate("expert", tmp_path / "two", episodes=3, workers=2, **settings)
    assert len({row["total_reward"] for row in rows(tmp_path / "two")}) == 3 and summary.policy is None
    evaluate("expert", tmp_path / "one", episodes=2, workers=1, **settings)
    log = tmp_path / "one/episodes.jsonl"
    log.write_text(log.read_text()[:-20])
    assert evaluate("expert", tmp_path / "one", episodes=3, workers=1, **settings) == summary
    assert rows(tmp_path / "one") == rows(tmp_path / "two")


def test_passes_over_the_seeds_of_the_demonstrations_and_records_the_execution(run, tmp_path):
    summary = evaluate(run, tmp_path, episodes=1, seed=1, videos=0, execution=Execution(50, 0.01, 3))
    assert [row["seed"] for row in rows(tmp_path)] == [3] and summary.execution.latency == 3
    assert rows(tmp_path)[0]["held_steps"] == 3 and summary.conditions["none"].held_share == 3 / 400
    assert "Steps held" in (tmp_path / "report.html").read_text()


def test_warns_when_the_simulator_no_longer_renders_the_reference_frame(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "run")
    (path,) = copy.glob("checkpoints/*/reference_0.png")
    Image.open(path).point(lambda value: value * 0.7).save(path)
    evaluate(copy, tmp_path / "eval", episodes=1, videos=0, quality="full")
    for place in (capsys.readouterr().err, (tmp_path / "eval/report.html").read_text()):
        assert "no longer renders" in place and "trained with the render quality fast" in place


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--shifts", "darkr"], "Did you mean 'darker'"),
        (["--robot", "metaworld/hammer"], "policy has the camera top"),
        (["--image-size", 64, 64], "does not fit"),
        (["--horizon", 101], "100 steps at a time"),
        (["--shift-episodes", 3], "No shift is played"),
        (["--distractors", "ycb", "--shifts", "darker"], "No shift adds distractors"),
        (["--episodes", 0], "episodes is 0"),
        (["--robot", Path(__file__).parents[2] / "hardware/aloha1.toml"], "robotstack trial"),
        (["--robot", "absent.toml"], "Cannot read absent.toml"),
    ],
)
def test_a_wrong_setting_creates_nothing(run, tmp_path, capsys, flags, named):
    assert named in refusal(capsys, "eval", run, "--out", tmp_path / "eval", *flags)
    assert contents(tmp_path) == {}


def test_keeps_another_evaluation(run, evaluation, capsys):
    before = contents(evaluation)
    assert "another evaluation" in refusal(capsys, "eval", run, "--out", evaluation, "--latency", 1)
    assert "larger evaluation" in refusal(capsys, "eval", run, "--out", evaluation, "--episodes", 2)
    assert "other files" in refusal(capsys, "eval", run, "--out", run)
    assert contents(evaluation) == before


def test_refuses_a_folder_in_use_and_flags_that_the_expert_ignores(tmp_path, capsys):
    command = ["eval", "expert", "--robot", "kitchen/knob1_on", "--out", tmp_path]
    with exclusive_folder(tmp_path):
        assert "is writing to" in refusal(capsys, *command)
    assert "The expert is a script" in refusal(capsys, *command, "--checkpoint", "best")


def test_a_policy_from_the_original_simulators_files_needs_only_the_task(tmp_path, capsys):
    run = train_act(aloha_files.write_folder(tmp_path / "data", "act_sim"), tmp_path / "run", model=MODEL)
    assert "--robot" in refusal(capsys, "eval", run, "--out", tmp_path / "eval")
    summary = evaluate(run, tmp_path / "eval", robot="aloha/transfer_cube", episodes=1, videos=0)
    assert summary.quality == "full" and summary.conditions["none"].episodes == 1
