"""This program relays between robotstack and one arm's xs_sdk node. `ros.py` runs it in ROS's own Python.

That may be as old as 3.8, so this file stands alone. Its arguments are the descriptors of three sockets: one
for requests and their replies, and the two ends of a mailbox that holds the newest joint state. Every packet
is JSON, and times are those of the machine's monotonic clock. It never acts on the arm unasked.
"""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import sys
import threading
import time
from importlib import import_module
from pathlib import Path
from typing import Any, Callable

PACKET_BYTES = 16384
_SERVICES = {
    "get_robot_info": "RobotInfo",
    "get_motor_registers": "RegisterValues",
    "set_motor_registers": "RegisterValues",
    "set_operating_modes": "OperatingModes",
    "torque_enable": "TorqueEnable",
    "reboot_motors": "Reboot",
}
_TOPICS = {"commands/joint_group": "JointGroupCommand", "commands/joint_single": "JointSingleCommand"}


class _Ros1:
    def __init__(self) -> None:
        self._rospy = import_module("rospy")
        self._services: dict[str, tuple[str, Any]] = {}
        self._connections: dict[str, Any] = {}

    def join(self) -> None:
        graph = import_module("rosgraph")
        if not graph.is_master_online():  # init_node would wait for ever
            raise ConnectionError(f"no master is at {graph.get_master_uri()}")
        self._rospy.init_node("robotstack", argv=[], anonymous=True, disable_signals=True)

    def leave(self) -> None:
        self._rospy.signal_shutdown("robotstack has closed the arm")

    def subscribe(self, topic: str, kind: Any, callback: Callable[[Any], None]) -> None:
        self._rospy.Subscriber(topic, kind, callback, queue_size=1, tcp_nodelay=True)

    def advertise(self, topic: str, kind: Any) -> tuple[Any, Callable[[], int]]:
        # Without a queue, a goal has left before the service call that follows it, and before the exit.
        publisher = self._rospy.Publisher(topic, kind, queue_size=None, tcp_nodelay=True)
        return publisher, publisher.get_num_connections

    def find_service(self, service: str, path: str, kind: Any, expires: float) -> None:
        import_module("rosgraph").Master(self._rospy.get_name()).lookupService(path)
        self._services[service] = path, kind

    def call(self, service: str, fields: dict[str, Any], expires: float) -> Any:
        """Connections are kept, so that a leader can be caught even after the master has died."""
        if service in self._connections:
            try:
                return self._connections[service](**fields)
            except (self._rospy.ServiceException, self._rospy.ROSException, OSError):
                self._connections.pop(service).close()  # it may lead to a node that has since been restarted
                if time.monotonic() > expires:
                    raise
        self._connections[service] = self._rospy.ServiceProxy(*self._services[service], persistent=True)
        return self._connections[service](**fields)


class _Ros2:
    def __init__(self) -> None:
        self._rclpy = import_module("rclpy")
        import_module("rclpy.node")  # which loads the extension that is built for one Python alone
        self._clients: dict[str, Any] = {}

    def join(self) -> None:
        self._rclpy.init(args=[])
        self._node = self._rclpy.create_node(f"robotstack_{os.getpid()}")
        threading.Thread(target=self._rclpy.spin, args=[self._node], daemon=True).start()

    def leave(self) -> None:
        self._rclpy.shutdown()

    def subscribe(self, topic: str, kind: Any, callback: Callable[[Any], None]) -> None:
        self._node.create_subscription(kind, topic, callback, 1)

    def advertise(self, topic: str, kind: Any) -> tuple[Any, Callable[[], int]]:
        publisher = self._node.create_publisher(kind, topic, 10)  # a queue as long as the node's
        return publisher, publisher.get_subscription_count

    def find_service(self, service: str, path: str, kind: Any, expires: float) -> None:
        self._clients[service] = self._node.create_client(kind, path)
        _wait_for(self._clients[service].service_is_ready, expires)

    def call(self, service: str, fields: dict[str, Any], expires: float) -> Any:
        client, answered = self._clients[service], threading.Event()
        future = client.call_async(client.srv_type.Request(**fields))
        future.add_done_callback(lambda _: answered.set())
        if not answered.wait(expires - time.monotonic()):
            client.remove_pending_request(future)
            raise TimeoutError("no answer")
        return future.result()


