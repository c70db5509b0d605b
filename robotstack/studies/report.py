"""Stores a study's numbers, as numbers.json and numbers.csv, and has its page drawn from them."""

import csv
import dataclasses
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robotstack.core.files import write_json, write_text
from robotstack.evaluation.aggregates import MIN_RUNS
from robotstack.reporting.measurements import Measurement
from robotstack.reporting.study_page import write_study_page
from robotstack.studies.analysis import analyse
from robotstack.studies.conclusions import conclusions
from robotstack.studies.jobs import FORMAT_VERSION, StudyFolder
from robotstack.studies.results import StudyScores

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_study_report(folder: str | Path) -> list[str]:
    """Returns the conclusions with which the page opens."""
    study = StudyFolder(Path(folder).expanduser())
    study.manifest()  # so that a folder with no study gets no lock file
    with study.locked():
        results = StudyScores(study)
        numbers = analyse(results)
        found = conclusions(numbers, results.manifest.encoders)
        plain = [dataclasses.asdict(row) for row in numbers]
        write_json(
            study.path / "numbers.json", "numbers", FORMAT_VERSION, {"answers": found, "numbers": plain}
        )
        write_text(study.path / "numbers.csv", _csv(plain))
        write_study_page(results, numbers, found, MIN_RUNS)
    return found


def _csv(plain: Sequence[dict[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(field.name for field in dataclasses.fields(Measurement))
    writer.writerows(map(cell, row.values()) for row in plain)
    return text.getvalue()
