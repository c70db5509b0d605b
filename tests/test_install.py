"""The package works away from its checkout. The dependencies are this environment's."""

import json
import os
import subprocess
import sys

import pytest

from tests.shared_files import CHECKOUT


def python(folder, *arguments, **variables):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, cwd=folder, env=os.environ | variables)


def install(folder, target):
    """Install the package into the folder, and return a function that runs its command there."""
    site = str(folder / "site")
    python(folder, "-m", "pip", "install", "--no-deps", "--target", site, target)
    python(
        folder, "-c", f"import robotstack; assert robotstack.__file__.startswith({site!r})", PYTHONPATH=site
    )

    def robotstack(command, **variables):
        python(folder, "site/bin/robotstack", *command.split(), PYTHONPATH=site, **variables)

    return robotstack


def conditions(evaluation):
    return json.loads((evaluation / "summary.json").read_text())["conditions"]


def test_the_demo_runs_from_the_wheel(tmp_path):
    python(tmp_path, "-m", "build", "--outdir", "dist", CHECKOUT)  # by way of the source archive
    (wheel,) = tmp_path.glob("dist/*.whl")
    robotstack = install(tmp_path, wheel)
    robotstack(
        "demo --task toy/reach --encoder toy_patches --demos 3 --steps 2 --harden-steps 10 --episodes 1 "
        "--device cpu --out demo",
        ROBOTSTACK_PLUGINS=str(CHECKOUT / "tests/closed_loop/toy.py"),
    )
    demo = tmp_path / "demo"
    assert [conditions(demo / name)["none"]["episodes"] for name in ("eval_plain", "eval")] == [1, 1]
    assert (demo / "run/hardening.html").exists()
    assert "eval_plain/report.html" in (demo / "report.html").read_text()


@pytest.mark.slow
def test_a_simulated_aloha_is_recorded_trained_and_evaluated_from_an_install_by_git(tmp_path):
    robotstack = install(tmp_path, f"git+{CHECKOUT.as_uri()}")
    robotstack(
        "record --robot aloha/transfer_cube --episodes 2 --image-size 48 64 --frame-every 50 --out data"
    )
    robotstack("train act --data data --encoder scratch:test_resnet --steps 2 --device cpu --out run")
    robotstack("eval run --episodes 1 --shifts distractor_easy --out eval")
    assert conditions(tmp_path / "eval")["distractor_easy"]["episodes"] == 1
