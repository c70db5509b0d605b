"""This module serves a run in openpi's protocol, to any number of clients, one prediction at a time."""

import hmac
import ipaddress
import logging
import socket
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from robotstack.core.chunks import CommittedObservation
from robotstack.core.config import Between, bounded
from robotstack.core.messages import RobotstackError, require_extra, warn
from robotstack.core.robot import Observation
from robotstack.core.sentences import checked_sentence
from robotstack.data.images import encode_png
from robotstack.policies.info import WARM_UP_CALLS, PolicyInfo, WarmUpObservation
from robotstack.policies.runs import Checkpoint, Which, find_checkpoint
from robotstack.serving import openpi_aloha, protocol

if TYPE_CHECKING:
    from websockets.http11 import Request, Response
    from websockets.sync.server import ServerConnection

_QUIET = logging.Logger(__name__, logging.CRITICAL)  # websockets logs a traceback for each stray connection


@contextmanager
@bounded
def serving(
    run: str | Path,
    host: str = "127.0.0.1",
    port: Annotated[int, Between(0, 65_535)] = protocol.DEFAULT_PORT,
    *,
    task: str | None = None,
    checkpoint: Which = "auto",
    device: str = "auto",
    eager: bool = False,
) -> Iterator[str]:
    """Serve a run in openpi's WebSocket protocol, until Ctrl-C. A request may take up to 32 MiB.

    eval, deploy, trial and record then take ws://HOST:PORT in place of the run.

    Args:
        run: A run's folder.
        host: The address to listen on. Any but a loopback one needs a key in ROBOTSTACK_API_KEY.
        port: The port to listen on. 0 takes a free one.
        task: For a run of several tasks, the sentence for requests that have no `prompt`.
        checkpoint: auto is the best checkpoint of a run that selected one, and otherwise the last.
        device: auto (a GPU where there is one), cpu, cuda or cuda:N.
        eager: On a GPU, run plain float32 PyTorch.

    Yields:
        The address. Serving ends with the block.
    """
    key = protocol.authorization()
    if key is None and not _is_loopback(host):
        raise RobotstackError(
            f"Other computers can reach {host!r}, so it needs a key. Set {protocol.KEY_VARIABLE} to a long "
            "random text, here and for the clients, which also name this server in "
            f"{protocol.KEY_FOR_VARIABLE}; or leave out --host, and use an SSH tunnel."
        )
    require_extra("websockets", "serve")
    require_extra("msgpack", "serve")
    from websockets.sync.server import serve

    found, task = find_checkpoint(run, checkpoint), None if task is None else checked_sentence(task)
    if task and not found.info.tasks:
        raise RobotstackError(f"{run} learned one task, and reads no sentence. Leave out --task.")
    # One thread loads and runs the policy, since a GPU's choice and a seed belong to a thread or to all.
    # Another checks frames for alarms, which must not wait for a prediction.
    with _listen(host, port) as listener, ThreadPoolExecutor(1) as worker, ThreadPoolExecutor(1) as lookout:
        service = worker.submit(_Service, found, task, device, eager, key, worker, lookout).result()
        with serve(
            service.talk,
            sock=listener,
            process_request=service.admit,
            origins=[None],  # a browser names its page here, and no web page may use the policy
            compression=None,
            max_size=protocol.MAX_MESSAGE_BYTES,
            max_queue=1,
            close_timeout=1,
            logger=_QUIET,
        ) as server:
            Thread(target=server.serve_forever, daemon=True).start()
            shown = f"[{host}]" if ":" in host else host
            yield f"ws://{shown}:{listener.getsockname()[1]}"


