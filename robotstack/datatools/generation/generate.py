"""This module fills a folder with generated demonstrations, and keeps a log of every attempt."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any, get_args

from robotstack.core import files
from robotstack.core.config import Between, Count, bounded
from robotstack.core.messages import RobotstackError, progress, warn
from robotstack.core.robot import ImageSize, Quality
from robotstack.core.seeds import GENERATION_SEED, Seed, check_seed
from robotstack.data.dataset import episode_files, episode_path, open_dataset
from robotstack.data.episode import Episode, episode_key
from robotstack.datatools.generation.attempts import Source, Start, places, read_track
from robotstack.datatools.generation.plan import Plan, Reading, Turns, make_plan
from robotstack.datatools.generation.player import Noise
from robotstack.datatools.generation.track import Track
from robotstack.reporting.generation_page import write_generation_page
from robotstack.reporting.measurements import group_by
from robotstack.runtime.demonstrations import EpisodeCount, FrameOptions
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.pool import FirstFrames, Pool, ReadSpec
from robotstack.sim.placements import Placement
from robotstack.sim.shifts import VARIED

SETTINGS_FILE, LOG_FILE = "generation.json", "attempts.jsonl"
_TRIES = 3  # attempts at one start, each with the next source
_REHEARSALS = 4  # new starts on which a reading of a source is tried; it may fail on one
# Radians, which move a hand by 3 to 18 mm. Tight tasks and loose ones tell sources apart at different sizes.
_CLUMSY = [Noise(0.005 * 6 ** (at / 15), at_contacts=1) for at in range(16)]
_HOPELESS = 20  # starts in a row without a success
_EPISODES_A_LOOK = 8  # since a new look compiles the scene again
_READINGS = [
    Reading(turns, beside, tidied)
    for tidied, turns, beside in product((True, False), get_args(Turns), range(3))
    if tidied or turns == "symmetric"
]


@dataclass(frozen=True)
class Generation:
    folder: Path
    episodes: int
    attempts: int
    holes: int
    """Starts at which every attempt failed."""

    def __str__(self) -> str:
        return (
            f"{self.folder} holds {self.episodes} episodes from {self.attempts} attempts, a yield of "
            f"{self.episodes / self.attempts:.0%}. Starts at which every attempt failed: {self.holes}."
        )


@bounded
def generate(
    source: str | Path,
    out: str | Path,
    episodes: EpisodeCount = 500,
    *,
    robot: str | Path | None = None,
    wider: Annotated[float, Between(0, 0.5)] = 0.0,
    turn: Annotated[int, Between(0, 180)] = 0,
    shifts: Sequence[str] | None = None,
    noise: Annotated[float, Between(0, 0.2)] = 0.02,
    cameras: Sequence[str] | None = None,
    image_size: ImageSize | None = None,
    quality: Quality | None = None,
    frame_every: Count = 40,
    seed: Seed = GENERATION_SEED,
    workers: int | None = None,
) -> Generation:
    """Carry a few simulated demonstrations to new starts, and keep those that succeed.

    Running it again fills the folder. A setting that is not given stays as the first source has it.

    Args:
        source: A folder of demonstrations on the simulated ALOHA, such as five.
        out: The folder of new episodes, and of the page on their yield.
        episodes: How many episodes the folder should hold in the end.
        robot: A task file, or a task's name. It must have the sources' objects.
        wider: Start each object up to so many metres outside the task's area.
        turn: Turn each object by up to so many degrees more than the task does.
        shifts: Shifts, all together. `varied` gives every few episodes lights and a surface of their own.
        noise: Radians by which the joints wander where the arms are free.
        cameras: Any of the scene's cameras.
        image_size: The frames' height and width.
        quality: fast leaves out shadows, reflections and multisampling. draft also simplifies the meshes.
        frame_every: Store frames on only every so many rows. Many starts teach more than many frames.
        seed: The seed of the first start.
        workers: Simulator processes. By default, one for each core. Episodes do not depend on it.
    """
    folder, demonstrations = Path(out).expanduser(), _demonstrations(source)
    first = demonstrations[0]
    asked = (
        [shifts]
        if isinstance(shifts, str)
        else _own_scene(first).options.shifts
        if shifts is None
        else shifts
    )
    steady = [name for name in (Placement(wider, turn=turn).name, *asked) if name and name != VARIED]
    given = {"shifts": steady, "image_size": image_size, "quality": quality, "state": True}
    scene = _own_scene(first, robot, **{name: value for name, value in given.items() if value is not None})

    with Pool(workers) as pool:
        spec = pool.call(ReadSpec(scene))
        frames = FrameOptions((first.cameras or None) if cameras is None else cameras, frame_every).on(spec)
        identity = scene.stored_options() | {"robot": scene.task, VARIED: VARIED in asked, "seed": seed}
        identity |= {"sources": list(map(episode_key, demonstrations)), "noise": noise}
        identity |= {"cameras": list(frames.cameras_at(0)), "frame_every": frame_every}
        with files.claim_output(folder, SETTINGS_FILE, "generation", 1, identity):
            pool.call(FirstFrames(scene, seed, tuple(frames.cameras_at(0))))  # finds a missing OpenGL
            tracks = list(
                pool.run(partial(read_track, each, _own_scene(each), scene) for each in demonstrations)
            )
            rehearsal = Start(scene, seed, (), Noise(noise))
            sources, table = _rehearsed(demonstrations, tracks, rehearsal, spec.episode_steps, pool)
            margins = _margins(sources, rehearsal, pool)
            table = [row | {"margin": margins.get(row["name"])} for row in table]
            # A policy that is shown several ways blends them, and the blend may work like none of them.
            sources.sort(key=lambda source: -margins.get(source.name, 0))
            by_task = list(group_by(sources, "task").values())
            files.write_json(folder / SETTINGS_FILE, "generation", 1, identity)

            def start(number: int) -> Start:
                own = scene
                if VARIED in asked:
                    own = scene.replace(shifts=[*steady, f"{VARIED}_{(seed + number) // _EPISODES_A_LOOK}"])
                ranked = by_task[number % len(by_task)]
                in_turn = [ranked[attempt % len(ranked)] for attempt in range(_TRIES)]
                return Start(own, check_seed(seed + number), in_turn, Noise(noise), folder, frames)

            rows = _finished_rows(folder)
            try:
                _fill(folder, rows, episodes, start, pool)
            finally:
                pool.close()  # while the folder is still ours, so that no worker writes to it afterwards
                if rows:
                    write_generation_page(folder, scene.task, table, rows)
    kept = sum(map(_kept, rows))
    return Generation(folder, kept, sum(len(row["attempts"]) for row in rows), len(rows) - kept)


def _demonstrations(source: str | Path) -> list[Episode]:
    dataset = open_dataset(source)
    for each in dataset:
        if each.snapshots is None or each.info.scene is None:
            raise RobotstackError(
                f"{each.path} holds no poses of objects, which only a simulator can store. Demonstrate the "
                "task there, with `robotstack record --robot TASK.toml` and --operator mouse or RIG.toml."
            )
    flawed = ", ".join(f"{each.name} ({each.flaw})" for each in dataset if each.flaw)
    if not (sound := [each for each in dataset if not each.flaw]):
        raise RobotstackError(f"No episode of {source} shows a success: {flawed}. Record some that do.")
    if flawed:
        warn(f"These episodes show no success, and are left out: {flawed}.")
    return sound


def _own_scene(episode: Episode, robot: str | Path | None = None, **changes: Any) -> EnvConfig:
    assert episode.info.spec and episode.info.scene is not None
    return EnvConfig.of(str(robot or episode.info.spec.name), **episode.info.scene | changes)


def _rehearsed(
    demonstrations: list[Episode], tracks: list[Track], start: Start, episode_steps: int, pool: Pool
) -> tuple[list[Source], list[dict[str, Any]]]:
    """Try readings of each source on new starts. Return the sources that work, and the page's row for all."""
    sources, table, failures = [], [], Counter[str]()
    with progress("Rehearsing", len(tracks)) as advance:
        for number, (episode, track) in enumerate(zip(demonstrations, tracks, strict=True)):
            seeds = [check_seed(start.seed + number * _REHEARSALS + at) for at in range(_REHEARSALS)]
            tried: list[tuple[Source, list[str]]] = []
            for plan in _plans(track, episode_steps):
                source = Source(episode.name, episode_key(episode), episode.info.task, plan)
                rows = pool.run(replace(start, seed=seed, sources=[source]) for seed in seeds)
                tried.append((source, [why for row, _ in rows if (why := row["attempts"][0]["failure"])]))
                if len(tried[-1][1]) <= 1:
                    break
            source, failed = min(tried, key=lambda each: len(each[1]))
            if not any(source.plan.segments):
                failed = ["no arm holds or moves an object in it"] * _REHEARSALS
            if used := len(failed) < _REHEARSALS:
                sources.append(source)
            else:
                failures.update(failed)
            own = {"name": episode.name, "steps": source.plan.describe(), "used": used}
            table.append(own | {"places": places(track.names, track.objects[0])})
            advance()
    if not sources:
        raise _no_yield(failures, "No source succeeded at any new start")
    if unused := ", ".join(str(row["name"]) for row in table if not row["used"]):
        warn(f"These are left out, since they failed at every new start: {unused}. {_commonest(failures)}.")
    return sources, table


