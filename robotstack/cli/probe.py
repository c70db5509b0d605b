"""`robotstack probe KIND`."""

from pathlib import Path

from robotstack.cli.parsing import command
from robotstack.cli.printing import print_table
from robotstack.core.errors import RobotstackError
from robotstack.probes.config import PROBES, AttentionProbe, ProbeConfig
from robotstack.probes.run import PICTURE_FILE, probe


def main(arguments: list[str], name: str) -> None:
    def run(settings: ProbeConfig, out: Path | None = None) -> None:
        """Probe an encoder.

        Args:
            out: A folder for probe.json and the probe's picture.
        """
        if isinstance(settings, AttentionProbe) and out is None:
            raise RobotstackError("The overlays need a folder. Give one with --out.")
        findings = probe(settings, out)
        if findings.not_applicable:
            print(f"Not applicable to {settings.encoder}. {findings.not_applicable}")
        if findings.values:
            print_table([(measure, f"{value:.4g}") for measure, value in findings.values.items()])
        if out and findings.picture:
            print(f"Picture: {(out.expanduser() / PICTURE_FILE).resolve()}")

    kind = PROBES[name.split()[-1]]
    command(run, kind(), kind.__doc__)(arguments, name)
