"""This module uses a policy at ws://HOST:PORT, on our server or on openpi's for ALOHA. It needs no torch."""

import hashlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

import numpy as np
from numpy.typing import ArrayLike

from robotstack.core.chunks import CommittedObservation
from robotstack.core.messages import RobotstackError, notify, require_extra, unknown_name
from robotstack.core.robot import Observation, RobotSpec
from robotstack.data.images import decode_png
from robotstack.hardware.gripper import Gripper
from robotstack.monitor.model import Monitor
from robotstack.policies.info import AlarmWarnings, PolicyInfo, WarmUpObservation
from robotstack.serving import openpi_aloha, protocol
from robotstack.serving.protocol import KEY_FOR_VARIABLE, KEY_VARIABLE, MAX_MESSAGE_BYTES, PolicyCard, pack

CONNECT_TIMEOUT = 10.0
"""Seconds to wait for a connection, and then for the server's metadata."""
FIRST_ANSWER_TIMEOUT = 120.0
"""Seconds to wait for a connection's first answer, before which a server may compile its model."""
_OPTIONS = ("prompt", "grippers", *openpi_aloha.CAMERAS)
_MAX_ALARMS = 16  # of one answer, so that a server cannot flood the terminal


class ServerError(RobotstackError):
    """The server or the network failed, so a new connection may succeed."""


@dataclass(frozen=True)
class Server:
    """This holds what a server said about itself. It stands where a run's checkpoint would."""

    address: str
    """ws://HOST:PORT, without the options."""
    options: dict[str, str]
    metadata: dict[Any, Any]
    info: PolicyInfo
    card: PolicyCard | None
    """The policy's card. None for openpi's servers, which say nothing about their policy."""
    cameras: dict[str, str] = field(default_factory=dict)
    """For each of openpi's cameras, the robot's."""
    grippers: tuple[Gripper, ...] = ()
    """The grippers whose numbers are converted to openpi's and back. With none, they pass unchanged."""

    @property
    def transforms(self) -> list[object]:
        names = self.metadata.get("transforms")
        return names if self.card and isinstance(names, list) else []

    @property
    def cannot_watch(self) -> bool:
        """Return whether it serves a hardened run, and is too old to check frames between predictions."""
        return protocol.WATCH not in self.metadata and "scene_filter" in self.transforms

    def on(
        self, spec: RobotSpec, start_action: ArrayLike | None = None, grippers: Sequence[Gripper] = ()
    ) -> Self:
        """Return the server checked against this robot, from which openpi's also take their cameras.

        `start_action` and `grippers` are the robot's own, where it has them.
        """
        if self.card:
            self.info.require_fit(spec, f"The policy at {self.address}")
            return self
        # The server converts the joints' signs itself, so ours must be the stock ALOHA's.
        self.info.require_fit(spec, f"{self.address} is taken for one of openpi's ALOHA servers, which")
        chosen = {name: value for name, value in self.options.items() if name in openpi_aloha.CAMERAS}
        cameras = openpi_aloha.choose_cameras(spec, chosen)
        notify(f"openpi gets {', '.join(f'{ours} as {theirs}' for theirs, ours in cameras.items())}.")
        raw = self.options.get("grippers") == "raw"
        if not (raw or grippers):
            openpi_aloha.require_openpis_grippers(spec)
        if spec.real_time:
            openpi_aloha.require_start(self.metadata.get("reset_pose"), start_action, not raw, self.address)
        info = replace(self.info, cameras={name: spec.cameras[name] for name in cameras.values()})
        return replace(self, info=info, cameras=cameras, grippers=() if raw else tuple(grippers))

    def fingerprint(self) -> str:
        """Return the checkpoint's fingerprint or, for openpi, a hash of the address and the metadata."""
        if self.card:
            return self.card.fingerprint
        known = {"address": self.address, "options": sorted(self.options.items()), "metadata": self.metadata}
        return hashlib.sha256(pack(known)).hexdigest()[:16]

    def monitor(self) -> Monitor | None:
        content = self.metadata.get(protocol.MONITOR) if self.card else None
        return None if content is None else Monitor.from_bytes(content, self.info, self.address)

    def reference_frames(self) -> dict[str, np.ndarray]:
        try:
            frames = self.metadata.get("reference_frames", {}) if self.card else {}
            return {camera: decode_png(png, self.info.cameras[camera]) for camera, png in frames.items()}
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ServerError(f"{self.address} sent damaged reference frames. Start it again.") from error


