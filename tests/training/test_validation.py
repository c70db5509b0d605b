import json
import shutil

import numpy as np
import pytest
import torch

import robotstack as rs
from robotstack.training.demonstrations import open_demonstrations
from robotstack.training.recipes import make_config, train
from robotstack.training.validation import draw_held_out, draw_split, overfits_since
from tests.data.recordings import write_dataset
from tests.training.runs import metrics, train_act, weights


def held_out(run):
    return [each["position"] for each in json.loads((run / "run.json").read_text())["split"]["held_out"]]


def forget_split(run):
    """As run.json was before splits were stored."""
    stored = json.loads((run / "run.json").read_text())
    del stored["split"]
    (run / "run.json").write_text(json.dumps(stored))


def link(folder, files):
    folder.mkdir()
    for number, file in enumerate(files):
        (folder / f"episode_{number}.hdf5").symlink_to(file)
    return folder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return sorted(write_dataset(tmp_path_factory.mktemp("nine"), 9).glob("*.hdf5"))


@pytest.mark.parametrize("share", [0.04, 0.2, 0.5, 0.9])
def test_episodes_stay_held_out_as_a_folder_grows(share):
    keys = list(map(str, range(80)))
    whole = draw_held_out(keys, share, seed=0)
    for count in range(3, 80):
        assert (
            set()
            < set(draw_held_out(keys[:count], share, 0))
            <= set(draw_held_out(keys[: count + 1], share, 0))
        )
    assert len(whole) == round(80 * share)


def test_every_episode_can_be_drawn():
    keys = list(map(str, range(48)))
    assert {position for seed in range(60) for position in draw_held_out(keys, 0.2, seed)} == set(range(48))


def test_a_copy_in_another_folder_is_held_out_too(files, tmp_path):
    dataset = open_demonstrations([link(tmp_path / "a", files), link(tmp_path / "b", files[::-1])], None)
    chosen = draw_split(dataset, 0.1, 0, {}).held_out
    assert len(chosen) == 4 and {17 - position for position in chosen} == set(chosen)


def test_each_folder_has_episodes_that_are_measured_and_never_learned_from(files, tmp_path, capsys):
    folders = [link(tmp_path / "old", files[:5]), link(tmp_path / "new", files[5:])]
    run = train_act(folders, tmp_path / "run", validate_every=2, match_jpeg=False)
    first, second = held_out(run)
    assert first < 5 <= second
    rest = link(tmp_path / "rest", [file for at, file in enumerate(files) if at not in (first, second)])
    torch.testing.assert_close(
        weights(run), weights(train_act(rest, tmp_path / "alone", validation=0)), rtol=0, atol=0
    )

    policy, row = rs.load_policy(run, device="cpu"), metrics(run)[-1]
    for side, episodes in (
        ("validation", [rs.open_dataset(files[at])[0] for at in (first, second)]),
        ("training", rs.open_dataset(rest)),
    ):
        errors = [
            np.abs(policy.predict(seen)[: len(episode) - at] - episode.applied_action[at : at + 5])
            for episode in episodes
            for at, seen in enumerate(episode.observations())
        ]
        by_joint = np.concatenate(errors).mean(0)
        assert list(row[f"{side}_by_joint"].values()) == pytest.approx(by_joint, rel=1e-2)
        assert row[f"{side}_l1"] == pytest.approx((by_joint / policy.action_std.numpy()).mean(), rel=1e-2)
    assert (
        f"{row['validation_l1']:.3g} on held-out episodes, and {row['training_l1']:.3g}"
        in capsys.readouterr().err
    )


def test_an_earlier_run_keeps_the_newest_held_out_and_hands_that_on(files, tmp_path):
    run = train_act(link(tmp_path / "few", files[:4]), tmp_path / "run", validation=0.25, steps=1)
    assert held_out(run) != [3]
    forget_split(run)
    old = shutil.copytree(run, tmp_path / "old")
    assert held_out(train_act(tmp_path / "few", run, validation=0.25, steps=2)) == [3]
    grown = link(tmp_path / "grown", files)
    for origin in (old, run):
        out = train(
            make_config(
                "act", data=grown, init_from=origin, out=tmp_path / f"from_{origin.name}", steps=1, seed=5
            )
        )
        assert [position for position in held_out(out) if position < 4] == [3]


@pytest.mark.parametrize(
    ("held", "training", "since"),
    [
        ([9, 5, 6, 7, 8], [9, 5, 4, 3, 2], 1),
        ([9, 5, 5.1, 5.1, 5.1], [9, 5, 4, 3, 2], 1),
        ([9, 5, 6, 7], [9, 5, 4, 3], None),  # too soon to tell
        ([9, 8, 7, 6, 5], [9, 5, 3, 2, 1], None),  # still improving
        ([9, 5, 5.1, 5.2, 5.1], [9, 5, 5, 4.9, 4.9], None),  # converged
        ([9, 5, 9, 20, 40], [9, 5, 8, 12, 20], None),  # diverging
    ],
)
def test_overfitting_is_told_from_noise_and_from_divergence(held, training, since):
    pairs = enumerate(zip(held, training, strict=True))
    lowest = overfits_since([{"step": step, "validation_l1": a, "training_l1": b} for step, (a, b) in pairs])
    assert (lowest and lowest["step"]) == since
