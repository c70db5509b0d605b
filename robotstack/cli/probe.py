"""`robotstack probe KIND`."""

from dataclasses import field, make_dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from robotstack.cli.parsing import parse
from robotstack.cli.printing import print_table
from robotstack.core.errors import RobotstackError
from robotstack.probes.config import PROBES, AttentionProbe
from robotstack.probes.run import PICTURE_FILE, probe

_OUT: Any = Annotated[Path | None, tyro.conf.arg(help="A folder for probe.json and the probe's picture.")]


def main(arguments: list[str], name: str) -> None:
    kind = PROBES[name.split()[-1]]
    flags = make_dataclass("Flags", [("out", _OUT, field(default=None))], bases=(kind,), frozen=True)
    settings = vars(parse(flags, arguments, name, description=kind.__doc__)).copy()
    out = settings.pop("out")
    if kind is AttentionProbe and out is None:
        raise RobotstackError("The overlays need a folder. Give one with --out.")
    findings = probe(kind(**settings), out)
    if findings.not_applicable:
        print(f"Not applicable to {settings['encoder']}. {findings.not_applicable}")
    if findings.values:
        print_table([(measure, f"{value:.4g}") for measure, value in findings.values.items()])
    if out and findings.picture:
        print(f"Picture: {(out.expanduser() / PICTURE_FILE).resolve()}")
