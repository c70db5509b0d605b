"""`robotstack rig virtual`."""

from contextlib import suppress
from pathlib import Path

import tyro

from robotstack.cli.parsing import command
from robotstack.hardware.virtual.options import VirtualOptions


@command
def main(out: Path, options: tyro.conf.OmitArgPrefixes[VirtualOptions]) -> None:
    """Start an emulated rig, write its rig file once it is ready, and run until stopped.

    Args:
        out: The rig file, which other commands take as --robot. It is removed at the end.
        options: What kind of rig.
    """
    from robotstack.hardware.virtual.launch import virtual_rig

    with suppress(KeyboardInterrupt), virtual_rig(out, options) as rig:
        print(f"{out} is ready. Its clock runs at {rig.config.clock_speed:g} of real time.", flush=True)
        rig.process.receive()
