"""This module turns frozen dataclasses into plain data and back: users' TOML, and the JSON that we store."""

import inspect
import json
import math
import tomllib
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from functools import cache, wraps
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, ParamSpec, TypeVar

import pydantic

from robotstack.core.messages import RobotstackError, require_between, unknown_name

Config = TypeVar("Config")
Parameters = ParamSpec("Parameters")

MAX_TOML_BYTES = 1_000_000


@dataclass(frozen=True)
class Between:
    """These are a number's bounds, as in `steps: Annotated[int, Between(1, 1000)]`. Both are allowed.

    None always passes, infinity never does, and each number of a tuple is checked.
    """

    low: float
    high: float = math.inf


Count = Annotated[int, Between(1)]
NonNegative = Annotated[float, Between(0)]


class Bounded:
    """A dataclass with this base refuses values outside the bounds that its fields declare."""

    def __post_init__(self) -> None:
        _check_bounds(type(self), vars(self))


def bounded(function: Callable[Parameters, Config]) -> Callable[Parameters, Config]:
    """Make a function refuse arguments outside the bounds that its parameters declare."""

    @wraps(function)
    def checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Config:
        _check_bounds(function, inspect.signature(function).bind(*args, **kwargs).arguments)
        return function(*args, **kwargs)

    return checked


def _check_bounds(owner: Any, values: Mapping[str, Any]) -> None:
    for name, bounds in _declared_bounds(owner):
        value = values.get(name)
        for number in value if isinstance(value, tuple | list) else [value]:
            require_between(bounds.low, bounds.high, **{name: number})


@cache
def _declared_bounds(owner: Any) -> list[tuple[str, Between]]:
    def within(hint: Any) -> Iterator[Between]:
        if isinstance(hint, Between):
            yield hint
        for part in typing.get_args(hint):
            yield from within(part)

    hints = typing.get_type_hints(owner, include_extras=True)
    return [(name, bounds) for name, hint in hints.items() for bounds in within(hint)]


@cache
def _adapter(kind: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(kind)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise RobotstackError(f"{path} is over 1 MB, too large for a settings file. Check the path.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise RobotstackError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise RobotstackError(f"{path} is not UTF-8 text. Save it again with the UTF-8 encoding.") from error
    except tomllib.TOMLDecodeError as error:
        raise RobotstackError(f"{path} is not valid TOML: {error}. Correct that line.") from error


def to_plain(config: Any) -> Any:
    """Return a dataclass, or a field's value, as the dicts, lists and scalars that JSON can hold."""
    return json.loads(json.dumps(asdict(config) if is_dataclass(config) else config, default=str))  # type: ignore[arg-type]


def from_plain(kind: type[Config], values: Any, source: object) -> Config:
    """Build and validate a dataclass. `source` names the file that `values` came from, for errors."""
    try:
        _refuse_unknown_keys(kind, values, "")
        return _adapter(typing.cast(Any, kind)).validate_python(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "the content"
        problem = "is missing" if first["type"] == "missing" else f"is {first['input']!r:.80}: {first['msg']}"
        raise RobotstackError(f"{source}: {key} {problem}.") from error
    except RobotstackError as error:
        raise RobotstackError(f"{source}: {error}") from error


def override(base: Config, values: Mapping[str, Any], source: object) -> Config:
    """Return a copy of `base` with these settings changed. A table changes only the keys that it names."""
    return from_plain(type(base), merged(to_plain(base), values), source)


def with_defaults(kind: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Migrate stored settings of a dataclass: one that is absent or null gets its default.

    A null stays where the field allows None. So a new field's default must be the earlier behaviour.
    """
    result, hints = dict(stored), typing.get_type_hints(kind)
    for field in fields(kind):
        value, hint = stored.get(field.name), hints[field.name]
        default = field.default if field.default_factory is MISSING else field.default_factory()
        may_be_null = field.name in stored and NoneType in typing.get_args(hint)
        if is_dataclass(hint) and isinstance(value, Mapping):
            result[field.name] = with_defaults(hint, value)
        elif value is None and not may_be_null and default is not MISSING:
            result[field.name] = to_plain(default)
    return result


def differences(
    stored: Any, wanted: Any, key: str = "", sides: tuple[str, str] = ("there", "here")
) -> Iterator[str]:
    """Yield, in words, each setting in which two plain configs differ."""
    if isinstance(stored, dict) and isinstance(wanted, dict):
        for name in stored | wanted:
            yield from differences(stored.get(name), wanted.get(name), f"{key}.{name}".lstrip("."), sides)
    elif stored != wanted:
        yield f"{key} is {stored!r:.80} {sides[0]} and {wanted!r:.80} {sides[1]}"


def merged(base: Any, change: Any) -> Any:
    if isinstance(base, dict) and isinstance(change, Mapping):
        return base | {key: merged(base.get(key), value) for key, value in change.items()}
    return change


def _check_named_table(kind: Any, values: Any, name: str) -> None:
    """Say which of several like tables, such as a rig's arms, is refused. It does not know its own name."""
    if is_dataclass(kind):
        try:
            _adapter(typing.cast(Any, kind)).validate_python(values)
        except pydantic.ValidationError:
            pass  # `from_plain` reports these, which carry their whole key
        except RobotstackError as error:
            raise RobotstackError(f"{name}: {error}") from error


def _refuse_unknown_keys(kind: Any, values: Any, prefix: str) -> None:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(values, Mapping):
        hints = typing.get_type_hints(kind)
        names = [field.name for field in fields(kind)]
        for key, value in values.items():
            if key not in names:
                raise unknown_name("key", prefix + key, (prefix + name for name in names))
            _refuse_unknown_keys(hints[key], value, f"{prefix}{key}.")
    elif origin is dict and isinstance(values, Mapping):
        for key, value in values.items():
            _refuse_unknown_keys(arguments[1], value, f"{prefix}{key}.")
            _check_named_table(arguments[1], value, f"{prefix}{key}")
    elif origin in (tuple, list) and isinstance(values, list):
        for value in values:
            _refuse_unknown_keys(arguments[0], value, prefix)
    elif len(arguments) == 2 and type(None) in arguments:
        _refuse_unknown_keys(arguments[0], values, prefix)
