"""How well a monitor told failure from success in evaluations without --retries, beside a time-out.

python benchmarks/monitor.py EVAL...

A failure is an episode that the protocol fails, or that a disturbance left without strict success. A success
is a strict one. The rest, which pass only the protocol's test, are counted apart.
"""

from pathlib import Path
from statistics import median

import tyro

from robotstack.evaluation.results import read_outcomes


def report(name, episodes, rate_hz):
    failures = [e for e in episodes if not e.success or (e.disturbed_step and not e.strict_success)]
    successes = [e for e in episodes if e.strict_success]
    between = [e for e in episodes if e.success and not e.strict_success and not e.disturbed_step]
    caught, false, either = (
        sum(bool(e.monitor.alarms) for e in own) for own in (failures, successes, between)
    )
    own = [e for e in failures if not e.disturbed_step]
    struck = [e for e in failures if e.disturbed_step]
    delays = [(e.monitor.alarms[0].step - e.disturbed_step) / rate_hz for e in struck if e.monitor.alarms]
    time_outs = [(e.steps - e.disturbed_step) / rate_hz for e in struck]
    right = sum(e.monitor.done_step is None for e in failures)
    right += sum(e.monitor.done_step is not None for e in successes)
    print(
        f"{name}: caught {caught} of {len(failures)} "
        f"({sum(bool(e.monitor.alarms) for e in own)} of {len(own)} undisturbed), "
        f"false alarms {false} of {len(successes)}, "
        f"balanced accuracy {(caught / max(1, len(failures)) + 1 - false / max(1, len(successes))) / 2:.1%}, "
        f"done right in {right} of {len(failures) + len(successes)}, "
        f"alarms in {either} of {len(between)} in between"
    )
    if delays:
        print(f"  delay {median(delays):.2f} s, worst {max(delays):.1f}; time-out {median(time_outs):.2f}")


def main(evaluations: list[Path], /, rate_hz: float = 50):
    found = {str(each): [e for e in read_outcomes(each).values() if not e.unstable] for each in evaluations}
    for name, episodes in (found | {"All": [e for own in found.values() for e in own]}).items():
        report(name, episodes, rate_hz)


if __name__ == "__main__":
    tyro.cli(main)
