from dataclasses import dataclass, field
from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st

from robotstack.core.chunks import Execution
from robotstack.core.config import (
    Between,
    Bounded,
    Count,
    NonNegative,
    bounded,
    differences,
    from_plain,
    override,
    read_toml,
    to_plain,
)
from robotstack.core.messages import RobotstackError


@dataclass(frozen=True)
class Settings:
    name: str
    rate: float = 50.0
    execution: Execution = field(default_factory=Execution)
    spare: Execution | None = None
    by_name: dict[str, Execution] = field(default_factory=dict)
    several: tuple[Execution, ...] = ()


executions = st.builds(
    Execution, st.none() | st.integers(1, 99), st.none() | st.floats(0, 9), st.integers(0, 9)
)


@given(st.text(), st.floats(allow_nan=False), executions, st.none() | executions)
def test_plain_data_round_trips(name, rate, execution, spare):
    settings = Settings(name, rate, execution, spare, {name: execution}, (execution, execution))
    assert from_plain(Settings, to_plain(settings), "file") == settings


def test_a_table_overrides_only_the_keys_that_it_names():
    base = Settings("a", execution=Execution(horizon=5, latency=2))
    changed = override(base, {"execution": {"latency": 3}}, "file")
    assert changed == Settings("a", execution=Execution(horizon=5, latency=3))
    assert list(differences(to_plain(base), to_plain(changed))) == ["execution.latency is 2 there and 3 here"]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"rat": 1}, "Did you mean 'rate'"),
        ({"execution": {"horizn": 1}}, "Did you mean 'execution.horizon'"),
        ({"spare": {"horizn": 1}}, "Did you mean 'spare.horizon'"),
        ({"by_name": {"a": {"horizn": 1}}}, "Did you mean 'by_name.a.horizon'"),
        ({"several": [{"horizn": 1}]}, "Did you mean 'several.horizon'"),
        ({"rate": "fast"}, "rate is 'fast'"),
        ({"execution": {"horizon": 1.5}}, "execution.horizon is 1.5"),
        ({"execution": {"horizon": 0}}, "horizon is 0"),
    ],
)
def test_a_mistake_names_its_file_and_key(values, words):
    with pytest.raises(RobotstackError, match=f"^lab.toml: .*{words}"):
        override(Settings("a"), values, "lab.toml")


def test_a_missing_key_is_named():
    with pytest.raises(RobotstackError, match="name is missing"):
        from_plain(Settings, {}, "file")


def test_toml_as_a_windows_editor_saves_it(tmp_path):
    (tmp_path / "a.toml").write_bytes('name = "é"\r\nrate = 30\r\n'.encode("utf-8-sig"))
    assert from_plain(Settings, read_toml(tmp_path / "a.toml"), "file") == Settings("é", 30.0)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "Cannot read"),
        (b"a = ", "not valid TOML"),
        ("a = 1".encode("utf-16"), "UTF-8"),
        (b" " * 2**20, "1 MB"),
    ],
    ids=["absent", "invalid", "utf-16", "huge"],
)
def test_unreadable_toml(tmp_path, content, words):
    if content:
        (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(RobotstackError, match=words):
        read_toml(tmp_path / "a.toml")


def test_declared_bounds_hold_for_fields_tuples_and_parameters():
    @dataclass(frozen=True)
    class Limits(Bounded):
        steps: Count | None = None
        size: tuple[Annotated[int, Between(32, 64)], ...] = ()

    @bounded
    def wait(seconds: NonNegative = 0.0):
        return seconds

    assert Limits(1, (32, 64)).steps == wait(1) == 1
    for build, words in [
        (lambda: Limits(steps=0), "steps is 0; give a number of at least 1"),
        (lambda: override(Limits(), {"size": [32, 65]}, "file"), "size is 65; give a number from 32 to 64"),
        (lambda: wait(seconds=float("inf")), "seconds is inf"),
        (lambda: wait(float("nan")), "seconds is nan"),
    ]:
        with pytest.raises(RobotstackError, match=words):
            build()
