import shutil
from dataclasses import replace

import pytest
import safetensors.torch
import torch

import robotstack as rs
from robotstack.policies.runs import find_checkpoint
from robotstack.training.imitation import ImitationRun
from tests.training.runs import checkpoint_steps, metrics, train_act, weights


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    """Its held-out error is lowest at step 2, while its training error falls on."""
    validate, errors = ImitationRun._validate, iter(enumerate([5, 1, 2, 3, 4, 5, 6], 1))

    def scripted(self, samples):
        (held_out, training), (step, error) = validate(self, samples), next(errors)
        return replace(held_out, l1=error), replace(training, l1=1 / step)

    out = tmp_path_factory.mktemp("lab@home") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImitationRun, "_validate", scripted)
        train_act(data, out, steps=4, validate_every=1, keep_every=3)
        return train_act(data, out, steps=7, validate_every=1, keep_every=5)


def test_the_last_the_best_and_every_nth_are_kept(run):
    assert checkpoint_steps(run) == [2, 3, 5, 7]
    assert [row["step"] for row in metrics(run) if row.get("overfits")] == [5, 6, 7]


@pytest.mark.parametrize(
    ("name", "step", "label"),
    [
        ("", 7, "final"),
        ("@last", 7, "final"),
        ("@best", 2, "best"),
        ("/@Best", 2, "best"),
        ("@3", 3, "intermediate"),
    ],
)
def test_an_address_names_a_checkpoint(run, name, step, label):
    found = find_checkpoint(f"{run}{name}")
    assert (found.folder, found.run, found.label) == (run / f"checkpoints/step_{step}", run, label)
    stored = safetensors.torch.load_file(found.folder / "policy.safetensors")
    assert torch.equal(rs.load_policy(f"{run}{name}", device="cpu").head.weight, stored["head.weight"])


def test_an_absent_checkpoint_lists_those_present(run):
    for name in ("4", "bset", ""):
        with pytest.raises(rs.RobotstackError, match=r"It has @2 \(@best\), @3, @5, @7 \(@last\)"):
            rs.load_policy(f"{run}@{name}")
    with pytest.raises(rs.RobotstackError, match="name different checkpoints"):
        rs.load_policy(f"{run}@3", checkpoint="best")


def test_a_folder_may_have_an_at_sign_in_its_name(run, tmp_path):
    (tmp_path / "copy").mkdir()
    copy = shutil.copytree(run, tmp_path / "copy@3")
    assert [find_checkpoint(each).description.progress.step for each in (copy, f"{copy}@5")] == [7, 5]


def test_the_average_follows_its_formula_and_resumes(data, tmp_path):
    settings = {"schedule": "constant", "lr": 0.01, "steps": 5}
    plain = train_act(data, tmp_path / "plain", keep_every=1, **settings)
    heads = [rs.load_policy(f"{plain}@{step}", device="cpu").head.weight for step in range(1, 6)]
    expected = heads[0]
    for step, head in enumerate(heads[1:], 2):
        expected = expected + (head - expected) * max(0.4, step**-0.75)
    averaged = train_act(data, tmp_path / "averaged", ema_decay=0.6, **settings)
    torch.testing.assert_close(weights(averaged)["head.weight"], expected)
    train_act(data, tmp_path / "broken", ema_decay=0.6, **settings | {"steps": 3})
    broken = train_act(data, tmp_path / "broken", ema_decay=0.6, **settings)
    torch.testing.assert_close(weights(broken), weights(averaged), rtol=0, atol=0)


def test_a_run_that_holds_nothing_out_has_no_best(data, tmp_path):
    run = train_act(data, tmp_path / "run", steps=1, validation=0)
    with pytest.raises(rs.RobotstackError, match=r"no best checkpoint.*It has @1 \(@last\)"):
        find_checkpoint(run, "best")
