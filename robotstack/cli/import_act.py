"""`robotstack import-act`."""

from pathlib import Path

from robotstack.cli.parsing import command


@command
def main(
    source: Path, /, cameras: tuple[str, ...], image_size: tuple[int, int], out: Path, heads: int = 8
) -> None:
    """Turn a checkpoint of the original ACT code into a run, which predicts the same actions.

    Args:
        source: The folder with policy_best.ckpt and dataset_stats.pkl, or another .ckpt file in it.
        cameras: In the order of the original's camera_names.
        image_size: The height and width of the frames that it was trained on.
        out: The run's folder.
        heads: The original's nheads, which its files do not store.
    """
    from robotstack.methods.act.importing import import_act

    print(f"Run: {import_act(source, out, cameras, image_size, heads).resolve()}")