class _Service:
    def __init__(
        self,
        found: Checkpoint,
        task: str | None,
        device: str,
        eager: bool,
        key: str | None,
        worker: Executor,
        lookout: Executor,
    ) -> None:
        from robotstack.policies.checkpoint import load_policy

        self._policy = load_policy(found.folder, device=device, eager=eager)
        self._key, self._worker, self._lookout = key, worker, lookout
        self._watcher = self._policy.watcher()
        frames = {camera: encode_png(frame) for camera, frame in self._policy.reference_frames.items()}
        self._metadata = protocol.describe(found, self._policy.chunk) | {"reference_frames": frames}
        self._metadata[protocol.WATCH] = self._watcher is not None
        if self._policy.monitor:
            self._metadata[protocol.MONITOR] = self._policy.monitor.to_bytes()
        self._task = task
        self._policy.reader.load_encoder()
        if task:
            self._metadata[protocol.DEFAULT_PROMPT] = task
            if doubt := self._policy.reader.read(task).doubt:
                warn(doubt)
        for seed in (None, 0) * WARM_UP_CALLS:  # a GPU has a graph for each of the two sizes of batch
            self._predict(self._policy.info.blank_observation(), seed)

    def admit(self, client: "ServerConnection", request: "Request") -> "Response | None":
        if request.path == "/healthz":
            return client.respond(HTTPStatus.OK, "OK\n")
        given = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self._key and not hmac.compare_digest(given, self._key.encode()):
            return client.respond(HTTPStatus.UNAUTHORIZED, "The key is missing or wrong.\n")
        return None

    def talk(self, client: "ServerConnection") -> None:
        from websockets.exceptions import ConnectionClosed

        with suppress(ConnectionClosed):
            client.send(protocol.pack(self._metadata))
            client.send(self._answer_until_error(client))
            client.close(1011, "see the last message")

    def _answer_until_error(self, client: "ServerConnection") -> str:
        """Answer requests until one fails. Return what the client may be told, which is never a traceback."""
        previous: dict[str, float] = {}
        while True:
            frame, started = client.recv(), time.perf_counter()
            try:
                request = _unpacked(frame)
                observation, seed = _read_request(request, self._policy.info, self._task)
                if request.get(protocol.WATCH) is True:
                    reply = self._lookout.submit(self._watch, observation).result()
                else:
                    reply = self._worker.submit(self._predict, observation, seed).result()
            except RobotstackError as error:
                warn(f"A request was refused. {ascii(str(error))[1:-1]:.300}")
                return str(error)
            except Exception as error:
                warn(f"A prediction failed: {error!r}")
                return "The prediction failed. The server's terminal shows why."
            timing = {"infer_ms": 1e3 * (time.perf_counter() - started)} | previous
            client.send(protocol.pack(reply | {"server_timing": timing}))
            previous = {"prev_total_ms": 1e3 * (time.perf_counter() - started)}

    def _watch(self, observation: Observation) -> dict[str, Any]:
        return {"alarms": self._watcher(observation) if self._watcher else ()}

    def _predict(self, observation: Observation, seed: int | None) -> dict[str, Any]:
        """Return the reply: the actions, the alarms, and the time that they took.

        An evaluation sends seeds, and must round as a local one does, in a batch that a GPU pads. A robot
        sends none, and gets the faster batch of one, as it would from a local run.
        """
        started = time.perf_counter()
        if seed is None:
            actions = self._policy.predict(observation)
        else:
            (actions,) = self._policy.predict_batch([observation], seeds=[seed])
        timing = {"infer_ms": 1e3 * (time.perf_counter() - started)}
        return {"actions": actions, "alarms": self._policy.alarms, "policy_timing": timing}


def _unpacked(frame: str | bytes) -> dict[Any, Any]:
    try:
        return protocol.unpack(frame)
    except ValueError as error:
        raise RobotstackError(f"The request is not in openpi's protocol: {error}.") from error


def _read_request(
    request: Mapping[Any, Any], info: PolicyInfo, task: str | None
) -> tuple[Observation, int | None]:
    """The policy checks the shapes and the prompt, for which `task` stands in. Other keys are passed over."""
    images, seed = request.get("images", {}), request.get("seed")
    if not (isinstance(images, dict) and all(isinstance(image, np.ndarray) for image in images.values())):
        raise RobotstackError("The request's images must map each camera's name to an array.")
    if seed is not None and not (isinstance(seed, int) and seed >= 0):
        raise RobotstackError("The request's seed must be a whole number from 0 up.")
    if info.joint_names and "state" not in request:
        raise RobotstackError(f"The request needs the {len(info.joint_names)} joints, under the key state.")
    _refuse_letterboxed(images, info)
    for camera, size in info.cameras.items():
        if camera in images and images[camera].shape == (3, *size):  # openpi's clients put the channels first
            images[camera] = np.moveaxis(images[camera], 0, 2)
    fields: dict[str, Any] = {"qpos": _numbers(request, "state"), "images": images}
    fields["state"] = _numbers(request, "privileged_state")
    fields["task"] = task if request.get("prompt") is None else request["prompt"]
    if "committed" in request:
        return CommittedObservation(**fields, committed=_numbers(request, "committed")), seed
    return (WarmUpObservation if request.get("warm_up") is True else Observation)(**fields), seed


def _refuse_letterboxed(images: Mapping[Any, np.ndarray], info: PolicyInfo) -> None:
    """Enlarged again, such frames would be blurred, and the policy would act on them with no complaint."""
    square = openpi_aloha.SIDE, openpi_aloha.SIDE
    shrunk = "cam_high" in images and images["cam_high"].shape == (3, *square)
    if shrunk and any(name not in images or size != square for name, size in info.cameras.items()):
        wanted = ", ".join(f"{name} at {height} x {width}" for name, (height, width) in info.cameras.items())
        raise RobotstackError(
            "These frames are named and shrunk for pi0, as openpi's ALOHA programs send them, and this "
            f"policy did not learn from such frames. Send {wanted}, with no padding; or use "
            "`robotstack deploy` or `robotstack eval` as the client."
        )


def _numbers(request: Mapping[Any, Any], key: str) -> np.ndarray:
    try:
        return np.asarray(request.get(key, ()), np.float64)
    except (TypeError, ValueError) as error:
        raise RobotstackError(f"The request's {key} must be an array of numbers.") from error


def _is_loopback(host: str) -> bool:
    """No other name is looked up, since what it stands for can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise RobotstackError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port or --host."
        ) from error
