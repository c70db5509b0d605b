"""The ROS 1 side of a stand-in node. Arguments: its namespace, and the socket of the test's `Node`s."""

import os
import sys
import threading
import time
from functools import partial
from multiprocessing.connection import Client

import rospy
from interbotix_xs_msgs import msg, srv
from sensor_msgs.msg import JointState

namespace, address = sys.argv[1:]
test, one_at_a_time = Client(address), threading.Lock()


def ask(method, *arguments, message=None):
    fields = {field: getattr(message, field) for field in message.__slots__} if message else {}
    with one_at_a_time:
        try:
            test.send((namespace, method, arguments, fields))
            return test.recv()
        except (EOFError, OSError):
            os._exit(0)


def relay(method, name, message):
    return ask(method, name, message=message)


rospy.init_node(f"{namespace}_xs_sdk", argv=[], disable_signals=True)
states = rospy.Publisher(f"/{namespace}/joint_states", JointState, queue_size=1)
for topic, kind in [
    ("commands/joint_group", msg.JointGroupCommand),
    ("commands/joint_single", msg.JointSingleCommand),
]:
    rospy.Subscriber(f"/{namespace}/{topic}", kind, partial(relay, "command", topic))
for service, kind in [
    ("torque_enable", srv.TorqueEnable),
    ("reboot_motors", srv.Reboot),
    ("get_robot_info", srv.RobotInfo),
    ("set_operating_modes", srv.OperatingModes),
    ("set_motor_registers", srv.RegisterValues),
    ("get_motor_registers", srv.RegisterValues),
]:
    rospy.Service(f"/{namespace}/{service}", kind, partial(relay, "call", service))
print("up", flush=True)
while True:
    if state := ask("joint_states"):
        states.publish(JointState(**state))
    time.sleep(0.01)
