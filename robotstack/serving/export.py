"""This module writes a run as one ONNX file, from uint8 frames and joints to actions in robot units."""

import json
import logging
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from robotstack.core.features import IMAGES, QPOS, STATE, TASK
from robotstack.core.files import write_bytes
from robotstack.core.messages import RobotstackError, notify, require_extra
from robotstack.core.robot import Observation
from robotstack.core.sentences import checked_tasks
from robotstack.policies.acceleration import Batch
from robotstack.policies.base import Policy
from robotstack.policies.checkpoint import load_policy
from robotstack.policies.info import WarmUpObservation
from robotstack.policies.runs import Which, find_checkpoint
from robotstack.serving.protocol import describe

if TYPE_CHECKING:
    import onnx

TOLERANCE = 1e-4
"""In robot units or, where an action's spread is over 1, in spreads."""
REPAINTED_TOLERANCE = 3e-3
"""A transform rounds its frames to whole levels, and other arithmetic can tip a pixel to the next."""
MAX_WEIGHT_BYTES = 2_000_000_000
"""One ONNX file holds 2 GiB."""
_INNER = "one/"  # leads the names inside the graph, which no camera's name may then meet


def export_onnx(
    run: str | Path, out: str | Path, *, checkpoint: Which = "auto", tasks: Sequence[str] = ()
) -> float:
    """Write the file only if onnxruntime repeats the policy's actions. Return the largest difference.

    The file of a run of several tasks takes its learned wordings, and `tasks`, which are read now.
    """
    # Otherwise onnxruntime reports to its maker from its first import on, which may be the exporter's.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require_extra(module, "onnx")
    import onnx

    path, found = Path(out).expanduser(), find_checkpoint(run, checkpoint)
    if path.exists():
        raise RobotstackError(f"{path} exists already. Remove it, or choose another --out.")
    policy = load_policy(found.folder, device="cpu")
    with policy.accelerator.seeded(0):
        optional: Batch = getattr(policy, "optional_inputs", dict)()
    _require_exportable(policy, optional)
    sentences = _sentences(policy, tasks)
    notify(f"Exporting {_parts(policy)}. This can take a few minutes.")
    policy.preprocess(policy.info.blank_observation())  # what transforms prepare on first use is not traced
    alarms = list(_alarm_flags(policy))
    model = _batched(_traced(policy, optional), policy, optional, len(alarms))
    if sentences:
        _take_text(model, sentences)
    properties = {"robotstack": describe(found, policy.chunk)} | ({"alarms": alarms} if alarms else {})
    properties |= {"sentences": list(sentences)} if sentences else {}
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in properties.items()})
    content = model.SerializeToString()
    difference = _require_same_actions(content, policy)
    write_bytes(path, content)
    return difference


def onnx_inputs(policy: Policy, observations: list[Observation]) -> dict[str, np.ndarray]:
    """Return what the policy's file takes for these observations."""
    inputs = {QPOS: np.array([seen.qpos for seen in observations], np.float32)}
    for name, feature in policy.info.features.items():
        values = [seen.feature(name) for seen in observations]
        inputs[name.removeprefix(IMAGES)] = np.array(
            values, object if feature.kind == "text" else feature.dtype
        )
    return inputs


class _OneObservation(nn.Module):
    """This does in tensors what `predict` does. The observation's own tensors have no batch axis."""

    def __init__(self, policy: Policy, optional: list[str]) -> None:
        super().__init__()
        self.policy, self._optional = policy, optional
        self.transforms = nn.ModuleList(policy.transform_list)  # so that the file gets their tensors

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Return the actions, and then the alarms' flags if it has any."""
        given = dict(zip([*self.policy.info.features, *self._optional], tensors, strict=True))
        optional = {name: given.pop(name) for name in self._optional}
        shown = self.policy.transform_list.frames({QPOS: torch.zeros(0), STATE: torch.zeros(0)} | given)
        actions = self.policy.robot_actions({name: value[None] for name, value in shown.items()} | optional)
        flags = list(_alarm_flags(self.policy).values())
        return (actions[0], torch.stack(flags)) if flags else (actions[0],)