def is_address(run: str | Path) -> bool:
    return isinstance(run, str) and "://" in run


def find_server(run: str | Path) -> Server | None:
    """Ask a server what it serves. Return None if `run` is no address."""
    if not is_address(run):
        return None
    address, options = _parse_address(str(run))
    for name in options.keys() - _OPTIONS:
        raise unknown_name("option in an address", name, _OPTIONS)
    if options.get("grippers", "openpi") not in ("openpi", "raw"):
        raise unknown_name("value for grippers", options["grippers"], ["openpi", "raw"])
    with closing(ServerConnection(address)) as connection:
        metadata = connection.metadata
    if metadata.get("format") != protocol.FORMAT:
        return Server(address, options, metadata, openpi_aloha.INFO, None)
    if options:
        raise RobotstackError(
            f"{address} serves a run of robotstack, which takes its own cameras, and a sentence as --task. "
            "Leave out the ? and what follows it."
        )
    card, info = protocol.read_card(metadata, address)
    return Server(address, options, metadata, info, card)


class RemotePolicy:
    """This predicts as a `Policy` does. After a ServerError, the next prediction connects again."""

    def __init__(self, server: Server, timeout: float = 30.0) -> None:
        """`timeout` is in seconds, for every answer but a connection's first."""
        self.server, self.info = server, server.info
        self.reference_frames, self.monitor = server.reference_frames(), server.monitor()
        self.latencies: list[float] = []
        """Seconds that each answer took, but a connection's first."""
        self.alarms: tuple[str, ...] = ()
        """Sentences that say why the server's policy doubts the latest observation."""
        self._alarm_warnings = AlarmWarnings()
        failures: list[float] = []
        self._predictions, self._looks = _Line(server, timeout, failures), _Line(server, timeout, failures)

    def predict(self, observation: Observation, *, seed: int | None = None) -> np.ndarray:
        """Return steps x actions, in robot units. Only our own server takes the seed."""
        request = self._our_request(observation, seed) if self.server.card else self._openpi(observation)
        with self._predictions.asking(request, self.latencies) as reply:
            actions, self.alarms = self._actions(reply), self._alarms(reply.get("alarms", []))
        if not isinstance(observation, WarmUpObservation):
            self._alarm_warnings.show(self.alarms)
        grippers = self.server.grippers
        return openpi_aloha.actions_from_openpi(actions, grippers) if grippers else actions

    def watcher(self) -> Callable[[Observation], tuple[str, ...]] | None:
        """Return what `Policy.watcher` does, if the server offers it. It has a connection of its own."""
        return self._watch if self.server.card and self.server.metadata.get(protocol.WATCH) is True else None

    def close(self) -> None:
        self._predictions.close()
        self._looks.close()

    def _watch(self, observation: Observation) -> tuple[str, ...]:
        with self._looks.asking(self._our_request(observation, None) | {protocol.WATCH: True}, []) as reply:
            return self._alarms(reply.get("alarms"))

    def _our_request(self, observation: Observation, seed: int | None) -> dict[str, Any]:
        images = {name: image for name, image in observation.images.items() if name in self.info.cameras}
        request: dict[str, Any] = {"state": np.asarray(observation.qpos), "images": images}
        if self.info.tasks and observation.task is not None:
            request["prompt"] = observation.task
        if self.info.state_size:
            request["privileged_state"] = observation.state
        if isinstance(observation, CommittedObservation):
            request["committed"] = observation.committed
        if isinstance(observation, WarmUpObservation):
            request["warm_up"] = True
        return request if seed is None else request | {"seed": seed}

    def _openpi(self, observation: Observation) -> dict[str, Any]:
        cameras, options, frames = self.server.cameras, self.server.options, observation.images
        images = {theirs: openpi_aloha.letterbox(frames[ours]) for theirs, ours in cameras.items()}
        state = openpi_aloha.state_for_openpi(observation.qpos, self.server.grippers)
        request: dict[str, Any] = {"state": state, "images": images}
        prompt = options.get("prompt", observation.task)
        return request if prompt is None else request | {"prompt": prompt}

    def _actions(self, reply: Mapping[Any, Any]) -> np.ndarray:
        actions, width = reply.get("actions"), len(self.info.action_names)
        if not isinstance(actions, np.ndarray):
            raise self._invalid("no array called actions")
        if actions.shape[1:] != (width,) or not len(actions):
            raise self._invalid(f"actions of the shape {actions.shape}, not steps x {width}")
        if not np.isfinite(actions).all():
            raise self._invalid("NaN or infinity")
        return actions

    def _alarms(self, alarms: object) -> tuple[str, ...]:
        if not (isinstance(alarms, list) and all(isinstance(one, str) and one_line(one) for one in alarms)):
            raise self._invalid("alarms that are no list of sentences")
        return tuple(map(one_line, alarms[:_MAX_ALARMS]))

    def _invalid(self, problem: str) -> ServerError:
        return ServerError(
            f"{self.server.address} sent {problem}. None of it reached the robot. Check its policy."
        )


