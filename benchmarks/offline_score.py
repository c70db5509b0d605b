"""Does a policy's error on new demonstrations, whose frames are changed, predict its success under shifts?

python benchmarks/offline_score.py studies/burns_strengths

The study's first task of each suite chooses among the scores, and its other tasks test the chosen one.
"""

import json
from pathlib import Path

import numpy as np
import torch
import tyro
from PIL import Image, ImageDraw
from scipy.stats import spearmanr

import robotstack as rs
from robotstack.core.features import IMAGES
from robotstack.core.seeds import SELECTION_SEED
from robotstack.policies.base import ENCODED
from robotstack.reporting.measurements import AREA, SHIFTED, group_by
from robotstack.runtime.record import record
from robotstack.studies.jobs import StudyFolder
from robotstack.studies.results import StudyScores

DEMONSTRATIONS, ROWS = 6, 6  # of each task, and of each demonstration


def light(frame, random):
    """Make the frame brighter or darker, and more so on one side."""
    height, width = frame.shape[:2]
    angle, gain = random.uniform(0, 2 * np.pi), random.uniform(1.2, 1.6) ** random.choice((-1, 1))
    slope = np.sin(angle) * np.linspace(-1, 1, height)[:, None] + np.cos(angle) * np.linspace(-1, 1, width)
    return (frame * (gain * (1 + 0.25 * slope))[..., None]).clip(0, 255).astype(np.uint8)


def colour(frame, random):
    """The commonest colour, which is usually the table's, is replaced. Its shading stays."""
    pixels = frame.astype(np.float32)
    bins = (frame // 32) @ np.array([64, 8, 1])
    usual = pixels[bins == np.bincount(bins.ravel()).argmax()].mean(0)
    nearness = np.exp(-np.square(pixels - usual).sum(2, keepdims=True) / (2 * 30**2))
    return (pixels + nearness * (random.uniform(20, 235, 3) - usual)).clip(0, 255).astype(np.uint8)


def clutter(frame, random):
    """Draw five boxes and discs, around the middle of the frame, where the work usually is."""
    image = Image.fromarray(frame)
    draw, size = ImageDraw.Draw(image), np.array(image.size)
    for angle in random.uniform(0, 2 * np.pi, 5):
        middle = size * (0.5 + random.uniform(0.3, 0.45) * np.array([np.cos(angle), np.sin(angle)]))
        half = size.min() * random.uniform(0.03, 0.07, 2)
        shape = draw.ellipse if random.random() < 0.5 else draw.rectangle
        shape([*(middle - half), *(middle + half)], fill=tuple(random.integers(0, 256, 3).tolist()))
    return np.array(image)


def samples(policy, folder):
    """Record new demonstrations, and return some of their observations with the chunks that follow."""
    options = {name: policy.info.scene.get(name) for name in ("protocol", "image_size", "quality")}
    options |= {"cameras": list(policy.info.cameras), "seed": SELECTION_SEED, "workers": 1, "frame_every": 2}
    record(policy.info.spec.name, folder, DEMONSTRATIONS, **options)
    seen, chunks = [], []
    for episode in rs.open_dataset(folder):
        observations = list(episode.observations())
        for row in (
            np.linspace(0, len(episode) * 0.6, ROWS).astype(int) // 2 * 2
        ):  # the rest is mostly waiting
            seen.append(observations[row])
            chunks.append(episode.applied_action[(row + np.arange(policy.chunk)).clip(max=len(episode) - 1)])
    return seen, np.array(chunks)


def encoded(policy, observations, change):
    """Return a batch that holds the encoder's output, so that every seed's head can take it."""
    batch, random = policy.collate(observations, live=False), np.random.default_rng(0)
    for name in (IMAGES + camera for camera in policy.info.cameras if change):
        batch[name] = torch.from_numpy(np.stack([change(frame, random) for frame in batch[name].numpy()]))
    features = zip(policy.info.cameras, policy.see(batch), strict=True)
    return batch | {ENCODED + camera: own for camera, own in features}


def scores(policy, batches, truth):
    clean, *changed = (policy.robot_actions(batch).numpy() for batch in batches)
    error, errors = np.abs(clean - truth).mean(), np.abs(changed - truth).mean()
    moved = np.abs(changed - clean).mean()
    return {"plain error": error, "changed error": errors, "rise": errors - error, "change of action": moved}


def agreement(rows, score, measure, by_encoder):
    """Return Spearman's correlation of a low score with success, over one task's policies or encoders."""
    pairs = [(-found[score], entry.score(measure)) for entry, found in rows]
    if by_encoder:
        encoders = np.array([entry.encoder for entry, _ in rows])
        pairs = [np.array(pairs)[encoders == name].mean(0) for name in np.unique(encoders)]
    return spearmanr(*np.transpose(pairs)).statistic


def repeatability(entries, measure):
    """Return how well the encoders' success with half of the seeds ranks that with the others."""
    by_encoder = [[entry.score(measure) for entry in own] for own in group_by(entries, "encoder").values()]
    return spearmanr(*(np.array(by_encoder)[:, half::2].mean(1) for half in (0, 1))).statistic


@torch.no_grad()
def measured(folder, entries, data):
    """Return the scores of one task's policies. They are kept beside its new demonstrations."""
    if not (file := data.with_suffix(".json")).exists():
        found, seen = {}, None
        for own in group_by(entries, "encoder").values():
            batches = None
            for entry in own:
                policy = rs.load_policy(folder.place("runs", entry.job), device="cpu").eval()
                if seen is None:
                    seen, truth = samples(policy, data)
                batches = batches or [encoded(policy, seen, each) for each in (None, light, colour, clutter)]
                found[entry.job] = scores(policy, batches, truth)
        file.write_text(json.dumps(found, default=float))
    found = json.loads(file.read_text())
    return [(entry, found[entry.job]) for entry in entries]


def main(study: Path, /):
    folder = StudyFolder(study)
    policies = StudyScores(folder).policies
    tasks = group_by(policies, "task")
    rows = {
        task: measured(folder, tasks[task], study / "held_out" / str(at)) for at, task in enumerate(tasks)
    }
    tuning = [own[0].task for own in group_by(policies, "suite").values()]
    names = rows[tuning[0]][0][1]
    tried = {name: np.mean([agreement(rows[task], name, AREA, True) for task in tuning]) for name in names}
    chosen = max(tried, key=tried.get)
    print(f"On {', '.join(tuning)}:", ", ".join(f"{name} {value:.2f}" for name, value in tried.items()))
    for measure in AREA, SHIFTED:
        print(f"\n{chosen} against {measure}: over policies, over encoders, and seeds against seeds")
        table = {
            task: [
                *(agreement(rows[task], chosen, measure, by_encoder) for by_encoder in (False, True)),
                repeatability(entries, measure),
            ]
            for task, entries in tasks.items()
            if task not in tuning
        }
        for task, figures in (table | {"mean": np.nanmean(list(table.values()), 0)}).items():
            print(f"{task:48}", *(f"{figure:6.2f}" for figure in figures))


if __name__ == "__main__":
    tyro.cli(main)
