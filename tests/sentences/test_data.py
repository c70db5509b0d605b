"""Sentences in recordings, labels and other tools' files."""

import pytest
import torch

import robotstack as rs
from robotstack.data.labels import tasks_of
from robotstack.datatools.labelling import label_episodes
from robotstack.runtime.record import record
from robotstack.training.hardening.objects import find_objects
from tests.commands import call, contents, refusal
from tests.training.test_demonstrations import folder_of, training

OPEN, CLOSE, ODD = "Open the drawer", "Close the drawer", "<i>افتح</i> 'الدرج' =1"


def sentences(folder):
    return [episode.info.task for episode in rs.open_dataset(folder)]


@pytest.fixture
def folder(tmp_path):
    tasks = OPEN, "open the drawer.", CLOSE, None
    return folder_of(tmp_path / "data", *(rs.EpisodeInfo(task=task) for task in tasks))


def test_labels_rewrite_no_episode_and_travel_with_copies(folder, tmp_path):
    before = contents(folder)
    (tmp_path / "words.toml").write_text(f'"{CLOSE}" = ["Shut it", "{ODD}"]')
    label_episodes(folder, task=ODD, episodes=["3"])
    counts = label_episodes(folder, wordings=tmp_path / "words.toml")
    assert counts == {(OPEN,): 2, (CLOSE, "Shut it", ODD): 2}
    assert before.items() <= contents(folder).items()
    assert call("data", "select", folder, "--keep", "1-3", "--out", tmp_path / "part") == 0
    assert call("data", "convert", tmp_path / "part", tmp_path / "theirs", "--to", "lerobot") == 0
    for copy in tmp_path / "part", tmp_path / "theirs":
        assert sentences(copy) == ["open the drawer.", CLOSE, ODD]
        assert tasks_of(rs.open_dataset(copy))[1] == (CLOSE, "Shut it", ODD)
    label_episodes(tmp_path / "theirs", task="Wave", episodes=["1"])
    assert sentences(tmp_path / "theirs") == ["open the drawer.", "Wave", ODD]


def test_a_new_recording_gets_no_deleted_episodes_label(folder, tmp_path):
    label_episodes(folder, task="Wave")
    (folder_of(tmp_path / "new", rs.EpisodeInfo(task=CLOSE), first=9) / "episode_9.hdf5").replace(
        folder / "episode_3.hdf5"
    )
    assert sentences(folder) == ["Wave", "Wave", "Wave", CLOSE]


@pytest.mark.parametrize(
    ("wordings", "words"),
    [
        ('"Fold it" = ["a"]', "No episode is of 'Fold it'"),
        (f'"{OPEN}" = ["a"]\n"{CLOSE}" = ["A."]', "a wording of both"),
        (f'"{OPEN}" = [""]', "0 characters"),
        (f'"{OPEN}" = "a"', "words.toml"),
        (f'"{OPEN}" = ["\\u001b[2J"]', "no text"),
    ],
)
def test_bad_wordings_change_nothing(folder, tmp_path, capsys, wordings, words):
    (tmp_path / "words.toml").write_text(wordings)
    before = contents(folder)
    assert words in refusal(capsys, "data", "label", folder, "--wordings", tmp_path / "words.toml")
    assert contents(folder) == before


def test_training_reads_sentences_only_where_there_are_several(folder, tmp_path, capsys):
    def tasks(name, *flags):
        assert call(*training(folder, out=tmp_path / name), *flags) == 0
        return [task.sentence for task in rs.load_policy(tmp_path / name).info.tasks]

    assert "1 of the 4 episodes have no sentence" in refusal(capsys, *training(folder, out=tmp_path / "run"))
    assert tasks("mixed", "--mix-tasks", True) == []
    label_episodes(folder, task=CLOSE, episodes=["3"])
    assert tasks("two", "--text-encoder", "one_hot") == [OPEN, CLOSE]
    from_mixed = *training(folder, out=tmp_path / "more"), "--init-from", tmp_path / "two"
    label_episodes(folder, task=OPEN)
    assert call(*from_mixed) == 0 and len(rs.load_policy(tmp_path / "more").info.tasks) == 2
    assert tasks("one") == []


@pytest.mark.slow
def test_an_expert_is_never_recorded_under_a_goal_that_it_did_not_have(tmp_path):
    with pytest.raises(rs.RobotstackError, match="draws its own goal"):
        record("toy/errands", tmp_path, 9, task="go to the red spot", workers=1, cameras=[])
    assert set(sentences(tmp_path) if any(tmp_path.glob("episode*")) else ()) <= {"go to the red spot"}


def test_hardening_keeps_an_object_that_only_one_task_has():
    tasks, starts = torch.arange(12) % 2, torch.full((12, 3, 16, 16), 0.3)
    starts[tasks == 0, 0, 2:6, 2:6] = starts[tasks == 1, 2, 9:13, 9:13] = 1
    masks = torch.ones(12, 1, 16, 16)
    assert find_objects(starts, masks) == []
    found = find_objects(starts, masks, tasks)
    assert sorted((int(each.colour.argmax()), each.radius) for each in found) == [(0, 2), (2, 2)]
