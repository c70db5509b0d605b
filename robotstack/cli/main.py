"""The `robotstack` command finds the subcommand, and turns a user's mistake into one message."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import TextIO

from robotstack.cli.parsing import CommandLine
from robotstack.core.environment import no_telemetry
from robotstack.core.messages import EXTRAS, RobotstackError, require_extra, unknown_name
from robotstack.core.plugins import load_plugins
from robotstack.core.process import stop_on_sigterm
from robotstack.core.registry import METHODS
from robotstack.policies.errors import is_gpu_out_of_memory, is_out_of_memory
from robotstack.runtime.supervisor import Quit
from robotstack.sim.taskfile.loading import with_changes

# By a command's first word, the module here that has it: `rig check` is `rig_check_command` in rig.py.
# Only the chosen module is imported, so help is quick.
_MODULES = {
    "data": ["data"],
    "encoders": ["encoder", "probe"],
    "evaluation": ["eval", "trial"],
    "first_steps": ["demo", "doctor"],
    "listing": ["list"],
    "operation": ["record", "teleop", "replay", "deploy", "serve", "export"],
    "rig": ["rig"],
    "studies": ["study", "report"],
    "training": ["train", "repeat", "harden", "monitor", "improve", "import-act"],
}
_SUMMARIES = {
    "demo": "Record, train, harden and evaluate on a simulated task, and write a report",
    "doctor": "Report what this machine will use, and what to fix",
    "record": "Record demonstrations, or fill a folder up to a number of them",
    "train": "",  # stands for a command for each registered method
    "eval": "Evaluate a run in simulation, under visual shifts, or on recorded episodes",
    "harden": "Make a run survive another table, clutter, other light and a nudged camera",
    "repeat": "Train a run again from its folder and its data, and compare the weights",
    "monitor": "Give a run a monitor, which notices that a rollout has failed or is done",
    "improve": "Demonstrate where a run fails, learn from that, and compare the new run with it",
    "study": "Run a grid of encoders, tasks, methods and seeds, and write a report",
    "report": "Write the page of a run, study, evaluation or trial again, or compare runs",
    "probe jaccard": "Measure how well a ViT's attention covers objects",
    "probe attention": "Draw where a ViT looks",
    "probe knn": "Measure k-NN accuracy on a folder of images",
    "probe linear": "Measure linear accuracy on a folder of images",
    "probe imagenet": "Measure ImageNet accuracy with the official head",
    "probe shape-bias": "Measure shape bias on the cue-conflict set",
    "probe state": "Regress the simulator's state from the features",
    "probe transport": "Draw the transport plan between two demonstrations",
    "probe reward": "Compare the visual reward with the task's own",
    "import-act": "Turn a checkpoint of the original ACT code into a run",
    "data check": "Audit folders of episodes, and compare them",
    "data show": "Write a page on which to watch episodes, and mark those to drop",
    "data convert": "Import another tool's dataset, or export ours",
    "data render": "Render simulated episodes again, with another camera, size or shift",
    "data generate": "Turn a few simulated demonstrations into many",
    "data match-camera": "Give a simulated task the view of a real camera, from its episodes",
    "data trim": "Copy a folder's episodes without their idle starts and ends",
    "data select": "Copy some of a folder's episodes into a new one",
    "data label": "Give episodes a sentence, or tasks more wordings, without copying them",
    "data merge": "Copy several folders' episodes into a new one",
    "list tasks": "List the simulated tasks",
    "list starts": "Check a task or a task file, and draw how its episodes start",
    "list shifts": "List the visual shifts",
    "list encoders": "List the vision encoders",
    "list methods": "List the training methods",
    "list robots": "List the registered robots",
    "encoder check": "Download an encoder's weights and check them",
    "rig init": "Find arms and cameras, and write a rig file",
    "rig virtual": "Start an emulated rig, and write its rig file",
    "rig check": "Check a rig without moving it",
    "rig calibrate": "Measure gripper ranges, align shadow motors and store camera views",
    "rig park": "Move the arms slowly to rest, and release them",
    "teleop": "Drive a robot with the leader arms or the keyboard",
    "replay": "Play an episode's actions on a robot",
    "deploy": "Run a trained policy on a robot",
    "trial": "Compare runs on a robot, blind and paired",
    "serve": "Serve a run to other programs and computers, in openpi's protocol",
    "export": "Write a run as one ONNX file",
}


class _Commands(Mapping[str, str]):
    """This maps each command to its summary. It follows the registry, to which plug-ins add methods."""

    def __getitem__(self, name: str) -> str:
        if name.startswith("train "):
            return METHODS[name.removeprefix("train ")].summary
        return _SUMMARIES[name]

    def __iter__(self) -> Iterator[str]:
        for name in _SUMMARIES:
            if name == "train":
                yield from (f"train {method}" for method in METHODS)
            else:
                yield name

    def __len__(self) -> int:
        return len(list(iter(self)))


COMMANDS = _Commands()


@no_telemetry()
def main(arguments: list[str] | None = None) -> int:
    if arguments is None:
        stop_on_sigterm()
        # torch's threads otherwise spin while they wait for one another, and so starve one that shares its
        # core with another program. It reads this once, as it is imported.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        load_plugins()
        _dispatch(sys.argv[1:] if arguments is None else arguments)
        print(end="", flush=True)  # output that cannot be written is a failure too
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 141
    except Quit:  # before the robot was connected
        _tell("Stopped.")
    except KeyboardInterrupt:
        _tell("Stopped.")
        return 130
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        _tell(f"error: {message}")
        return 2
    finally:
        if arguments is None:
            _flush_or_discard(sys.stdout)
            _flush_or_discard(sys.stderr)
    return 0


def _tell(message: str) -> None:
    with suppress(OSError):  # the terminal has been closed, and nobody is left to read it
        print(message, file=sys.stderr)


def _flush_or_discard(stream: TextIO | None) -> None:
    """Python flushes once more as it exits, and would turn a failure there into the status 120."""
    if stream is not None:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _dispatch(arguments: list[str]) -> None:
    for name in COMMANDS:
        words = name.split()
        if [word.lower() for word in arguments[: len(words)]] == name.lower().split():
            function = words[0] if words[0] in ("train", "probe") else "_".join(words).replace("-", "_")
            (module,) = (module for module, commands in _MODULES.items() if words[0] in commands)
            command = getattr(import_module(f"robotstack.cli.{module}"), f"{function}_command")
            command(CommandLine(name, arguments[len(words) :]))
            return
    words = [word.lower() for word in arguments if word not in ("-h", "--help")]
    group = [name for name in COMMANDS if words and name.split()[0] == words[0]]
    if words == ["--version"]:
        from robotstack.core.files import versions

        print(f"robotstack {versions()['robotstack']}")
    elif not words or (group and len(words) == 1):
        print("usage: robotstack COMMAND [OPTIONS]\n")
        print("\n".join(f"  {name:<17} {COMMANDS[name]}" for name in group or COMMANDS))
        print("\nRun `robotstack COMMAND --help` for a command's options.")
    else:
        raise unknown_name("command", " ".join(words[: 2 if group else 1]), group or COMMANDS)


def explain(error: Exception) -> str | None:
    """Return the one message for this error, or None if it deserves its traceback."""
    if isinstance(error, RobotstackError):
        return with_changes(str(error))
    if is_gpu_out_of_memory(error):
        return (
            "The GPU ran out of memory. Free it of other work, choose a smaller encoder or batch, "
            "or choose another --device."
        )
    if is_out_of_memory(error):
        return (
            "The machine ran out of memory. Close other programs, or ask for less at once: "
            "fewer workers, smaller images or a smaller batch."
        )
    if isinstance(error, OSError):
        return f"{error}. Check the path, its permissions and the free disk space."
    # A missing extra is told by the text, since a worker's error arrives as that of its traceback.
    missing = re.search(r"No module named '(\w+)[\w.]*'\s*$", str(error))
    for extra, modules in EXTRAS.items():
        if missing and missing[1] in modules:
            try:
                require_extra(missing[1], extra)
            except RobotstackError as advice:
                return str(advice)
    return None