class _Relay:
    """A request names one of the public methods, and says when it `expires`."""

    def __init__(self, mailbox_in: socket.socket, mailbox_out: socket.socket) -> None:
        self._mailbox_in, self._mailbox_out = mailbox_in, mailbox_out
        self._publishers: dict[str, Any] = {}
        self._received_at: float | None = None
        self._outage_began = 0.0
        self._posting = threading.Lock()
        self.leave: Callable[[], None] = lambda: None

    def load(self, expires: float, namespace: str, outage: float) -> None:
        self._prefix, self._outage = f"{namespace}/", outage
        self._messages = import_module("interbotix_xs_msgs.msg")
        self._services = import_module("interbotix_xs_msgs.srv")
        self._joint_state = import_module("sensor_msgs.msg").JointState
        self._ros = _Ros2() if hasattr(self._services.TorqueEnable, "Request") else _Ros1()

    def join(self, expires: float) -> None:
        self._ros.join()
        self.leave = self._ros.leave

    def find(self, expires: float) -> None:
        for service, kind in _SERVICES.items():
            self._ros.find_service(service, self._prefix + service, getattr(self._services, kind), expires)

    def link(self, expires: float) -> None:
        self._ros.subscribe(self._prefix + "joint_states", self._joint_state, self._post)
        for topic, kind in _TOPICS.items():
            publisher, listeners = self._ros.advertise(self._prefix + topic, getattr(self._messages, kind))
            _wait_for(listeners, expires)  # until then, ROS would drop goals in silence
            self._publishers[topic] = publisher
        _wait_for(lambda: self._received_at, expires)

    def call(self, expires: float, service: str, fields: dict[str, Any], wanted: list[str]) -> dict[str, Any]:
        response = self._ros.call(service, fields, expires)
        return {field: getattr(response, field) for field in wanted}

    def publish(self, expires: float, topic: str, fields: dict[str, Any]) -> None:
        self._publishers[topic].publish(getattr(self._messages, _TOPICS[topic])(**fields))

    def _post(self, message: Any) -> None:
        """robotstack only peeks, so the mailbox is never empty, and never has a backlog."""
        with self._posting:
            before, now = self._received_at, time.monotonic()
            if before is not None and now - before > self._outage:
                self._outage_began = before
            state = {field: getattr(message, field) for field in ("name", "position", "velocity", "effort")}
            self._mailbox_in.send(_pack({**state, "received_at": now, "outage_began": self._outage_began}))
            if before is not None:
                self._mailbox_out.recv(PACKET_BYTES)
            self._received_at = now


def _pack(content: dict[str, Any]) -> bytes:
    return json.dumps(content, default=list).encode()  # ROS 2's sequences are arrays


def _wait_for(condition: Callable[[], object], expires: float) -> None:
    while not condition():
        if time.monotonic() > expires:
            raise TimeoutError("no answer")
        time.sleep(0.01)


def _serve(channel: socket.socket, relay: _Relay) -> None:
    """Serve requests in order, so that none overtakes a change of torque. Only numbered ones get a reply."""
    while packet := channel.recv(PACKET_BYTES):
        request = json.loads(packet)
        number, method = request.pop("number"), getattr(relay, request.pop("method"))
        if time.monotonic() > request["expires"]:  # it has been given up, and must not reach the arm late
            continue
        try:
            reply = {"result": method(**request)}
        except Exception as error:
            if number is None:
                raise
            reply = {"error": (str(error).strip() or type(error).__name__)[:500]}
        if number is not None:
            channel.send(_pack({**reply, "number": number}))


def _end_with_parent(channel: socket.socket) -> None:
    """Exit once the parent has gone, even while ROS keeps the main thread waiting for ever."""
    poller = select.poll()
    poller.register(channel, select.POLLHUP)
    poller.poll()
    time.sleep(1.0)  # in which to leave ROS in good order
    os._exit(0)


def main() -> None:
    # robotstack still needs the bridge after these, to catch the leaders. Every thread inherits the mask,
    # so it also holds against the handlers that rclpy installs.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT})
    # This folder's ros.py would hide ROS's package of that name.
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != Path(__file__).resolve().parent]
    channel, *mailbox = (socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:])
    threading.Thread(target=_end_with_parent, args=[channel], daemon=True).start()
    relay = _Relay(*mailbox)
    try:
        _serve(channel, relay)
    except ConnectionError:
        pass  # the parent has gone
    except Exception as error:
        print(repr(error), file=sys.stderr, flush=True)
        os._exit(1)
    try:
        relay.leave()
    finally:
        os._exit(0)  # ROS's threads need not end


if __name__ == "__main__":
    main()