def _alarm_flags(policy: Policy) -> dict[str, Tensor]:
    return {alarm: flag for each in policy.transform_list for alarm, flag in each.alarm_flags().items()}


def _required_inputs(policy: Policy) -> Batch:
    """Return an example of each feature, under its name in the file, with no batch axis."""
    return {
        name.removeprefix(IMAGES): torch.from_numpy(np.zeros(feature.shape or (), feature.dtype))
        for name, feature in policy.info.features.items()
    }


def _parts(policy: Policy) -> str:
    encoder = f" with the encoder {policy.encoder.config.name}" if policy.encoder else ""
    return f"the method {policy.method}{encoder}"


def _require_exportable(policy: Policy, optional: Batch) -> None:
    for transform in policy.transform_list:
        if transform.unexportable:
            raise _refusal(f"the {transform.name.replace('_', ' ')} of this run", transform.unexportable)
    for camera in policy.info.cameras:
        if camera in (
            "qpos",
            "state",
            "actions",
            "alarms",
            *optional,
            *policy.info.features,
        ) or camera.startswith(_INNER):
            raise _refusal(f"the camera {camera}", "the file uses that name for something else")
    if (size := sum(tensor.nbytes for tensor in policy.state_dict().values())) > MAX_WEIGHT_BYTES:
        raise _refusal(_parts(policy), f"its weights take {size / 1e9:.1f} GB, and one file holds 2")


def _sentences(policy: Policy, further: Sequence[str]) -> dict[str, int]:
    """Return the task of each sentence that the file is to take. It holds no text encoder."""
    if further and not policy.info.tasks:
        raise RobotstackError("This run learned one task, and reads no sentence. Leave out --tasks.")
    learned = [text for task in policy.info.tasks for text in task.wordings]
    readings = {text: policy.reader.read(text) for text in (*learned, *checked_tasks(None, further))}
    for doubt in filter(None, (reading.doubt for reading in readings.values())):
        raise RobotstackError(f"{doubt} Leave it out of --tasks.")
    return {text: reading.task for text, reading in readings.items()}


def _take_text(model: "onnx.ModelProto", sentences: dict[str, int]) -> None:
    """Make the input `task` a string, and look its number up. Another sentence fails by a node's name."""
    from onnx import TensorProto, helper, numpy_helper

    graph, count = model.graph, max(sentences.values()) + 1
    numbers, found, checked = (f"{_INNER}task_{name}" for name in ("numbers", "found", "checked"))
    next(each for each in graph.input if each.name == TASK).type.tensor_type.elem_type = TensorProto.STRING
    scan = graph.node[-1]
    scan.input[list(scan.input).index(TASK)] = checked
    graph.initializer.append(numpy_helper.from_array(np.arange(count), numbers))
    table = {
        "keys_strings": list(sentences),
        "values_int64s": list(sentences.values()),
        "default_int64": count,
    }
    complaint = "the task is none of the sentences in this file's metadata"
    graph.node.insert(0, helper.make_node("Gather", [numbers, found], [checked], complaint))
    graph.node.insert(0, helper.make_node("LabelEncoder", [TASK], [found], domain="ai.onnx.ml", **table))  # type: ignore[arg-type]
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))


def _refusal(part: str, reason: object) -> RobotstackError:
    cause = str(reason).strip().partition("\n")[0][:300].rstrip(".")
    return RobotstackError(f"Cannot export {part}: {cause}. Run it with `robotstack serve` instead.")


def _traced(policy: Policy, optional: Batch) -> "onnx.ModelProto":
    examples = _required_inputs(policy) | optional
    logging.disable(logging.WARNING)  # the exporter warns about its own workings, and the result is checked
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                _OneObservation(policy, list(optional)).eval(),
                tuple(examples.values()),
                input_names=[f"input_{index}" for index in range(len(examples))],
                opset_version=20,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise _refusal(_parts(policy), error.__cause__ or error) from error
    finally:
        logging.disable(logging.NOTSET)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this computer's paths
    return program.model_proto


