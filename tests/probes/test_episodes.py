"""The probes of episodes, on frames that show the episode's progress as a bar."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from robotstack.core.files import exclusive_folder
from robotstack.core.loop import Transition
from robotstack.core.robot import Observation, Step
from robotstack.data.dataset import episode_path
from robotstack.probes import progress, state
from robotstack.probes.config import NotApplicable, RewardProbe, StateProbe, TransportProbe
from robotstack.probes.run import probe
from tests.commands import call, refusal
from tests.data.recordings import SPEC, save, write_dataset
from tests.policies.tiny import RESNET
from tests.probes.encoders import blind, extractor

ROWS = 20


def episode(places):
    """A white bar stands at column 2 + 3 x place. The reward is for being on schedule."""
    seen = []
    for place in [*places, places[-1]]:
        frame = np.full((48, 64, 3), 60, np.uint8)
        frame[20:28, 2 + 3 * place : 5 + 3 * place] = 255
        seen.append(
            Observation(np.zeros(14), {"top": frame}, state=np.array([place / ROWS, 1 - place / ROWS]))
        )
    rewards = -np.abs(np.roll(places, -1) - np.roll(np.arange(ROWS), -1))
    return [
        Transition(
            row, seen[row], action := np.full(14, place / ROWS), Step(action, rewards[row]), seen[row + 1]
        )
        for row, place in enumerate(places)
    ]


def write(folder, schedules):
    for number, places in enumerate(schedules):
        save(episode_path(folder, number), episode(list(places)), spec=SPEC, lossless=True)
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("bars"), [range(ROWS)] * 5)


def bar(pixels):
    """Where the bar is, whatever the light and the colours."""
    return functional.one_hot(pixels[:, :, 22:26, 3:62:3].amin((1, 2)).argmax(1), ROWS).float()


def strip(pixels):
    return pixels[:, 0, 24, 3:62:3]


def test_state_is_read_from_features_that_hold_it(data):
    seeing, unseeing = (state.state(StateProbe(data=data), extractor(read)).values for read in (bar, blind))
    variance = np.var(np.arange(ROWS) / ROWS)
    assert seeing["loss"] < 1e-4 and seeing["loss_of_the_mean"] == pytest.approx(variance)
    assert unseeing["loss"] == pytest.approx(variance, rel=0.02)


def test_transport_is_diagonal_for_features_that_tell_progress(data):
    seeing, unseeing = (
        progress.transport(TransportProbe(data=data), extractor(read)).values for read in (bar, blind)
    )
    assert seeing["diagonal"] == pytest.approx(1)
    assert unseeing["diagonal"] == pytest.approx((5 * ROWS - 6) / ROWS**2) == unseeing["diagonal_by_chance"]


def test_the_visual_reward_follows_the_task_s_own(tmp_path):
    def arc(pixels):
        angles = bar(pixels).argmax(1) / ROWS
        return torch.stack([angles.cos(), angles.sin()], 1)

    data = write(tmp_path, [range(ROWS), range(ROWS), [0] * ROWS, [min(row, 9) for row in range(ROWS)]])
    assert progress.reward(RewardProbe(data=data), extractor(arc)).values["pearson"] > 0.5
    with pytest.raises(NotApplicable):
        progress.reward(RewardProbe(data=data, demos=2), extractor(arc))


def test_commands_say_what_the_data_lacks(tmp_path, capsys):
    write_dataset(tmp_path, 3)
    command = "probe", "state", "--encoder", RESNET, "--data", tmp_path
    assert "3 episodes, not 4" in refusal(capsys, *command, "--demos", 4)
    assert call(*command) == 0
    assert "Only a simulator's" in capsys.readouterr().out


def test_a_folder_in_use_is_refused_before_the_encoder_is_loaded(data, tmp_path, capsys):
    flags = ["--data", data, "--weights", tmp_path / "absent.pth", "--out", tmp_path]
    with exclusive_folder(tmp_path):
        assert "Another robotstack process" in refusal(capsys, "probe", "state", *flags)


@pytest.mark.parametrize(
    ("kind", "flag"), [("jaccard", "--protocol"), ("attention", "--protocol"), ("jaccard", "--cameras")]
)
def test_a_flag_that_would_be_ignored_is_refused(kind, flag, data, tmp_path, capsys):
    flags = ["--data", data, flag, "hu", "--out", tmp_path]
    assert f"Leave out {flag}" in refusal(capsys, "probe", kind, *flags)


def test_paths_may_be_text_and_start_at_home(data, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "episodes").symlink_to(data)
    result = probe(TransportProbe(encoder=RESNET, data="~/episodes"), "~/out")
    assert "diagonal" in result.values and (tmp_path / "out/probe.json").is_file()