def _margins(sources: Sequence[Source], start: Start, pool: Pool) -> dict[str, float]:
    """Return each source's share of successes under a clumsy hand. A lone source needs no test."""
    if len(sources) == 1:
        return {}
    margins = {}
    jobs = [replace(start, seed=check_seed(start.seed + at), noise=noise) for at, noise in enumerate(_CLUMSY)]
    with progress("Comparing the sources", len(sources)) as advance:
        for source in sources:
            rows = pool.run(replace(job, sources=[source]) for job in jobs)
            margins[source.name] = sum(_kept(row) for row, _ in rows) / len(jobs)
            advance()
    return margins


def _plans(track: Track, episode_steps: int) -> Iterator[Plan]:
    """Yield a plan for each reading that makes a difference, the likeliest first."""
    seen = set()
    for reading in _READINGS:
        plan = make_plan(track, reading, episode_steps)
        if (essence := (plan.segments, plan.track.periods.tobytes())) not in seen:
            seen.add(essence)
            yield plan


def _kept(row: dict[str, Any]) -> bool:
    return not row["attempts"][-1]["failure"]


def _finished_rows(folder: Path) -> list[dict[str, Any]]:
    """A start is logged before its episode gets a name, so a crash may leave one row too many."""
    rows, saved = files.read_jsonl(folder / LOG_FILE), episode_files(folder)
    if rows and _kept(rows[-1]) and sum(map(_kept, rows)) - 1 not in saved:
        rows.pop()
    if list(saved) != list(range(sum(map(_kept, rows)))):
        raise RobotstackError(
            f"The episodes in {folder} are not those that its {LOG_FILE} lists, so it cannot be filled "
            "further. Choose a new output folder, with another --seed, and train on both."
        )
    files.write_jsonl(folder / LOG_FILE, rows)
    return rows


