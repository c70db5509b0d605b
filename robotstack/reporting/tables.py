"""This module writes results as CSV and as LaTeX, under the names that the user has chosen.

Whatever text a table holds stays text: no spreadsheet takes it for a formula, and TeX runs none of it.
"""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from robotstack.core.config import from_plain, read_toml
from robotstack.core.files import write_text
from robotstack.core.messages import RobotstackError

NAMES_FILE = "names.toml"
_NAMES_HEADING = "What the tables call things. Edit the right side, and run `robotstack report` here."
_TEX_HEADING = (
    "% Needs \\usepackage{booktabs}. Rates are in percent, with 95% intervals in brackets.\n"
    f"% To rename a row or a column, edit {NAMES_FILE}, and run `robotstack report` on this folder.\n"
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_TEX = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {mark: f"{{{mark}}}" for mark in "[]*"}
_TEX_WORDS = ("backslash", "asciitilde", "asciicircum", "less", "greater", "bar", "asciigrave")
_TEX |= {mark: f"\\text{word}{{}}" for mark, word in zip("\\~^<>|`", _TEX_WORDS, strict=True)}
_TEX |= {'"': "\\texttt{\\char34}"}  # which the default font lacks, and some languages make a command


@dataclass(frozen=True)
class Cell:
    name: str
    """A run or an encoder."""
    measure: tuple[str, ...]
    """Words, each of which the user may rename, such as a grid's name and a kind of shift."""
    value: float | None
    interval: tuple[float, float] | None = None
    count: int | None = None
    """Of the episodes or the seeds that the value comes from."""
    is_rate: bool = True
    against: str = ""
    """Another name, whose value has been subtracted. Such cells make up the table of differences."""
    p_value: float | None = None


def require_names(names: Sequence[str], count: int, what: str = "run") -> None:
    if names and (len(names) != count or len(set(names)) < count or not all(map(str.strip, names))):
        raise RobotstackError(f"--names needs a name of its own for each {what}, in order. Give {count}.")


def write_tables(folder: Path, cells: Sequence[Cell], names: Mapping[str, str] | None = None) -> None:
    """Write results.csv and .tex, and differences.csv and .tex. `names` go into names.toml, and so last."""
    words = [*(cell.name for cell in cells), *(word for cell in cells for word in cell.measure)]
    chosen = _chosen_names(folder / NAMES_FILE, words, names or {})
    for stem, differences in ("results", False), ("differences", True):
        path = folder / stem
        if own := [cell for cell in cells if bool(cell.against) == differences]:
            write_text(path.with_suffix(".csv"), _csv(own, chosen))
            write_text(path.with_suffix(".tex"), _latex(own, chosen))
        elif (tex := path.with_suffix(".tex")).exists() and tex.read_bytes().startswith(
            _TEX_HEADING.encode()
        ):
            tex.unlink()  # of a study that has since been narrowed
            path.with_suffix(".csv").unlink(missing_ok=True)


def spreadsheet(rows: Iterable[Iterable[Any]]) -> str:
    """Return the rows as CSV, in which no text passes for a formula."""

    def cell(value: Any) -> Any:
        starts = (value, value.lstrip()) if isinstance(value, str) else ()
        return f"'{value}" if any(start.startswith(_FORMULA_STARTS) for start in starts) else value

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in rows)
    return text.getvalue()


def _chosen_names(path: Path, words: Iterable[str], given: Mapping[str, str]) -> dict[str, str]:
    stored = from_plain(dict[str, str], read_toml(path), path) if path.exists() else {}
    names = {word: word for word in words} | stored | dict(given)
    if names != stored:
        write_text(path, f"# {_NAMES_HEADING}\n{tomlkit.dumps(names)}")
    return names


def _csv(cells: Sequence[Cell], names: Mapping[str, str]) -> str:
    """There is a row for each cell, with its numbers unrounded, and rates from 0 to 1."""
    rows: list[list[Any]] = [["name", "measure", "value", "low", "high", "count", "against", "p_value"]]
    for cell in cells:
        measure, interval = ", ".join(names[word] for word in cell.measure), cell.interval or (None, None)
        against = names.get(cell.against, cell.against)
        rows.append([names[cell.name], measure, cell.value, *interval, cell.count, against, cell.p_value])
    return spreadsheet(row if cells[0].against else row[:-2] for row in rows)


def _latex(cells: Sequence[Cell], names: Mapping[str, str]) -> str:
    """The longer of the two lists, of names and of measures, runs down the page."""

    def label(words: Iterable[str], joint: str) -> str:
        return joint.join(_as_text(names.get(word, word)) for word in words if word)

    entrants = {(cell.name, cell.against): label((cell.name, cell.against), " $-$ ") for cell in cells}
    measures = {cell.measure: label(cell.measure, ", ") for cell in cells}
    figures = {((cell.name, cell.against), cell.measure): _figure(cell) for cell in cells}
    rows = [["", *measures.values()]]
    rows += [[text, *(figures.get((key, own), "--") for own in measures)] for key, text in entrants.items()]
    if len(measures) > len(entrants):
        rows = [list(column) for column in zip(*rows, strict=True)]
    head, *body = (" & ".join(row) + " \\\\" for row in rows)
    opening = f"\\begin{{tabular}}{{l{'c' * (len(rows[0]) - 1)}}}"
    lines = [opening, "\\toprule", head, "\\midrule", *body, "\\bottomrule", "\\end{tabular}"]
    return _TEX_HEADING + "\n".join(lines) + "\n"


def _figure(cell: Cell) -> str:
    if cell.value is None:
        return "--"
    largest = max(map(abs, (cell.value, *(cell.interval or ()))))
    scale, places = (100, 1) if cell.is_rate else (1, 4 if largest < 1 else 2 if largest < 100 else 0)
    text = f"${cell.value * scale:{'+' if cell.against else ''}z.{places}f}$"
    if cell.interval:
        text += " {{\\footnotesize$[{}, {}]$}}".format(
            *(f"{end * scale:z.{places}f}" for end in cell.interval)
        )
    if cell.p_value is not None:
        text += " {{\\footnotesize$p {}$}}".format(
            "< 0.001" if cell.p_value < 0.001 else f"= {cell.p_value:.3f}"
        )
    return text


def _as_text(text: str) -> str:
    visible = "".join(_TEX.get(mark, mark) if mark.isprintable() else " " for mark in text)
    return re.sub(r"([-',])(?=\1)", r"\1{}", visible)  # two of these would join into another sign
