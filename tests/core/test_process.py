import signal

import pytest

from robotstack.core.messages import RobotstackError
from robotstack.core.process import Child
from tests.core import children


def test_a_child_starts_clean_ignores_ctrl_c_and_ends_when_hung_up_on():
    with Child("echo", children.echo, "hello", env={"MARK": "1"}) as child:
        assert child.receive() == ("hello", "1", False)
        assert not child.ready()
        child.process.send_signal(signal.SIGINT)
        child.send(bytes(3_000_000))
        assert child.receive() == bytes(3_000_000)
        child.close(grace=60)
    assert child.process.returncode == 0


def test_a_users_error_arrives_as_it_is_even_through_a_broken_pipe():
    with Child("camera", children.fail, True) as child:
        child.process.wait()
        with pytest.raises(RobotstackError, match=r"^Plug it in\.$"):
            child.send("anything")


def test_a_bug_arrives_with_its_traceback():
    with (
        Child("camera", children.fail, False) as child,
        pytest.raises(RuntimeError, match=r"(?s)in fail.*Zero"),
    ):
        child.receive()


def test_a_killed_child_is_reported():
    with Child("camera", children.hang) as child:
        child.process.kill()
        with pytest.raises(RobotstackError, match="camera process died with status -9"):
            child.receive()


def test_a_stuck_child_is_killed_on_closing():
    child = Child("camera", children.hang)
    child.close(grace=0.05)
    assert child.process.returncode == -signal.SIGKILL