def _fill(
    folder: Path, rows: list[dict[str, Any]], episodes: int, start: Callable[[int], Start], pool: Pool
) -> None:
    """`start` returns the job for a start's number. Its row is added to `rows`."""
    kept = sum(map(_kept, rows))
    with progress("Generating", episodes, min(kept, episodes)) as advance:
        while kept < episodes:
            # No more starts than could be needed, so that none is rendered in vain.
            for row, file in pool.run(map(start, range(len(rows), len(rows) + episodes - kept))):
                files.append_jsonl(folder / LOG_FILE, row)
                rows.append(row)
                if file:
                    files.publish(file, episode_path(folder, kept))
                    kept += 1
                elif len(recent := rows[-_HOPELESS:]) == _HOPELESS and not any(map(_kept, recent)):
                    failures = Counter(each["failure"] for row in recent for each in row["attempts"])
                    raise _no_yield(failures, f"{_HOPELESS} starts in a row failed, after {kept} episodes")
                advance(int(bool(file)), f"yield {kept / sum(len(row['attempts']) for row in rows):.0%}")


def _commonest(failures: Counter[str]) -> str:
    reason, count = failures.most_common(1)[0]
    return f"In {count} of {failures.total()} attempts, {reason}"


def _no_yield(failures: Counter[str], what: str) -> RobotstackError:
    return RobotstackError(
        f"{what}. {_commonest(failures)}. Narrow the objects' areas and turns, "
        "or record sources that grasp firmly and keep the arms apart."
    )