class _Line:
    """A line connects to one server when it is first needed, and again after any failure."""

    def __init__(self, server: Server, timeout: float, failures: list[float]) -> None:
        """A server's lines share the times of their `failures`: what breaks one breaks an idle one too."""
        self._server, self._timeout = server, timeout
        self._failures, self._known_failures = failures, 0
        self._connection: ServerConnection | None = None

    @contextmanager
    def asking(self, request: Mapping[str, Any], latencies: list[float]) -> Iterator[dict[Any, Any]]:
        """Yield the reply, for the block to check. `latencies` gets its seconds, unless it is the first."""
        if self._known_failures < len(self._failures):
            self._known_failures = len(self._failures)
            self.close()
        try:
            if self._connection is None:
                reply = self._connect().ask(request, FIRST_ANSWER_TIMEOUT)
            else:
                started = time.perf_counter()
                reply = self._connection.ask(request, self._timeout)
                latencies.append(time.perf_counter() - started)
            yield reply
        except BaseException:
            self._failures.append(time.monotonic())
            self.close()  # replies carry no id, so a late one would be taken for the next
            raise

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _connect(self) -> "ServerConnection":
        self._connection = ServerConnection(self._server.address)
        if pack(self._connection.metadata) != pack(self._server.metadata):
            raise ServerError(
                f"{self._server.address} now serves another policy than it did. "
                "Serve the first one again, or start this command anew."
            )
        return self._connection


def _parse_address(text: str) -> tuple[str, dict[str, str]]:
    """Return ws://HOST:PORT in one spelling, and the options after it."""
    with suppress(ValueError):
        parts = urlsplit(text.strip(), allow_fragments=False)
        port = protocol.DEFAULT_PORT if parts.port is None else parts.port
        options = dict(parse_qsl(parts.query, keep_blank_values=True, strict_parsing=bool(parts.query)))
        if parts.scheme == "ws" and parts.hostname and not parts.username and not parts.path.strip("/"):
            host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
            return f"ws://{host}:{port}", options
    raise RobotstackError(
        f"{text} is no server's address. Give ws://HOST:PORT, or 'ws://HOST:PORT?prompt=TEXT' for openpi."
    )


