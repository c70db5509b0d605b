"""A policy of several tasks: its training, its reading, its files, and the evaluations of it."""

import json
import shutil

import numpy as np
import pytest

import robotstack as rs
from robotstack.core.files import read_jsonl
from robotstack.evaluation.evaluate import evaluate
from robotstack.evaluation.listening import ANOTHER, RIGHT, UNSEEN
from robotstack.offline.evaluate import evaluate_offline
from robotstack.offline.report import findings
from robotstack.policies.acceleration import Accelerator
from robotstack.policies.checkpoint import save_checkpoint
from robotstack.policies.info import UNSURE, LearnedTask, PolicyInfo
from robotstack.policies.reader import SentenceReader
from robotstack.policies.runs import Progress
from robotstack.serving import protocol
from robotstack.serving.client import ServerConnection, ServerError
from robotstack.serving.export import export_onnx, onnx_inputs
from robotstack.serving.server import serving
from robotstack.testing.policy import random_batch, untrained_policy
from robotstack.training.samples import Samples
from tests.commands import call, refusal

RED, GREEN, BLUE = SENTENCES = [f"go to the {colour} spot" for colour in ("red", "green", "blue")]
SPOTS = np.array([[0.7, 0.0], [-0.35, 0.6], [-0.35, -0.6]])


def seen(task):
    return rs.Observation(np.zeros(2), state=np.append(SPOTS, [0, 0]), task=task)


def heads_for(chunk):
    return int((SPOTS @ chunk[0]).argmax())


def info_of(*sentences, text_encoder="toy_words", **fields):
    tasks = tuple(LearnedTask((sentence,)) for sentence in sentences)
    given = {"cameras": {}, "joint_names": ("x", "y"), "action_names": ("move_x", "move_y")} | fields
    return PolicyInfo(**given, tasks=tasks, text_encoder=text_encoder)


def test_one_scene_and_three_sentences_give_three_motions(trained):
    policy = rs.load_policy(trained / "run")
    for wording in "go to the {} spot", "GO TO THE {} SPOT!", "now please go to that {} spot":
        told = [wording.format(colour) for colour in ("red", "green", "blue")]
        assert [heads_for(policy.predict(seen(each))) for each in told] == [0, 1, 2]
        assert not policy.alarms
    policy.predict(seen("make a sandwich"))
    assert policy.alarms[0].startswith(UNSURE)
    last = read_jsonl(trained / "run/metrics.jsonl")[-1]
    assert set(last["validation_by_task"]) == set(SENTENCES) and last["sentence_effect"] > 0.1


@pytest.mark.parametrize(
    ("task", "words"),
    [(None, "told none.*'go to the red spot'"), (" ", "0 char"), ("a" * 1001, "1001 char"), (3, "be text")],
)
def test_a_missing_or_bad_sentence_is_refused(trained, task, words):
    with pytest.raises(rs.RobotstackError, match=words):
        rs.load_policy(trained / "run").predict(seen(task))


def test_evaluation_says_what_was_asked_and_what_was_done(trained, tmp_path):
    wordings = tmp_path / "unseen.toml"
    wordings.write_text(f'"{RED}" = ["<b>red</b> please"]\n"{GREEN}" = ["the blue one"]\n')
    summary = evaluate(
        trained / "run", tmp_path / "eval", episodes=12, wordings=wordings, workers=1, videos=0
    )
    tasks, reds = summary.tasks, summary.tasks.by_task[RIGHT][RED]
    assert list(summary.conditions) == ["none"] and sorted(tasks.by_task[RIGHT]) == sorted(SENTENCES)
    assert tasks.listening[RIGHT].successes >= 9 and tasks.listening[ANOTHER].successes == 0
    assert tasks.by_task[UNSEEN][RED].successes == reds.successes > 0
    assert tasks.by_task[UNSEEN][GREEN].successes == 0 and list(tasks.failed_wordings) == ["the blue one"]
    assert "The policy listens" in (tmp_path / "eval/report.html").read_text()


def test_recorded_episodes_show_whether_it_listens(trained, tmp_path):
    deaf = rs.load_policy(trained / "run")
    deaf.task_codes[:] = deaf.task_codes.mean(0)
    save_checkpoint(tmp_path / "deaf", deaf, Progress())
    summary = evaluate_offline(
        [trained / "run", tmp_path / "deaf"], trained / "data", tmp_path / "out", samples=60
    )
    (heeding, ignoring), said = summary.runs, " ".join(finding.text for finding in findings(summary))
    assert heeding.sentence.change.mean > 0.1 and ignoring.sentence.change.mean == 0
    assert "run listens to the sentence" in said and "deaf ignores the sentence" in said
    assert set(heeding.errors.by_task) == set(SENTENCES)


def test_the_server_takes_openpis_prompt(trained):
    def ask(address, **prompt):
        connection = ServerConnection(address)
        try:
            return connection.ask({"privileged_state": seen(None).state} | prompt, 60)
        finally:
            connection.close()

    with serving(trained / "run", port=0) as address:
        assert [heads_for(ask(address, prompt=each)["actions"]) for each in SENTENCES] == [0, 1, 2]
        assert ask(address, prompt="make a sandwich")["alarms"][0].startswith(UNSURE)
        with pytest.raises(ServerError, match="told none"):
            ask(address)
    with serving(trained / "run", port=0, task=BLUE) as address:
        assert [heads_for(ask(address, **each)["actions"]) for each in ({}, {"prompt": RED})] == [2, 0]
        assert protocol.DEFAULT_PROMPT in ServerConnection(address).metadata


