"""A stand-in for ROS 2, which neither Debian nor conda-forge has. It talks to the test's `Node`s.

Like the real one, it takes over Ctrl-C, prints, checks each field's type, gives sequences as arrays, and
delivers nothing unless the node is spun.
"""

import os
import signal
import sys
import threading
import time
from array import array
from concurrent.futures import Future
from multiprocessing.connection import Client
from types import SimpleNamespace

sys.modules["rclpy.node"] = SimpleNamespace()
_TYPES = {"string": str, "bool": bool, "int32": int, "float32": float, "float32[]": list}
_test, _one_at_a_time = Client(os.environ["STAND_IN_NODES"]), threading.Lock()


def message_type(definition):
    """The class that ROS 2 generates from a message's or a service's definition."""
    request, is_service, _ = definition.partition("---")
    types = {name: _TYPES[kind] for kind, name in (field.split() for field in request.split(",") if field)}

    def message(**fields):
        for name, value in fields.items():
            assert type(value) is types[name], f"The '{name}' field must be of type {types[name]}"
        return fields

    return SimpleNamespace(Request=message) if is_service else message


def _ask(path, method, fields):
    _, namespace, name = path.split("/", 2)
    with _one_at_a_time:
        _test.send((namespace, method, () if method == "joint_states" else (name,), fields))
        reply = _test.recv()
    if reply is None:
        return None
    codes = {"position": "d", "velocity": "d", "effort": "d", "values": "i"}
    return SimpleNamespace(**{k: array(codes[k], v) if k in codes else v for k, v in reply.items()})


class _Node:
    def __init__(self, name):
        self.subscriptions, self.answers = [], []

    def create_subscription(self, msg_type, topic, callback, qos_profile):
        self.subscriptions.append((topic, callback))

    def create_publisher(self, msg_type, topic, qos_profile):
        return SimpleNamespace(
            publish=lambda message: _ask(topic, "command", message),
            get_subscription_count=lambda: int(_ask(topic, "joint_states", {}) is not None),
        )

    def create_client(self, srv_type, srv_name):
        def call_async(request):
            future = Future()
            if (response := _ask(srv_name, "call", request)) is not None:
                self.answers.append((future, response))
            return future

        return SimpleNamespace(
            srv_type=srv_type,
            call_async=call_async,
            service_is_ready=lambda: _ask(srv_name, "joint_states", {}) is not None,
            remove_pending_request=lambda future: None,
        )


create_node = _Node


def init(*, args=None):
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(1))
    for descriptor in (1, 2):
        os.write(descriptor, b'{"number": 2, "error": "a stray print"}\n\xff' * 5000)


def spin(node):
    while True:
        while node.answers:
            future, response = node.answers.pop(0)
            future.set_result(response)
        for topic, callback in node.subscriptions:
            if state := _ask(topic, "joint_states", {}):
                callback(state)
        time.sleep(0.005)


def shutdown():
    pass
