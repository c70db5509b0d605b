"""How many recorded episodes raise a monitor's alarm as they are, and with their frames frozen or swapped.

python -m benchmarks.monitor_recordings RUN DATA
"""

from pathlib import Path

import tyro

import robotstack as rs
from robotstack.data.array_episode import ArrayEpisode, FrameReader
from robotstack.monitor.watch import review
from robotstack.policies.runs import find_checkpoint


def spoiled(episode, at, later):
    """From row `at`, the frames are `later(camera, row)`."""

    def reader(camera):
        def read(row):
            return episode.image(camera, row) if row < at else later(camera, row)

        return FrameReader(episode.image_size(camera), read)

    views = {camera: reader(camera) for camera in episode.cameras}
    return ArrayEpisode(episode.path, episode.info, episode.all_columns(), views)


def alarms(monitor, data, share):
    """A swap goes on with the next episode's frames of the same rows."""
    episodes, counts = list(rs.open_dataset(data)), {}
    for own, other in zip(episodes, episodes[1:] + episodes[:1], strict=True):
        at = round(share * len(own))
        forms = {
            "as recorded": own,
            "frozen": spoiled(own, at, lambda camera, row, own=own, at=at: own.image(camera, at)),
            "swapped": spoiled(
                own, at, lambda camera, row, it=other: it.image(camera, min(row, len(it) - 1))
            ),
        }
        for name, episode in forms.items():
            counts[name] = counts.get(name, 0) + bool(review(monitor, episode).alarms)
    return counts


def main(run: Path, data: Path, /, shares: tuple[float, ...] = (0.25, 0.5, 0.75)):
    for share in shares:
        print(f"From {share:.0%} of each episode: {alarms(find_checkpoint(run).monitor(), data, share)}")


if __name__ == "__main__":
    tyro.cli(main)