@pytest.mark.slow
def test_an_exported_file_takes_the_sentence_as_text(trained, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    with pytest.raises(rs.RobotstackError, match=UNSURE):
        export_onnx(trained / "run", tmp_path / "far.onnx", tasks=["make a sandwich"])
    export_onnx(trained / "run", tmp_path / "run.onnx", tasks=["now go to that green spot"])
    session, policy = onnxruntime.InferenceSession(tmp_path / "run.onnx"), rs.load_policy(trained / "run")
    sentences = json.loads(session.get_modelmeta().custom_metadata_map["sentences"])
    assert sorted(sentences) == sorted([*SENTENCES, "now go to that green spot"])
    (chunks,) = session.run(None, onnx_inputs(policy, list(map(seen, [BLUE, sentences[-1], RED]))))
    assert list(map(heads_for, chunks)) == [2, 1, 0]
    with pytest.raises(Exception, match="none of the sentences"):
        session.run(None, onnx_inputs(policy, [seen("anything else")]))


@pytest.mark.slow
def test_a_new_task_leaves_the_old_ones_as_they_were(trained, tmp_path, capsys):
    shutil.copytree(trained / "data", data := tmp_path / "data")
    assert call("data", "label", data, "--episodes", "0-4", "--task", "stay 原地") == 0
    command = "train", "bc", "--data", data, "--init-from", trained / "run", "--out", tmp_path / "run"
    assert call(*command, "--steps", 1, "--lr", 0) == 0
    old, new = map(rs.load_policy, (trained / "run", tmp_path / "run"))
    assert [task.sentence for task in new.info.tasks] == [
        *(task.sentence for task in old.info.tasks),
        "stay 原地",
    ]
    np.testing.assert_allclose(
        new.predict(seen(BLUE)), old.predict(seen(BLUE)), atol=0.05
    )  # batch norm's means move
    assert call("data", "label", data, "--episodes", "0", "--task", RED) == 0
    assert "sentences changed" in refusal(capsys, *command, "--steps", 2, "--lr", 0)


def test_tasks_are_drawn_evenly_and_paired_within_themselves(trained):
    dataset = rs.open_dataset(trained / "data")
    reds, blues = ([each for each in dataset if each.info.task == task] for task in (RED, BLUE))
    samples = Samples([*reds[:20], *blues[:2]], info_of(RED, BLUE), 2, None, Accelerator("cpu"))
    random = np.random.default_rng(0)
    drawn = samples.draw(random, 2000, 0.1)
    assert samples.tasks[drawn].mean() == pytest.approx(0.5, abs=0.04)
    paired = samples.tasks[samples.paired(random, drawn[:100])]
    assert (paired[::2] == paired[1::2]).all()


@pytest.mark.parametrize(
    ("method", "model"),
    [("act", {}), ("act", {"mlp": False}), ("flow", {}), ("bc", {})],
    ids=["act", "transformer", "flow", "bc"],
)
def test_every_method_is_told_the_task(method, model):
    policy = untrained_policy(method, info=info_of(RED, BLUE, cameras={"top": (32, 32)}), **model).eval()
    batch = random_batch(policy)
    assert batch["task"].tolist() == [0, 1, 0, 1]
    policy.task_codes.requires_grad_(True)
    policy.losses(batch)["loss"].backward()
    assert policy.task_codes.grad.abs().sum(1).min() > 0


def test_wordings_that_act_alike_are_no_rivals():
    sentences = [wording.format(colour) for colour in ("red", "blue") for wording in ("go {}", "find {}")]
    reader = SentenceReader(info_of(*sentences))
    reader.fit()
    assert reader.read("go find red").doubt
    reader.note_behaviour(np.array([[1.0], [1.05], [-1.0], [-0.9]]))
    assert reader.read("go find red") in ((0, None), (1, None))


def test_a_sentence_is_encoded_once_and_a_learned_one_never():
    encoded = []
    rs.register_text_encoder(
        "counting", lambda: lambda text: encoded.append(text) or np.eye(9)[[len(text) % 9]]
    )
    reader = SentenceReader(info_of("up", "down", text_encoder="counting"))
    reader.fit()
    assert [reader.read(each).task for each in ("Down.", "sink", "sink", "up")] == [1, 1, 1, 0]
    assert encoded == ["up", "down", "sink"]


@pytest.mark.slow
def test_minilm_tells_left_from_right_from_a_checkpoint_with_no_hub(tmp_path, monkeypatch):
    sentences = [
        f"stack the {one} block on the {other} block" for one, other in (("red", "blue"), ("blue", "red"))
    ]
    sentences += ["push the puck left", "push the puck right", "open the drawer", "close the drawer"]
    info = info_of(*sentences, text_encoder="hf:sentence-transformers/all-MiniLM-L6-v2")
    policy = untrained_policy("bc", info=info)
    policy.reader.fit()
    save_checkpoint(tmp_path / "saved", policy, Progress())
    monkeypatch.setattr("robotstack.encoders.text._download", None)
    reader = rs.load_policy(tmp_path / "saved").reader
    reworded = ["set the red cube onto the blue cube", "set the blue cube onto the red cube"]
    reworded += ["slide the disc left", "slide the disc right", "please open that drawer", "shut the drawer"]
    assert [reader.read(each).task for each in reworded] == list(range(6))
    assert all(reader.read(each).doubt for each in ("make me a sandwich", "把方块放进托盘", "push the puck"))
