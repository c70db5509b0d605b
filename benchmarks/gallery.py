"""Draws the sheets of docs/evaluation.md.

python benchmarks/gallery.py docs/images/tasks.jpg 'aloha/*' 'kitchen/*' --no-shifts
"""

import fnmatch
from pathlib import Path

import tyro
from PIL import Image, ImageDraw

import robotstack as rs
from robotstack.core.robot import Quality
from robotstack.sim.catalogue import all_tasks


def main(
    out: Path,
    tasks: list[str],
    /,
    shifts: bool = True,
    protocol: str | None = None,
    camera: str | None = None,
    quality: Quality = "fast",
    side: int = 160,
    columns: int = 11,
):
    """A task's first frame in each of its first 11 conditions, or unshifted alone."""
    names = [name for pattern in tasks for name in fnmatch.filter(all_tasks(), pattern)]
    cells = [
        (name, shift)
        for name in names
        for shift in (["none", *all_tasks()[name].shifts][:11] if shifts else ["none"])
    ]
    sheet = Image.new("RGB", (columns * side, -(-len(cells) // columns) * side), "white")
    for index, (name, shift) in enumerate(cells):
        options = {"protocol": protocol, "image_size": (side, side), "quality": quality, "shifts": shift}
        with rs.make_robot(name, **options) as robot:
            robot.reset(0)
            shown = camera or robot.spec.default_cameras[0]
            tile = Image.fromarray(robot.observe([shown]).images[shown])
        label = name.replace("/", "\n") if shift == "none" else shift
        ImageDraw.Draw(tile).text((3, 2), label, "white", stroke_width=2, stroke_fill="black")
        sheet.paste(tile, (index % columns * side, index // columns * side))
    sheet.save(out, quality=80)


if __name__ == "__main__":
    tyro.cli(main)
