"""Finds a backbone among a file's tensors, and loads all of it or none."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from robotstack.core.errors import RobotstackError
from robotstack.encoders.renaming import FOREIGN_MARKS, State, timm_names

# Parts of a ViT's body. A file that has one which the model lacks would load, and compute something else.
_OPTIONAL_PARTS = {"cls_token", "reg_token", "dist_token", "pos_embed", "norm_pre"}


def find_backbone(
    tensors: State, names: Collection[str], prefixes: Sequence[str], path: Path, title: str
) -> State:
    """The tensors of the network whose state has these `names`, as timm names them.

    It must lie under one of `prefixes`. With none given it may lie anywhere, if the file has only one.
    """
    found = _candidates(tensors, names)
    chosen = [prefix for prefix in prefixes if prefix in found][:1] if prefixes else found
    if not found:
        examples = ", ".join(list(tensors)[:3]) or "no tensors"
        raise _another_architecture(path, title, f"it holds {examples}, and nothing like {next(iter(names))}")
    if len(chosen) != 1:
        problem = (
            f"has no network under {prefixes[0]!r}, as {title} should"
            if prefixes
            else "holds several networks"
        )
        choices = " or ".join(repr(f"{path}#{prefix}") for prefix in found[:4])
        raise RobotstackError(f"{path} {problem}. If it is the right file, give the weights as {choices}.")
    prefix = chosen[0]
    try:
        return timm_names(
            {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
        )
    except (KeyError, IndexError, RuntimeError) as error:
        raise _another_architecture(path, title, f"a tensor is missing or misshapen ({error})") from error


def load_strictly(model: Any, state: State, path: Path, title: str) -> None:
    """Fill every tensor of a timm model. The file may hold more only in heads, decoders and the like."""
    wanted = {name: t for name, t in model.state_dict().items() if not name.endswith("num_batches_tracked")}
    if missing := [name for name in wanted if name not in state]:
        raise _another_architecture(path, title, f"it lacks {_some(missing)}")
    for name, tensor in wanted.items():
        if state[name].shape != tensor.shape:
            shapes = f"{tuple(state[name].shape)} there and {tuple(tensor.shape)} here"
            raise _another_architecture(path, title, f"{name} is {shapes}")
    # A ResNet-34 has every tensor of a ResNet-18, in the same shapes.
    body = {name.split(".")[0] for name in wanted} | _OPTIONAL_PARTS
    known = {*model.state_dict(), *dict(model.named_buffers())}
    classifier = getattr(model, "pretrained_cfg", {}).get("classifier") or ()
    surplus = [name for name in state if name not in known and name.split(".")[0] in body]
    if surplus := [name for name in surplus if not name.startswith(classifier)]:
        raise _another_architecture(path, title, f"it also has {_some(surplus)}")
    if broken := [name for name in wanted if not state[name].isfinite().all()]:
        raise RobotstackError(
            f"{path} has NaN or infinite values in {_some(broken)}. Use an earlier checkpoint."
        )
    model.load_state_dict({name: state[name] for name in wanted})


def _candidates(tensors: State, names: Collection[str]) -> list[str]:
    """The prefixes under which most of the network's names occur, or a foreign layout's mark does."""
    counts: Counter[str] = Counter()
    marked = []
    for name in tensors:
        parts = name.split(".")
        for cut in range(len(parts)):
            rest = ".".join(parts[cut:])
            if rest in names:
                counts[name.removesuffix(rest)] += 1
            elif rest in FOREIGN_MARKS:
                marked.append(name.removesuffix(rest))
    if marked:  # mmcv's mark occurs in every block too; the backbone's is the outermost
        return [prefix for prefix in marked if not any(prefix != p and prefix.startswith(p) for p in marked)]
    best = max(counts.values(), default=0)
    return [prefix for prefix, count in counts.items() if count > best / 2]


def _some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _another_architecture(path: Path, title: str, reason: str) -> RobotstackError:
    return RobotstackError(
        f"{path} does not fit the architecture of {title}: {reason}. "
        "Give that encoder's own file, or name the file's architecture as timm:NAME."
    )
