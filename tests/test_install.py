"""The package works away from its checkout. The dependencies are this environment's."""

import json
import os
import subprocess
import sys

import pytest

from tests.policies.tiny import ACT_FLAGS
from tests.shared_files import CHECKOUT


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_record_train_and_eval_run_from_an_install(tmp_path, source):
    def python(*arguments, **options):
        return subprocess.run([sys.executable, *map(str, arguments)], check=True, cwd=tmp_path, **options)

    target = f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        python("-m", "build", "--outdir", "dist", CHECKOUT)
        (target,) = tmp_path.glob("dist/*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", "site", target)
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    python("-c", f"import robotstack; assert robotstack.__file__.startswith({str(tmp_path)!r})", env=env)
    command = tmp_path / "site/bin/robotstack"
    small = ["--image-size", 48, 64, "--frame-every", 50]
    python(
        command, "record", "--robot", "aloha/transfer_cube", "--episodes", 2, "--out", "data", *small, env=env
    )
    python(command, "train", "act", "--data", "data", "--out", "run", "--steps", 2, *ACT_FLAGS, env=env)
    python(command, "eval", "run", "--episodes", 1, "--shifts", "distractor_easy", "--out", "eval", env=env)
    assert (
        json.loads((tmp_path / "eval/summary.json").read_text())["conditions"]["distractor_easy"]["episodes"]
        == 1
    )
