"""This module tests whether a policy listens: the same starts are played again with other sentences."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from robotstack.core.capabilities import offered
from robotstack.core.messages import RobotstackError
from robotstack.core.sentences import HasWordings, Wordings, quoted
from robotstack.evaluation.episodes import EpisodeResult
from robotstack.evaluation.statistics import Score, score
from robotstack.policies.info import PolicyInfo
from robotstack.runtime.environments import EnvCache, EnvConfig
from robotstack.runtime.pool import Request, Rollout
from robotstack.sim.shifts import UNSHIFTED

FOLDER = "listening"
"""Within an evaluation's folder, it holds these episodes, with the sentence in each one's condition."""
RIGHT, ANOTHER, UNSEEN = "its own sentence", "another task's sentence", "unseen wordings"
_IGNORED = 0.5  # of the success with its own sentence, which another task's leaves

Key = tuple[str, int]
Table = list[list[str]]


@dataclass(frozen=True)
class TaskResults:
    """This says how each task went. Episodes are scored on their own goal, whatever the policy was told."""

    by_task: dict[str, dict[str, Score]]
    """By condition, or by what the policy was told, and then by the goal's sentence."""
    listening: dict[str, Score] = field(default_factory=dict)
    """By what the policy was told, the unshifted episodes together."""
    deeds: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)
    """By what it was told, and then by the task that this asks for: how often it did what."""
    failed_wordings: dict[str, str] = field(default_factory=dict)
    """For each unseen wording that failed on a start where the task's own sentence succeeded, the deed."""

    @property
    def verdict(self) -> str | None:
        right, another = (self.listening.get(told) for told in (RIGHT, ANOTHER))
        if not (right and right.rate and another and another.rate is not None):
            return None
        figures = (
            f"it meets its goal in {right.rate:.0%} of episodes, and in {another.rate:.0%} when told another"
        )
        ignores = another.rate > _IGNORED * right.rate
        text = f"The policy goes by the scene, and not by the sentence: {figures}." if ignores else ""
        advice = "" if UNSEEN in self.listening else " To try unseen wordings, give --wordings."
        return (text or f"The policy listens: {figures}.") + advice

    def score_table(self, shifts: bool = True) -> Table:
        """Return the heads, and then each goal's successes, with or without the shifted conditions."""
        columns = {name: own for name, own in self.by_task.items() if shifts or name in self.listening}
        columns = columns or self.by_task
        tasks = dict.fromkeys(task for own in columns.values() for task in own)
        rows = [[task, *(_count(own.get(task)) for own in columns.values())] for task in tasks]
        total = [["All", *(_count(self.listening.get(name)) for name in columns)]] if self.listening else []
        return [["Goal", *columns], *rows, *total]

    def deed_table(self, told: str) -> Table:
        """Return the heads, and then for each task that was asked for, how often each was done."""
        deeds = self.deeds[told]
        tasks = list(deeds)
        heads = ["Asked, and done:", *(str(number) for number in range(1, len(tasks) + 1)), "Something else"]
        rows = []
        for number, (asked, done) in enumerate(deeds.items(), 1):
            others = ", ".join(f"{deed}: {count}" for deed, count in done.items() if deed not in tasks)
            rows.append([f"{number}. {asked}", *(str(done.get(task, "-")) for task in tasks), others])
        return [heads, *rows]


@dataclass(frozen=True)
class ReadWordings:
    """This job returns the wordings that a robot keeps for a test, if any."""

    env_config: EnvConfig

    def __call__(self, robots: EnvCache, request: Request) -> Wordings:
        robot = offered(robots[self.env_config], HasWordings)
        return robot.unseen_wordings() if robot else {}


def require_tasks(wordings: Wordings, info: PolicyInfo | None) -> None:
    """Refuse wordings that could test nothing."""
    if not (info and info.tasks):
        raise RobotstackError("This policy reads no sentence. Leave out --wordings.")
    if unknown := [task for task in wordings if info.task_number(task) is None]:
        raise RobotstackError(
            f"--wordings has {quoted(unknown)}, which the policy has not learned. {info.task_list}"
        )
    if all(info.task_number(text) is not None for own in wordings.values() for text in own):
        raise RobotstackError(
            "The policy has learned every one of --wordings. Give some that it has not seen."
        )


def other_sentences(
    plan: Mapping[Key, Rollout], outcomes: Mapping[Key, EpisodeResult], info: PolicyInfo, wordings: Wordings
) -> dict[Key, Rollout]:
    """Return each unshifted episode with another task's sentence, and with an unseen wording of its own."""
    unseen: dict[str | None, list[str]] = defaultdict(list)
    for task, own in wordings.items():
        unseen[_named(task, info)] += [text for text in own if info.task_number(text) is None]
    rollouts: dict[Key, Rollout] = {}
    turns = Counter[str | None]()
    for (condition, seed), rollout in plan.items():
        if condition == UNSHIFTED:
            goal = _named(outcomes[condition, seed].task, info)
            # A goal in words that the policy has not learned may be any of its tasks, so no other is known.
            told = {ANOTHER: info.other_task(goal, turns[goal])} if info.task_number(goal) is not None else {}
            told |= {UNSEEN: unseen[goal][turns[goal] % len(unseen[goal])]} if unseen[goal] else {}
            rollouts |= {
                (f"{kind}: {text}", seed): replace(rollout, told=text) for kind, text in told.items()
            }
            turns[goal] += 1
    return rollouts


def task_results(
    outcomes: Mapping[Key, EpisodeResult], retold: Mapping[Key, EpisodeResult], info: PolicyInfo | None
) -> TaskResults | None:
    """`retold` are the outcomes of `other_sentences`. There is no result for episodes of a single task."""
    if len({outcome.task for outcome in outcomes.values()}) < 2 and not retold:
        return None
    episodes: dict[str, dict[str, list[EpisodeResult]]] = defaultdict(lambda: defaultdict(list))
    deeds: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    failed = {}
    for key, outcome in (*outcomes.items(), *retold.items()):
        goal, (condition, seed) = _named(outcome.task, info) or "no sentence", key
        kind, _, text = condition.partition(": ") if key in retold else (condition, "", "")
        kind = RIGHT if kind == UNSHIFTED and retold else kind
        episodes[kind][goal].append(outcome)
        if (
            kind in (RIGHT, ANOTHER, UNSEEN, UNSHIFTED)
            and outcome.success is not None
            and not outcome.unstable
        ):
            deed = _named(outcome.deed, info) or (goal if outcome.success else "did not meet its goal")
            deeds[kind][text if kind == ANOTHER else goal][deed] += 1
            if kind == UNSEEN and not outcome.success and outcomes[UNSHIFTED, seed].success:
                failed[text] = deed
    return TaskResults(
        {kind: {goal: score(own[goal]) for goal in sorted(own)} for kind, own in episodes.items()},
        {
            kind: score([outcome for own in episodes[kind].values() for outcome in own])
            for kind in (RIGHT, ANOTHER, UNSEEN)
            if kind in episodes
        },
        {
            kind: {asked: dict(own[asked].most_common()) for asked in sorted(own)}
            for kind, own in deeds.items()
        },
        failed,
    )


def _named(sentence: str | None, info: PolicyInfo | None) -> str | None:
    """Return a learned task's own sentence in place of any of its wordings."""
    number = info.task_number(sentence) if info else None
    return info.tasks[number].sentence if info and number is not None else sentence


def _count(found: Score | None) -> str:
    if found is None:
        return ""
    return f"{found.successes} of {found.episodes}" if found.rate is not None else str(found)