def _batched(single: "onnx.ModelProto", policy: Policy, optional: Batch, alarms: int) -> "onnx.ModelProto":
    """Wrap it in a Scan over the batch, so that no code need be traceable with an unknown batch size."""
    from onnx import TensorProto, compose, helper, numpy_helper

    body, required = compose.add_prefix_graph(single.graph, _INNER), _required_inputs(policy)
    shared = [value.name for value in body.input[len(required) :]]
    del body.input[len(required) :]
    nodes = [helper.make_node("Identity", [name], [own]) for name, own in zip(optional, shared, strict=True)]
    # A policy that uses no joints still takes them, so that one program can run any file.
    shapes: dict[str, list[int | str]] = {"qpos": ["batch", "joints"]}
    shapes |= {name: ["batch", *example.shape] for name, example in required.items()}
    shapes |= {name: list(default.shape) for name, default in optional.items()}
    types = dict.fromkeys(policy.info.cameras, TensorProto.UINT8)
    inputs = [
        helper.make_tensor_value_info(name, types.get(name, TensorProto.FLOAT), shape)
        for name, shape in shapes.items()
    ]
    chunks: list[int | str] = ["batch", policy.chunk, len(policy.info.action_names)]
    outputs = [helper.make_tensor_value_info("actions", TensorProto.FLOAT, chunks)]
    if alarms:
        outputs.append(helper.make_tensor_value_info("alarms", TensorProto.BOOL, ["batch", alarms]))
    names = [output.name for output in outputs]
    scan = helper.make_node("Scan", list(required), names, body=body, num_scan_inputs=len(required))
    defaults = [numpy_helper.from_array(default.numpy(), name) for name, default in optional.items()]
    return helper.make_model(
        helper.make_graph([*nodes, scan], policy.method, inputs, outputs, defaults),
        opset_imports=single.opset_import,
        ir_version=single.ir_version,
        functions=single.functions,
        producer_name="robotstack",
    )


def _require_same_actions(content: bytes, policy: Policy) -> float:
    """This is what notices a step of `predict` that the trace has missed, in a plug-in for instance."""
    import onnxruntime

    info, random = policy.info, np.random.default_rng(0)
    noise = {name: random.integers(0, 256, (*size, 3), np.uint8) for name, size in info.cameras.items()}
    known = noise | policy.reference_frames
    changed = {name: np.roll(frame // 4 * 3, (2, 3), (0, 1)) for name, frame in known.items()}
    observations = [
        Observation(
            random.normal(policy.qpos_mean.numpy(), policy.qpos_std.numpy()),
            images,
            state=random.normal(policy.state_mean.numpy(), policy.state_std.numpy()),
            task=info.tasks[-turn % len(info.tasks)].sentence if info.tasks else None,
        )
        for turn, images in enumerate((noise, known, changed))
    ]
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        actions, *flags = session.run(None, onnx_inputs(policy, observations))
    except Exception as error:  # onnxruntime's errors share no other base
        raise _refusal(_parts(policy), f"onnxruntime cannot run it ({error})") from error
    unwarned = [WarmUpObservation(**vars(each)) for each in observations]  # noise would raise alarms
    errors = np.abs(actions - policy.predict_batch(unwarned, seeds=[0, 0, 0]))
    repaints = any(each.overrides("frame") and not each.live_only for each in policy.transform_list)
    tolerance = REPAINTED_TOLERANCE if repaints else TOLERANCE
    if not (errors <= tolerance * policy.action_std.numpy().clip(min=1)).all():
        reason = f"the file's actions would differ from the run's by {errors.max():.2g}"
        raise _refusal(_parts(policy), reason)
    for observation, raised in zip(unwarned, flags[0] if flags else (), strict=False):
        policy.preprocess(observation)
        if raised.tolist() != [bool(flag) for flag in _alarm_flags(policy).values()]:
            raise _refusal(_parts(policy), "the file's alarms would differ from the run's")
    return float(errors.max())
