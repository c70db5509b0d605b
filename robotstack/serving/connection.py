"""This module connects to a policy's server. Every failure names its cause, and no wait is endless."""

import os
import socket
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from robotstack.core.errors import RobotstackError, require_extra
from robotstack.serving.protocol import (
    DEFAULT_PORT,
    KEY_FOR_VARIABLE,
    KEY_VARIABLE,
    MAX_MESSAGE_BYTES,
    authorization,
    pack,
    unpack,
)

CONNECT_TIMEOUT = 10.0
"""Seconds to wait for a connection, and then for the server's metadata."""


class ServerError(RobotstackError):
    """The server or the network failed, so a new connection may succeed."""


def parse_address(text: str) -> tuple[str, dict[str, str]]:
    """Return ws://HOST:PORT in one spelling, and the options after it. Raise ValueError for anything else."""
    parts = urlsplit(text.strip(), allow_fragments=False)
    port = DEFAULT_PORT if parts.port is None else parts.port
    options = dict(parse_qsl(parts.query, keep_blank_values=True, strict_parsing=bool(parts.query)))
    if parts.scheme != "ws" or not parts.hostname or parts.username or parts.path.strip("/"):
        raise ValueError(text)
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    return f"ws://{host}:{port}", options


class ServerConnection:
    def __init__(self, address: str) -> None:
        """`address` is ws://HOST:PORT."""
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
                self.metadata = self._exchange(None, CONNECT_TIMEOUT)
                self._stack = stack.pop_all()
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

    def ask(self, request: Mapping[str, Any], timeout: float) -> dict[Any, Any]:
        frame = pack(request)
        if len(frame) > MAX_MESSAGE_BYTES:
            raise RobotstackError(
                f"An observation takes {len(frame) / 2**20:.0f} MiB, and the limit is "
                f"{MAX_MESSAGE_BYTES // 2**20} MiB. Use fewer or smaller frames."
            )
        return self._exchange(frame, timeout)

    def close(self) -> None:
        self._stack.close()

    def _exchange(self, request: bytes | None, timeout: float) -> dict[Any, Any]:
        from websockets.exceptions import ConnectionClosed

        # Sending to a frozen server blocks once the buffers are full, and only closing the socket ends that.
        expired = threading.Event()
        deadline = threading.Timer(timeout, self._give_up, [expired])
        deadline.start()
        try:
            if request is not None:
                self._websocket.send(request)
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
            return unpack(frame)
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
        bound = [parse_address(text)[0] for text in named]
    except ValueError:
        # Its content is not shown, as the key may have been put there by mistake.
        raise RobotstackError(
            f"{KEY_FOR_VARIABLE} holds something that is no server's address. Give ws://HOST:PORT, "
            "or several of those with commas between them."
        ) from None
    return authorization() if address in bound else None


def one_line(text: object) -> str:
    """Return the end of a traceback, which names its cause, with nothing that a terminal would act on."""
    last = str(text).strip().rpartition("\n")[2]
    return "".join(filter(str.isprintable, last[:300]))
