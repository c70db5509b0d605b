"""This module evaluates several runs on the same initial states, and tests each against the first."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from robotstack.core.config import from_plain, to_plain
from robotstack.core.files import claim_output, exclusive_folder, read_json, write_json
from robotstack.core.messages import RobotstackError, notify, require_between
from robotstack.evaluation import results
from robotstack.evaluation.aggregates import paired_p_value
from robotstack.evaluation.evaluate import evaluate
from robotstack.evaluation.results import Outcomes, Summary
from robotstack.evaluation.statistics import Interval, Score, mean_interval, paired_interval
from robotstack.evaluation.summary import cases_of, kind_label, table_cells
from robotstack.policies.runs import find_checkpoint
from robotstack.reporting.charts import COLOURS
from robotstack.reporting.pages import REPORT_FILE, write_page
from robotstack.reporting.run_page import short_names
from robotstack.reporting.tables import Cell, require_names, write_tables
from robotstack.runtime.environments import env_for
from robotstack.runtime.policy_runner import EXPERT
from robotstack.serving.client import is_address
from robotstack.sim.shifts import UNSHIFTED

COMPARISON_FILE = "comparison.json"
MAX_RUNS = 20
_POLICY_OPTIONS = ("execution", "checkpoint", "device", "eager")  # the expert takes none of these


@dataclass(frozen=True)
class PairedTest:
    """This tests a run against the first, on the episodes in which both were stable."""

    difference: float
    """The difference in success rate or, in a task without one, in mean return."""
    starts: int
    p_value: float
    ci95: Interval | None = None


@dataclass(frozen=True)
class Comparison:
    """This is the content of comparison.json. Each list follows the order of `runs`."""

    runs: list[str]
    folders: list[str]
    """The folder of each run's own evaluation, inside the comparison's."""
    task: str
    scores: dict[str, list[Score]]
    """The scores, by kind of shift; `none` is unshifted."""
    tests: dict[str, list[PairedTest | None]]
    """The tests, by kind. None for the first run, and where no episode pairs up."""
    names: list[str]
    """What pages call the runs."""

    def differences(self) -> Iterator[Cell]:
        for kind, tests in self.tests.items():
            is_rate, first = self.scores[kind][0].rate is not None, self.names[0]
            for name, test in zip(self.names, tests, strict=True):
                if test:
                    figures = test.difference, test.ci95, test.starts
                    yield Cell(name, kind_label(kind), *figures, is_rate, first, test.p_value)

    def verdicts(self) -> list[str]:
        """Say under which kinds of shift each run differs from the first, at the 5% level."""
        (first, *others), said = (f'"{name}"' for name in self.names), []
        for run, name in enumerate(others, 1):
            better, worse, unclear = list[str](), list[str](), list[str]()
            for kind, scores in self.scores.items():
                test = self.tests[kind][run]
                side = (
                    unclear if not test or test.p_value >= 0.05 else better if test.difference > 0 else worse
                )
                where = "without shifts" if kind == UNSHIFTED else f"under {kind} shifts"
                side.append(f"{where} ({_headline(scores[run])} against {_headline(scores[0])})")
            claims = {
                f"The run {name} does better than {first}": better,
                f"The run {name} does worse than {first}": worse,
                f"These episodes cannot tell {name} from {first}": unclear,
            }
            said += [f"{claim} {', and '.join(own)}." for claim, own in claims.items() if own]
        return said


def _headline(score: Score) -> str:
    if score.rate is not None:
        return f"{score.rate:.0%}"
    return "no score" if score.mean_return is None else f"a return of {score.mean_return:.1f}"


def compare(runs: Sequence[str | Path], out: str | Path, **options: Any) -> Comparison:
    """Evaluate each run into a folder inside `out`. The options are those of `evaluate`."""
    if any(map(is_address, runs)):
        raise RobotstackError("A server is evaluated alone. Give it its own `eval`, or compare with `trial`.")
    require_between(2, MAX_RUNS, runs=len(runs))
    require_names(chosen := options.pop("names", ()), len(runs))
    folder = Path(out).expanduser()
    names = [EXPERT if run == EXPERT else str(Path(run).expanduser().resolve()) for run in runs]
    if len(set(names)) < len(names):
        raise RobotstackError("A run is listed twice. Remove one.")
    which = options.get("checkpoint", "auto")
    infos = [find_checkpoint(run, which).description.info for run in runs if run != EXPERT]
    envs = [env_for(info, options.get("robot"), protocol=options.get("protocol")) for info in infos]
    if len(tasks := {(env.task, env.options.protocol) for env in envs}) > 1:
        listed = " and ".join(sorted(f"{task} ({protocol})" for task, protocol in tasks))
        raise RobotstackError(f"The runs are of {listed}. Give --robot and --protocol, or runs of one task.")
    options |= {"robot": envs[0].task, "protocol": envs[0].options.protocol}
    trained_on = {seed for info in infos for seed in info.training_seeds}
    folders = [re.sub(r"[^\w.-]", "_", f"{n}_{Path(name).name}") for n, name in enumerate(names, 1)]
    stored = folder / COMPARISON_FILE
    with claim_output(folder, COMPARISON_FILE, "comparison", results.FORMAT_VERSION, {"runs": names}):
        if not stored.exists():
            write_json(stored, "comparison", results.FORMAT_VERSION, {"runs": names})
        summaries: list[Summary] = []
        try:
            for run, own in zip(runs, folders, strict=True):
                notify(f"Run {len(summaries) + 1} of {len(runs)}: {run}")
                given = {key: options[key] for key in options if run != EXPERT or key not in _POLICY_OPTIONS}
                given["names"] = chosen[len(summaries) :][:1]
                rival = summaries[0].videos if summaries else ()
                summaries.append(evaluate(run, folder / own, skip_seeds=trained_on, rival=rival, **given))
        finally:
            if not (folder / folders[0]).exists():  # it was refused, and the folder is free again
                stored.unlink()
        outcomes = [results.read_outcomes(folder / own) for own in folders]
        comparison = paired_comparison(names, folders, summaries, outcomes)
        write_json(stored, "comparison", results.FORMAT_VERSION, to_plain(comparison))
        write_comparison_page(folder, comparison, chosen)
    return comparison


def write_comparison_report(out: str | Path, names: Sequence[str] = ()) -> Comparison:
    """Write a comparison's page and tables from what its folder holds."""
    with exclusive_folder(folder := Path(out).expanduser()):
        stored = read_json(folder / COMPARISON_FILE, "comparison", results.FORMAT_VERSION)
        if "scores" not in stored:
            raise RobotstackError(f"{folder} holds no finished comparison. Run its `eval` again.")
        stored.setdefault("names", stored["folders"])  # which earlier releases did not store
        comparison = from_plain(Comparison, stored, folder / COMPARISON_FILE)
        require_names(names, len(comparison.runs))
        write_comparison_page(folder, comparison, names)
    return comparison