class ServerConnection:
    """Every failure of a connection names its cause, and no wait is endless."""

    def __init__(self, address: str) -> None:
        require_extra("websockets", "serve")
        require_extra("msgpack", "serve")
        from websockets.exceptions import InvalidStatus, WebSocketException
        from websockets.sync.client import connect

        self._address, parts = address, urlsplit(address)
        headers = {"Authorization": key} if (key := _key_for(address)) else {}
        try:
            with ExitStack() as stack:
                # With our own socket, no proxy setting or redirect takes the frames and the key elsewhere.
                self._socket = socket.create_connection((parts.hostname, parts.port), CONNECT_TIMEOUT)
                stack.enter_context(self._socket)
                self._socket.settimeout(None)
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                opened = connect(
                    address,
                    sock=self._socket,
                    additional_headers=headers,
                    compression=None,
                    max_size=MAX_MESSAGE_BYTES,
                    open_timeout=CONNECT_TIMEOUT,
                    close_timeout=0.5,
                    ping_interval=None,  # openpi's server answers no ping while it predicts
                )
                self._websocket = stack.enter_context(opened)
                self.metadata = self.ask(None, CONNECT_TIMEOUT)
                self.close = stack.pop_all().close
        except (OSError, ValueError, WebSocketException) as error:
            if isinstance(error, InvalidStatus) and error.response.status_code in (401, 403):
                raise ServerError(
                    f"{address} refused the key. Set {KEY_VARIABLE} to the server's."
                    if key
                    else f"{address} asks for a key, and none is set for that address. If you trust it, put "
                    f"its key in {KEY_VARIABLE}, and set {KEY_FOR_VARIABLE}={address}"
                ) from error
            raise ServerError(
                f"No policy server answers at {address} ({one_line(error)}). "
                "Start it, and check the port and any SSH tunnel."
            ) from error

    def ask(self, request: Mapping[str, Any] | None, timeout: float) -> dict[Any, Any]:
        """Send the request, if there is one, and return the server's next message."""
        from websockets.exceptions import ConnectionClosed

        packed = b"" if request is None else pack(request)
        if len(packed) > MAX_MESSAGE_BYTES:
            raise RobotstackError(
                f"An observation takes {len(packed) / 2**20:.0f} MiB, and the limit is "
                f"{MAX_MESSAGE_BYTES // 2**20} MiB. Use fewer or smaller frames."
            )
        # Sending to a frozen server blocks once the buffers are full, and only closing the socket ends that.
        expired = threading.Event()
        deadline = threading.Timer(timeout, self._give_up, [expired])
        deadline.start()
        try:
            if packed:
                self._websocket.send(packed)
            frame = self._websocket.recv()
        except ConnectionClosed as error:
            if expired.is_set():
                raise ServerError(
                    f"{self._address} has not answered for {timeout:g} s. Check its load and the network."
                ) from error
            raise ServerError(
                f"The connection to {self._address} was lost ({one_line(error)}). "
                "Check the server and the network."
            ) from error
        finally:
            deadline.cancel()
        if isinstance(frame, str):
            raise ServerError(f"{self._address} reported an error: {one_line(frame)}")
        try:
            return protocol.unpack(frame)
        except ValueError as error:
            raise ServerError(
                f"{self._address} sent a message that is not in openpi's protocol: {error}. Check the port."
            ) from error

    def _give_up(self, expired: threading.Event) -> None:
        expired.set()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


def _key_for(address: str) -> str | None:
    """Hosts are compared as they are written, since what a name stands for can change."""
    named = os.environ.get(KEY_FOR_VARIABLE, "").replace(",", " ").split()
    try:
        bound = [_parse_address(text)[0] for text in named]
    except RobotstackError:
        # Its content is not shown, as the key may have been put there by mistake.
        raise RobotstackError(
            f"{KEY_FOR_VARIABLE} holds something that is no server's address. Give ws://HOST:PORT, "
            "or several of those with commas between them."
        ) from None
    return protocol.authorization() if address in bound else None


def one_line(text: object) -> str:
    """Return the end of a traceback, which names its cause, with nothing that a terminal would act on."""
    last = str(text).strip().rpartition("\n")[2]
    return "".join(filter(str.isprintable, last[:300]))
