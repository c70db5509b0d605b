import json
import os
import pickle
import runpy
import shutil

import numpy as np
import pytest
import torch

import robotstack as rs
from tests.commands import call, refusal
from tests.shared_files import shared


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    case, tools = (
        json.loads(shared("data/act_parity.json").read_text()),
        runpy.run_path(shared("data/act_parity.py")),
    )
    folder = tmp_path_factory.mktemp("original")
    tools["write_checkpoint"](case, folder)
    return case, folder, rs.Observation(*tools["observation"](case))


@pytest.fixture
def arguments(reference, tmp_path):
    case, folder, _ = reference
    source = shutil.copytree(folder, tmp_path / "source")
    return [
        "import-act",
        source,
        "--cameras",
        *case["cameras"],
        "--image-size",
        *case["image_size"],
        "--decoder-output",  # since its seeded weights make every layer look trained
        "first",
        "--out",
        tmp_path / "run",
    ]


def test_predicts_what_the_original_does(reference, arguments, tmp_path):
    case, _, seen = reference
    assert call(*arguments) == 0 and call(*arguments) == 0
    policy = rs.load_policy(tmp_path / "run", device="cpu")
    np.testing.assert_allclose(policy.predict(seen), case["actions"], atol=1e-4, rtol=0)
    assert policy.info.spec is None and policy.reference_frames == {}


def test_refuses_a_folder_with_another_import(arguments, capsys):
    assert call(*arguments) == 0
    assert "holds another run" in refusal(capsys, *arguments, "--heads", 4)


def test_names_a_missing_statistic(arguments, tmp_path, capsys):
    path = tmp_path / "source/dataset_stats.pkl"
    path.write_bytes(
        pickle.dumps({k: v for k, v in pickle.loads(path.read_bytes()).items() if k != "qpos_std"})
    )
    assert "lacks qpos_std" in refusal(capsys, *arguments)
    assert not (tmp_path / "run").exists()


def test_names_a_missing_tensor(arguments, tmp_path, capsys):
    path = tmp_path / "source/policy_best.ckpt"
    torch.save({k: v for k, v in torch.load(path).items() if "latent_proj" not in k}, path)
    assert "latent_proj" in refusal(capsys, *arguments)


@pytest.mark.parametrize("name", ["dataset_stats.pkl", "policy_best.ckpt"])
def test_runs_no_code_from_either_file(arguments, tmp_path, capsys, name):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    with (tmp_path / "source" / name).open("wb") as file:
        (torch.save if name.endswith("ckpt") else pickle.dump)({"qpos_mean": Trap()}, file)
    assert "nothing in it was run" in refusal(capsys, *arguments)
    assert not (tmp_path / "sprung").exists() and not (tmp_path / "run").exists()