def write_comparison_page(folder: Path, comparison: Comparison, names: Sequence[str] = ()) -> None:
    """Lead with the verdict, and with an episode that the first run and another ended differently."""
    cases, cells = [], []
    for name, own in zip(comparison.names, (folder / each for each in comparison.folders), strict=True):
        cases.append(cases_of(summary := results.read_summary(own), results.read_outcomes(own), own))
        cells += table_cells(name, summary)
    pairs = [
        {0: one, run: other}
        for run, own in enumerate(cases[1:], 1)
        for key, other in own.items()
        if other.video and (one := cases[0].get(key)) and one.video and one.stage != other.stage
    ]
    gains = [pair for pair in pairs if pair[0].stage and not pair[max(pair)].stage]
    write_page(
        folder / REPORT_FILE,
        "comparison.html",
        comparison=comparison,
        colours=list(islice(cycle(COLOURS), len(comparison.runs))),
        pair=next(iter(gains or pairs), {}),
    )
    write_tables(
        folder, [*cells, *comparison.differences()], dict(zip(comparison.names, names, strict=False))
    )


def paired_test(ours: Outcomes, theirs: Outcomes, conditions: Collection[str]) -> PairedTest | None:
    """Run a sign-flip test over seeds. In one condition with a success rule, it is McNemar's exact test.

    A seed that several conditions share counts once, with its mean, since its episodes are not independent.
    """
    by_seed: dict[int, list[float]] = {}
    for (condition, seed), one in ours.items():
        other = theirs[condition, seed]
        if condition not in conditions or one.unstable or other.unstable:
            continue
        if one.success is not None and other.success is not None:
            by_seed.setdefault(seed, []).append(float(one.success) - float(other.success))
        elif one.total_reward is not None and other.total_reward is not None:
            by_seed.setdefault(seed, []).append(one.total_reward - other.total_reward)
    if not by_seed:
        return None
    differences = np.array([fmean(own) for own in by_seed.values()])
    unequal = differences[differences != 0]  # ties tell nothing, and would make the test sample sooner
    p_value = paired_p_value(unequal, np.zeros_like(unequal))
    by_rate = any(one.success is not None for one in ours.values())
    interval = (paired_interval if by_rate else mean_interval)(differences.tolist())
    return PairedTest(float(differences.mean()), len(differences), p_value, interval)


def paired_comparison(
    runs: list[str],
    folders: list[str],
    summaries: Sequence[Summary],
    outcomes: Sequence[Outcomes],
    names: Sequence[str] = (),
) -> Comparison:
    """By default, the runs are named by their folders."""
    short = iter(short_names([Path(run) for run in runs if run != EXPERT]))
    names = names or [run if run == EXPERT else next(short) for run in runs]
    first, scores, tests = summaries[0], {}, {}
    for kind in first.by_kind:
        conditions = {name for name in first.conditions if first.kinds.get(name, UNSHIFTED) == kind}
        scores[kind] = [summary.by_kind[kind] for summary in summaries]
        tests[kind] = [None, *(paired_test(own, outcomes[0], conditions) for own in outcomes[1:])]
    return Comparison(runs, folders, first.task, scores, tests, list(names))
