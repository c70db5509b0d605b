"""`robotstack improve`, on a plug-in whose demonstrations show only half of its task."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import robotstack as rs
from robotstack.core.loop import Outcome, Replay
from robotstack.core.takeover import TakeOver
from robotstack.data.dataset import episode_path
from robotstack.data.episode import EpisodeInfo
from robotstack.evaluation.statistics import score
from robotstack.hardware.virtual.launch import virtual_rig
from robotstack.hardware.virtual.options import VirtualOptions
from robotstack.policies.runs import find_checkpoint
from robotstack.runtime.record import record
from robotstack.training.hardening.harden import harden
from robotstack.training.improvement import rounds
from robotstack.training.improvement.results import BeforeAndAfter, Effort, Improvement, Round
from robotstack.training.recipes import make_config, train
from tests.commands import call, contents, printed_commands, refusal
from tests.data.recordings import save, write_dataset
from tests.data.test_intervention import flagged
from tests.runtime.test_supervision import arm  # noqa: F401
from tests.training.runs import train_act

SMALL = {"encoder": "state", "lr": 1e-2, "batch_size": 32, "model": {"hidden": [32], "norm": "batch"}}
QUICK = ["--episodes", 4, "--eval-episodes", 12, "--videos", 0, "--workers", 1]
CORRECT = [*QUICK, "--teach", "corrections"]


@pytest.fixture
def demos(use_plugins, tmp_path):
    use_plugins(Path(__file__).with_name("slider.py"))
    with rs.make_robot("test/slider") as robot:
        for seed in range(3):
            played = rs.run_episode(robot, robot.expert(), seed=seed, cameras=[lambda step: ["top"]])
            save(episode_path(tmp_path / "demos", seed), played, spec=robot.spec, info=EpisodeInfo(seed=seed))
    return tmp_path / "demos"


@pytest.fixture
def run(demos, tmp_path):
    return train(make_config("bc", preset="hu", data=demos, out=tmp_path / "run", steps=150, **SMALL))


def test_a_round_asks_for_demonstrations_only_where_the_run_fails(demos, tmp_path):
    shutil.copy(episode_path(demos, 0), episode_path(demos, 3))  # which --demos leaves out
    run = train(make_config("bc", preset="hu", data=demos, demos=3, out=tmp_path / "run", steps=150, **SMALL))
    done = rounds.improve(run, episodes=3, eval_episodes=12, videos=0, workers=1)
    out, (finished,) = tmp_path / "run_improved", done.rounds
    added = rs.open_dataset(out / "round_1/demonstrations")
    assert [episode.info.seed for episode in added] == [4, 6, 8]  # the goals that lie to the left
    assert (finished.effort.rollouts, finished.effort.operator_steps) == (18, 3 * 12)
    assert finished.comparison.before.successes <= 6 and finished.comparison.after.successes >= 11
    trained = json.loads((out / "best/run.json").read_text())
    assert trained["data"]["episodes"] == 3 + 3 and not trained["split"]["held_out"]
    assert trained["config"]["init_from"] is None and trained["config"]["model"]["hidden"] == [32]
    assert "demonstrated from 3 of those starts" in (out / "report.html").read_text()
    assert (out / "best").resolve() == out / "round_1/run"


def test_a_round_of_corrections_teaches_what_the_demonstrations_lack_and_survives_an_interruption(
    run, monkeypatch, capsys
):
    out, untouched = run.with_name("run_improved"), contents(run)

    def interrupt(config):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(rounds, "train", interrupt)
        assert call("improve", run, *CORRECT) == 130
    corrections = contents(out / "round_1/corrections")
    assert call("improve", run, *CORRECT) == 0
    assert contents(out / "round_1/corrections") == corrections and contents(run) == untouched

    (finished,) = json.loads((out / "improvement.json").read_text())["rounds"]
    before, after = (finished["comparison"][side]["successes"] for side in ("before", "after"))
    assert before <= 6 and after >= 11  # half of the goals lie to the left
    assert finished["comparison"]["p_value"] < 0.07 and finished["updates"] == 150
    recorded = rs.open_dataset(out / "round_1/corrections")
    assert [episode.info.seed for episode in recorded] == [3, 4, 5, 6] and recorded.cameras == {
        "top": (48, 64)
    }
    steps = sum(int(episode.intervention.sum()) for episode in recorded)
    assert finished["effort"]["operator_steps"] == steps
    assert f"with {steps / 600:.2f} minutes" in (out / "report.html").read_text()

    done = contents(out)
    assert call("improve", run, *CORRECT) == 0 and contents(out) == done
    assert "--rounds 2" in capsys.readouterr().err
    assert "eval_episodes" in refusal(capsys, "improve", run, "--eval-episodes", 5)
    assert "steps is 150 there and 9 here" in refusal(capsys, "improve", run, *CORRECT, "--steps", 9)

    shared = [path for part in ("run", "corrections") for path in (out / "round_1" / part).rglob("*")]
    assert not [path for path in shared if path.is_file() and bytes(run.parent) in path.read_bytes()]
    assert call("repeat", out / "best", "--out", run.with_name("again")) == 0
    assert "bit for bit" in capsys.readouterr().out


def test_rounds_start_from_the_best_run_and_keep_its_settings_and_every_correction(
    demos, tmp_path, monkeypatch
):
    more = shutil.copytree(demos, tmp_path / "more")
    settings = {"demos": 4, "data_weights": [3, 1], "steps": 2, "seed": 5}
    run = train(make_config("bc", preset="hu", data=[demos, more], out=tmp_path / "run", **settings, **SMALL))
    (recipe := tmp_path / "recipe.toml").write_text("demos = 2")
    wins = {0: 5, 1: 2, 2: 7}

    def compare(self, pair, env):
        return BeforeAndAfter(*(scored(wins[each]) for each in pair), None, "")

    monkeypatch.setattr(rounds._Rounds, "_evaluate", compare)
    done = rounds.improve(run, rounds=2, episodes=2, workers=1, config=recipe, teach="corrections")
    assert [each.started_from for each in done.rounds] == [0, 0] and done.best == 2
    last = json.loads((tmp_path / "run_improved/round_2/run/run.json").read_text())
    assert last["origin"]["run"] == f"$HERE/../../../{run.name}" and last["data"]["episodes"] == 2 + 4
    assert (last["config"]["data_weights"], last["config"]["seed"]) == ([3, 1, 2, 2], 5)
    seeds = [
        e.info.seed for n in (1, 2) for e in rs.open_dataset(tmp_path / f"run_improved/round_{n}/corrections")
    ]
    assert seeds == [2, 3, 4, 5]


def scored(wins):
    return score([Outcome(1, success=number < wins) for number in range(10)])


@pytest.mark.parametrize(("simulated", "best"), [(True, 1), (False, 3)])
def test_a_real_robot_s_runs_are_compared_only_within_a_round(simulated, best):
    """The scene got harder in round 3, where the new run still beat that of round 1."""
    played = [(0, 5, 8), (1, 8, 6), (1, 3, 4)]
    effort = Effort(1, 0, 1, 1, 1)
    finished = tuple(
        Round(number, effort, 1, BeforeAndAfter(scored(before), scored(after), None, ""), start)
        for number, (start, before, after) in enumerate(played, 1)
    )
    assert Improvement({}, "run", "robot", 10.0, simulated, finished).best == best


def test_mistakes_are_refused_before_any_rollout(run, demos, tmp_path, capsys):
    def refused(*flags):
        message = refusal(capsys, "improve", run, *flags)
        assert not run.with_name("run_improved").exists()
        return message

    assert "never changed" in refused("--out", run / "better")
    assert "never changed" in refused("--out", demos / "better")
    assert "take over" in refused("--robot", "test/unattended", "--teach", "corrections")
    assert "only on a real robot" in refused("--rollout-steps", 5)
    assert "holds no trial" in refused("--trial", demos)
    assert "seed" in refused("--seed", 0)
    assert "rounds" in refused("--rounds", 0)
    (recipe := tmp_path / "recipe.toml").write_text("operator_shar = 0.5")
    assert "operator_share" in refused("--config", recipe)
    for line in 'data = ["more"]', "data_weights = [1, 2]", "demos = 4":
        recipe.write_text(line)
        assert line.split()[0] in refused("--config", recipe)
    assert "does not fit" in refused("--data", write_dataset(tmp_path / "other", 1))
    shutil.copy(episode_path(demos, 0), episode_path(demos, 3))
    assert "learned from 3 episodes" in refused()
    shutil.rmtree(demos)
    assert "which is not there" in refused()


def test_a_run_that_learned_from_rewards_is_refused(tmp_path, capsys):
    run = Path(__file__).parents[1] / "compatibility/e36f6d5/drqv2"
    assert "learns from rewards" in refusal(capsys, "improve", run, "--out", tmp_path)


def test_effort_counts_each_take_over_and_each_of_the_operator_s_rows(tmp_path):
    for number, flags in enumerate(["0110011", "000", "11"]):
        save(episode_path(tmp_path, number), flagged([flag == "1" for flag in flags]))
    assert Effort.of(rs.open_dataset(tmp_path)) == Effort(3, 1, takeovers=3, operator_steps=6, steps=12)


@pytest.mark.slow
def test_a_hardened_run_stays_hardened_over_two_rounds(demos, tmp_path):
    hardened = harden(
        train_act(demos, tmp_path / "plain"), demos, tmp_path / "hard", steps=10, tune_steps=0, fixed=["top"]
    )
    for count in 1, 2:
        assert call("improve", hardened, "--rounds", count, *CORRECT) == 0
    last = find_checkpoint(tmp_path / "hard_improved/round_2/run")
    name = "scene_filter.safetensors"
    assert (last.folder / name).read_bytes() == (find_checkpoint(hardened).folder / name).read_bytes()
    assert last.description.info.training_seeds == tuple(range(11))
    assert json.loads((last.run / "run.json").read_text())["data"]["episodes"] == 11


@pytest.mark.slow
def test_a_whole_round_through_the_virtual_rig_s_leaders(tmp_path):
    options = VirtualOptions(("top",), (48, 64), fps=5, speed=1.0, lockstep=True)
    with virtual_rig(tmp_path / "rig.toml", options) as rig:
        assert (
            call(
                "record",
                "--robot",
                rig.path,
                "--episodes",
                1,
                "--steps",
                30,
                "--out",
                tmp_path / "data",
                "--yes",
            )
            == 0
        )
        run = train_act(tmp_path / "data", tmp_path / "run")
        done = rounds.improve(
            run,
            robot=str(rig.path),
            episodes=1,
            eval_episodes=1,
            rollout_steps=200,
            yes=True,
            teach="corrections",
        )
    (episode,) = rs.open_dataset(tmp_path / "run_improved/round_1/corrections")
    assert done.rounds[0].effort.operator_steps == episode.intervention.sum() > 20
    assert np.ptp(episode.qpos[episode.intervention], axis=0).max() > 0.1
    assert (tmp_path / "run_improved" / done.rounds[0].comparison.report).exists()


@pytest.mark.slow
def test_a_trial_s_advice_has_its_failed_placements_demonstrated_on_the_virtual_rig(tmp_path, capsys):
    options = VirtualOptions(("top",), (120, 160), fps=5, speed=1.0, lockstep=True)
    with virtual_rig(tmp_path / "rig.toml", options) as rig:
        robot = ["--robot", rig.path, "--yes"]
        assert call("record", *robot, "--episodes", 3, "--steps", 20, "--out", tmp_path / "data") == 0
        run = train_act(tmp_path / "data", tmp_path / "run")
        assert call("trial", run, *robot, "--placements", 3, "--steps", 20, "--out", tmp_path / "trial") == 0
        (command,) = printed_commands(capsys.readouterr().out)
        assert call(*command, "--yes", "--episodes", 2, "--eval-episodes", 1) == 0
    added = rs.open_dataset(tmp_path / "run_improved/round_1/demonstrations")
    played = {episode.info.seed for episode in rs.open_dataset(tmp_path / "trial/episodes")}
    assert len(added) == 2 and {episode.info.seed for episode in added} < played
    compared = rs.open_dataset(tmp_path / "run_improved/round_1/trial/episodes")
    assert {episode.info.seed for episode in compared} == {max(played) + 1}


@pytest.mark.slow
def test_a_person_is_shown_the_failed_placement_and_may_quit_there(arm, tmp_path):  # noqa: F811
    arm.answers, arm.spec = ["\n", "\n"], dataclasses.replace(arm.spec, default_cameras=("near",))
    record("bench", tmp_path / "data", 1)
    run, out = train_act(tmp_path / "data", tmp_path / "run"), tmp_path / "out"
    options = {"robot": "bench", "eval_episodes": 2, "rollout_steps": 20}
    answers = {"success?": ["y", "n"], "to demonstrate": ["q"]}

    def answer(question):
        arm.type(next((own.pop(0) for words, own in answers.items() if words in question), "\n"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("robotstack.core.terminal.notify", answer)
        patch.setattr(Outcome, "mostly_held", False)  # the bench's clock outruns any policy
        assert not rounds.improve(run, out, **options).rounds and not any(answers.values())
    (asked,) = json.loads((out / "round_1/demonstrations/requests.json").read_text())["starts"]
    assert asked["photo"] == str(out / "round_1/search/placements/2.jpg")
    assert (out / "round_1/overlay.jpg").exists() and not (out / "round_1/run").exists()


def test_q_in_the_last_rollout_ends_the_command_before_any_training(arm, tmp_path):  # noqa: F811
    arm.answers, arm.spec = ["\n", "\n"], dataclasses.replace(arm.spec, default_cameras=("near",))
    record("bench", tmp_path / "data", 1)
    run = train_act(tmp_path / "data", tmp_path / "run")
    arm.teleoperator = lambda: Replay(np.zeros((99, 1)))
    arm.answers = ["\n"] * 3  # to connect for the check, to connect again, and to begin

    def act_and_type(self, observation, step):
        arm.type("b" if step == 1 else "sq" if step == 4 else "x")
        return act(self, observation, step)

    act = TakeOver.act
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TakeOver, "act", act_and_type)
        done = rounds.improve(
            run, tmp_path / "out", robot="bench", episodes=1, rollout_steps=20, teach="corrections"
        )
    (corrected,) = rs.open_dataset(tmp_path / "out/round_1/corrections")
    assert corrected.intervention.any() and not done.rounds and not (tmp_path / "out/round_1/run").exists()
