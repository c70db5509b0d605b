"""This module holds the commands `encoder check` and `probe`."""

from pathlib import Path

from robotstack.cli.parsing import CommandLine, command
from robotstack.cli.printing import print_table
from robotstack.core.messages import RobotstackError
from robotstack.probes.config import PROBES, AttentionProbe, ProbeConfig
from robotstack.probes.run import PICTURE_FILE, probe


@command
def encoder_check_command(name: str, /, weights: str | None = None) -> None:
    """Download an encoder's weights, load them strictly, and compare its features with a reference.

    Args:
        name: A name from `robotstack list encoders`, timm:NAME or hf:REPO.
        weights: A local file to load in place of the download.
    """
    from robotstack.encoders.check import check_encoder

    print(check_encoder(name, weights))


def probe_command(line: CommandLine) -> None:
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

    kind = PROBES[line.name.split()[-1]]
    line.call(run, settings=kind(), description=kind.__doc__)
