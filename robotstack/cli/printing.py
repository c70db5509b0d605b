"""Results as the commands print them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from robotstack.evaluation.results import Summary


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_listing(items: Sequence[Mapping[str, Any]], columns: Sequence[str], as_json: bool) -> None:
    """JSON has every key of the items; the table, only these columns."""
    if as_json:
        print(json.dumps(items, indent=2))
    else:
        print_table(
            [[name.upper() for name in columns], *([_cell(item[name]) for name in columns] for item in items)]
        )


def print_evaluation(summary: "Summary", folder: Path) -> None:
    from robotstack.reporting.pages import REPORT_FILE

    who = f"the {summary.policy.checkpoint} checkpoint" if summary.policy else "the expert"
    protocol = summary.protocol and f"protocol {summary.protocol}"
    quality = summary.quality and f"{summary.quality} quality"
    print(*filter(None, [summary.task, protocol, quality, who]), sep=", ")
    print_table(list(summary.conditions.items()))
    print(f"Report: {(folder.expanduser() / REPORT_FILE).resolve()}")


def print_study(answers: Sequence[str], folder: Path) -> None:
    from robotstack.reporting.pages import REPORT_FILE

    print(*answers, f"Report: {(folder.expanduser() / REPORT_FILE).resolve()}", sep="\n")


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ", ".join(value) or "-" if isinstance(value, list | tuple) else value
