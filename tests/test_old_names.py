"""released_names.txt has a line for each module of the first release: its path, and then its public names."""

import subprocess
import sys
from pathlib import Path

import pytest

from robotstack.old_names import MOVED

# Parts of the readers and the emulator that were never in the manual, and have no counterpart today.
WITHOUT_COUNTERPART = """
    data.dataset:layout data.dataset:require_alike data.formats.aloha:AlohaEpisode
    data.formats.answers:Answers
    data.formats.benchmarks:read_robomimic data.formats.benchmarks:read_d4rl data.formats.foreign:Question
    data.formats.foreign:TASK_NOTE data.formats.foreign:plain_spec data.formats.papers:read_paper_pickle
    encoders.renaming:FOREIGN_MARKS hardware.virtual.world:finger_at
    hardware.virtual.world:horn_at operation.operators:Attended policies.configs:METHOD_TITLES
"""
LIST_MISSING = """
import importlib, sys
from robotstack.robots import load_triton_first
from robotstack.sim.opengl import load_mujoco
load_triton_first(), load_mujoco()
for path, *names in map(str.split, sys.stdin):
    module = importlib.import_module(f"robotstack.{path}")
    print(*(f"missing={path}:{name}" for name in names if not hasattr(module, name)))
"""


def test_every_released_module_imports_and_has_its_names():
    """In a process of its own, since it imports every simulator."""
    released = Path(__file__).with_name("released_names.txt").read_text()
    line = [sys.executable, "-c", LIST_MISSING]
    words = subprocess.run(line, input=released, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    missing = [word.removeprefix("missing=") for word in words if word.startswith("missing=")]
    assert missing == WITHOUT_COUNTERPART.split()


def test_an_old_name_is_todays_object_and_no_file_stands_behind_its_module():
    from robotstack.operation import record
    from robotstack.operation.session import Played

    from robotstack.runtime import record as todays
    from robotstack.runtime.session import EpisodeReport

    assert record.record is todays.record and Played is EpisodeReport
    assert "operation.record" in MOVED and not Path("robotstack/operation").exists()
    with pytest.raises(ImportError):
        from robotstack.operation.session import Unheard  # noqa: F401
