"""From an evaluation's episodes to its scores, and to the episodes that are worth a video."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from robotstack.core.files import versions
from robotstack.core.robot import RobotSpec
from robotstack.evaluation.episodes import EpisodeResult
from robotstack.evaluation.results import Outcomes, PolicyRecord, Summary, Video
from robotstack.evaluation.statistics import pooled_score, score
from robotstack.policies.runs import Checkpoint
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.policy_runner import PolicyRunner
from robotstack.sim.shifts import UNSHIFTED


def summarise(
    actor: PolicyRunner, scene: EnvConfig, spec: RobotSpec, kinds: Mapping[str, str], outcomes: Outcomes
) -> Summary:
    """With no videos and no advice yet. `kinds` gives that of each shifted condition."""
    by_condition: dict[str, list[EpisodeResult]] = defaultdict(list)
    by_kind: dict[str, dict[int, list[EpisodeResult]]] = defaultdict(lambda: defaultdict(list))
    stages: dict[str, Counter[str]] = defaultdict(Counter)
    for (condition, seed), outcome in outcomes.items():
        kind = kinds.get(condition, UNSHIFTED)
        by_condition[condition].append(outcome)
        by_kind[kind][seed].append(outcome)
        if outcome.failed_stage:
            stages[kind][outcome.failed_stage] += 1
    scores = {name: score(own) for name, own in by_condition.items()}
    values = {name: found.value for name, found in scores.items() if found.episodes}
    warnings = []
    if unstable := sum(found.unstable for found in scores.values()):
        warnings.append(
            f"The physics went unstable in {unstable} of {len(outcomes)} episodes. "
            "No score counts them. Wild actions cause that: check the units of the policy's data."
        )
    return Summary(
        task=scene.task,
        protocol=spec.protocol,
        quality=spec.quality,
        success_rule=str(spec.success_rule) if spec.success_rule else None,
        policy=_record(actor.checkpoint) if actor.checkpoint else None,
        execution=actor.execution,
        first_seed=min(seed for _, seed in outcomes),
        distractors=scene.options.distractors,
        conditions=scores,
        kinds=dict(kinds),
        videos=(),
        warnings=tuple(warnings),
        versions=versions(*scene.packages, "torch") if actor.policy else versions(*scene.packages),
        by_kind={kind: pooled_score(list(own.values())) for kind, own in by_kind.items()},
        failed_stages={kind: dict(counts.most_common()) for kind, counts in stages.items()},
        worst_condition=min(values, key=values.__getitem__) if len(set(values.values())) > 1 else None,
    )


def choose_videos(summary: Summary, outcomes: Outcomes) -> list[Video]:
    """A failure in the worst condition, the first episode of each kind, then one that ended the other way."""
    episodes = [Video(*key, outcome.success) for key, outcome in outcomes.items() if not outcome.unstable]
    worst = [video for video in episodes if video.condition == summary.worst_condition and not video.success]
    firsts: dict[str, Video] = {}
    contrasts: dict[str, Video] = {}
    for video in episodes:
        kind = summary.kinds.get(video.condition, UNSHIFTED)
        if firsts.setdefault(kind, video).success != video.success:
            contrasts.setdefault(kind, video)
    return list(dict.fromkeys([*worst[:1], *firsts.values(), *contrasts.values()]))


def _record(checkpoint: Checkpoint) -> PolicyRecord:
    about = checkpoint.description
    return PolicyRecord(
        run=str(checkpoint.run.resolve()),
        method=about.method,
        encoder=about.encoder.name if about.encoder else None,
        finetuned=about.finetuned,
        checkpoint=checkpoint.label,
        step=about.progress.step,
    )
