"""A study's numbers form one long table, which numbers.json and numbers.csv store."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from operator import attrgetter
from typing import Any, TypeVar

from robotstack.reporting.tables import spreadsheet

Item = TypeVar("Item")

ALL = "all"
"""The scope of a figure over every task."""
IN_DOMAIN, SHIFTED = "unshifted", "shifted"
"""The measures of success in the training scene, and of its mean over the shifted ones."""
AREA = "area"
"""The measure of success under shifts of every strength from none to full: the area under that curve."""
UNTREATED = "plain"
"""The statistic of a policy that is neither augmented nor hardened, beside those that are."""


@dataclass(frozen=True, kw_only=True)
class Measurement:
    table: str
    variant: str = ""
    scope: str = ""
    """`all`, a suite, a task, or a probe's data."""
    measure: str = ""
    encoder: str = ""
    statistic: str = ""
    at: Any = None
    """The place along a curve, the seed, or the other encoder."""
    value: float | None
    """None where a cell is incomplete, or does not apply."""
    low: float | None = None
    high: float | None = None
    count: int | None = None
    """The number of episodes in a cell, of seeds in an aggregate, or of encoders in a correlation."""
    note: str = ""

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.low is None or self.high is None else (self.low, self.high)

    @property
    def label(self) -> str:
        treated = self.table == "treatments" and self.statistic != UNTREATED
        return f"{self.encoder}, {self.statistic}" if treated else self.encoder


Rows = Sequence[Measurement]


def select(numbers: Rows, table: str, **keys: object) -> list[Measurement]:
    return [
        row
        for row in numbers
        if row.table == table and all(getattr(row, key) == value for key, value in keys.items())
    ]


def group_by(items: Iterable[Item], attribute: str) -> dict[Any, list[Item]]:
    """Group items by an attribute, such as `entry.task`, in the order in which its values first appear."""
    groups, key = defaultdict(list), attrgetter(attribute)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def to_csv(numbers: Rows) -> str:
    return spreadsheet([[field.name for field in fields(Measurement)], *map(astuple, numbers)])
