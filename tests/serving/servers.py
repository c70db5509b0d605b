"""Servers and a proxy of our own, on loopback."""

import random
import socket
import threading
import time
from contextlib import contextmanager, suppress

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from robotstack.serving.protocol import pack, unpack


@contextmanager
def scripted_server(answer, metadata=None, codec=(pack, unpack)):
    """Yields its address. `answer` maps a request to a reply, to a raw frame, or to None to hang up."""
    encode, decode = codec

    def talk(client):
        with suppress(ConnectionClosed):
            client.send(encode({} if metadata is None else metadata))
            while (reply := answer(decode(client.recv()))) is not None:
                client.send(encode(reply) if isinstance(reply, dict) else reply)

    with serve(talk, "127.0.0.1", 0, max_size=None, compression=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


class Proxy:
    """Delays each answer by `delay` seconds, give or take `jitter`. `drop` cuts the open connections."""

    def __init__(self, address, delay, jitter):
        self._target = "127.0.0.1", int(address.rpartition(":")[2])
        self._delays, self._random = (delay - jitter, delay + jitter), random.Random(0)
        self._listener, self._sockets = socket.create_server(("127.0.0.1", 0)), []
        self.address = f"ws://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def drop(self):
        while self._sockets:
            with suppress(OSError), self._sockets.pop() as end:
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._sockets.append(self._listener)
        self.drop()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += [client, server]
                for ends in [(client, server, False), (server, client, True)]:
                    ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    threading.Thread(target=self._forward, args=ends, daemon=True).start()

    def _forward(self, source, sink, delayed):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                if delayed:
                    time.sleep(self._random.uniform(*self._delays))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
