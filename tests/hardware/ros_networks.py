"""Stand-in nodes behind a real ROS 1 master and rospy on loopback, or behind a stand-in for ROS 2.

ROBOTSTACK_ROS_PYTHON, if it is set, runs the bridge. Otherwise the driver finds a Python, as for a user.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from robotstack.hardware import ros
from tests.hardware.interbotix_stand_in import Node

PROGRAMS = Path(__file__).with_name("ros_programs")
DEBIAN_PYTHON, DEBIAN_PACKAGES = "/usr/bin/python3", Path("/usr/lib/python3/dist-packages")
PATIENT = ros.Deadlines(*[60.0] * len(ros.Deadlines._fields))
"""So that no test depends on the machine's speed. A test shortens those that it wants to pass."""
_TARGET = "string cmd_type,string name"
# The fields are those of Interbotix's manual. Of RobotInfo's response, only the first two are here.
INTERFACES = {
    "msg": {
        "JointGroupCommand": "string name,float32[] cmd",
        "JointSingleCommand": "string name,float32 cmd",
    },
    "srv": {
        "TorqueEnable": f"{_TARGET},bool enable,---",
        "Reboot": f"{_TARGET},bool enable,bool smart_reboot,---",
        "RobotInfo": f"{_TARGET},---,string mode,string profile_type",
        "RegisterValues": f"{_TARGET},string reg,int32 value,---,int32[] values",
        "OperatingModes": f"{_TARGET},string mode,string profile_type,int32 profile_velocity,"
        "int32 profile_acceleration,---",
    },
}
_GENERATE = """
import glob, genpy.generator as g, genpy.generate_initpy as i
for kind, generator in ("msg", g.MsgGenerator()), ("srv", g.SrvGenerator()):
    assert not generator.generate_messages("interbotix_xs_msgs", glob.glob(f"*.{kind}"), kind, {})
    i.write_modules(kind)
"""


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("It never happened.")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Network:
    """The `Node`s live in the test's process, which serves them on a Unix socket."""

    def __init__(self, folder):
        self.nodes, self.bridges, self._errors = {}, {}, []
        self._stack = ExitStack()
        self._package = folder / "interbotix_xs_msgs"
        self._package.mkdir()
        self._address = str(folder / "nodes")
        self.environment = {"PYTHONPATH": str(folder), "STAND_IN_NODES": self._address}
        self._server = self._stack.enter_context(socket.create_server(self._address, family=socket.AF_UNIX))
        threading.Thread(target=self._accept, daemon=True).start()

    @contextmanager
    def sourced(self):
        """A terminal with ROS sourced and our environment active, and no nodes yet."""
        bridges = self.bridges

        class Patient(ros.Bridge):
            def __init__(self, name, port, deadlines):
                super().__init__(name, port, PATIENT)
                bridges[name] = self

        self.nodes.clear()
        with pytest.MonkeyPatch.context() as patch:
            for variable, value in self.environment.items():
                patch.setenv(variable, value)
            patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
            patch.setattr(ros, "Bridge", Patient)
            yield self
        errors, self._errors = self._errors, []
        assert not errors

    def launch(self, *names):
        """Returns a new `Node` for each name, which is also its namespace."""
        self.nodes.update({name: Node(name.partition("_")[0]) for name in names})
        return [self.nodes[name] for name in names]

    def stop(self, name, how):
        self.nodes[name].silent = True

    def resume(self, name):
        self.nodes[name].silent = False

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._stack.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                connection = Connection(self._server.accept()[0].detach())
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection):
        with connection, suppress(EOFError, OSError):
            while True:
                namespace, method, arguments, fields = connection.recv()
                node, reply = self.nodes.get(namespace), None
                try:
                    if node and not node.silent:
                        reply = getattr(node, method)(*arguments, **fields)
                except Exception as error:
                    self._errors.append(error)
                connection.send(reply)


class Ros2(Network):
    def __init__(self, folder):
        super().__init__(folder)
        shutil.copy(PROGRAMS / "rclpy.py", folder)
        for kind, types in INTERFACES.items():
            lines = [f"{name} = rclpy.message_type({fields!r})" for name, fields in types.items()]
            (self._package / f"{kind}.py").write_text("\n".join(["import rclpy", *lines]))
        (folder / "sensor_msgs").mkdir()
        (folder / "sensor_msgs/__init__.py").touch()
        (folder / "sensor_msgs/msg.py").write_text("JointState = object()")


class Ros1(Network):
    def __init__(self, folder):
        if not all((DEBIAN_PACKAGES / name).exists() for name in ("rospy", "rosmaster", "sensor_msgs")):
            pytest.skip("needs Debian's python3-rospy, python3-rosmaster and python3-sensor-msgs")
        super().__init__(folder)
        self._processes, self._port = {}, free_port()
        self.environment |= {
            "ROS_MASTER_URI": f"http://127.0.0.1:{self._port}",
            "ROS_IP": "127.0.0.1",
            "ROS_HOSTNAME": "127.0.0.1",  # which would win over ROS_IP
            "ROS_HOME": str(folder / "home"),
        }
        if os.environ.get(ros.PYTHON_VARIABLE):  # rospy is pure Python, so any version can borrow it
            self.environment["PYTHONPATH"] += f"{os.pathsep}{DEBIAN_PACKAGES}"
        self._run("master", "-c", "import rosmaster; rosmaster.rosmaster_main()", "--core", "-p", self._port)
        for kind, types in INTERFACES.items():
            for name, fields in types.items():
                (self._package / f"{name}.{kind}").write_text(fields.replace(",", "\n") + "\n")
        subprocess.run([DEBIAN_PYTHON, "-c", _GENERATE], cwd=self._package, check=True)
        wait_until(self._master_listens)

    @contextmanager
    def sourced(self):
        for name in self._processes:  # which the test before may have left frozen
            self.resume(name)
        with super().sourced():
            yield self

    def launch(self, *names):
        nodes = super().launch(*names)
        new = [name for name in names if name not in self._processes]
        for process in [self._run(name, PROGRAMS / "xs_sdk.py", name, self._address) for name in new]:
            assert process.stdout.readline() == b"up\n"
        return nodes

    def stop(self, name, how):
        if how == "killed":
            self._kill(self._processes.pop(name))
        else:
            self._processes[name].send_signal(signal.SIGSTOP)
            os.waitpid(self._processes[name].pid, os.WUNTRACED)

    def resume(self, name):
        """A frozen one wakes, and one that was killed is started again."""
        if name in self._processes:
            self._processes[name].send_signal(signal.SIGCONT)
        else:
            node = self.nodes[name]
            self.launch(name)
            self.nodes[name] = node

    def _run(self, name, *arguments):
        line, environment = [DEBIAN_PYTHON, *map(str, arguments)], os.environ | self.environment
        self._processes[name] = subprocess.Popen(line, env=environment, stdout=subprocess.PIPE)
        self._stack.callback(self._kill, self._processes[name])
        return self._processes[name]

    def _kill(self, process):
        with process:
            process.kill()

    def _master_listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0


VERSIONS = {"ROS 1": Ros1, "ROS 2": Ros2}
