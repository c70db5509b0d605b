"""One connection to a policy's server. Every failure names its cause, and no wait is endless."""

import socket
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import urlsplit

from robotstack.core.errors import RobotstackError, require_extra
from robotstack.policies.protocol import KEY_VARIABLE, MAX_MESSAGE_BYTES, authorization, pack, unpack

CONNECT_TIMEOUT = 10.0
"""Seconds."""


class ServerError(RobotstackError):
    """The server or the network failed, so a new connection may succeed."""


class ServerConnection:
    def __init__(self, address: str) -> None:
        """`address` is ws://HOST:PORT."""
        require_extra("websockets", "serve")
        require_extra("msgpack", "serve")
        from websockets.exceptions import InvalidStatus, WebSocketException
        from websockets.sync.client import connect

        self._address, parts = address, urlsplit(address)
        headers = {"Authorization": key} if (key := authorization()) else {}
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


def one_line(text: object) -> str:
    """The end of a traceback, which names its cause, with nothing that a terminal would act on."""
    last = str(text).strip().rpartition("\n")[2]
    return "".join(filter(str.isprintable, last[:300]))
