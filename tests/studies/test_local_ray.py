"""`--ray local`, with Ray's own start-up code and no process or socket behind it."""

import os
import socket
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest

from robotstack.studies.config import Resources
from robotstack.studies.runners import RayRunner, start_local_ray

ray = pytest.importorskip("ray")
from ray._common.usage import usage_lib  # noqa: E402
from ray._private import node, ray_constants, services  # noqa: E402
from ray._private.accelerators import tpu  # noqa: E402
from ray._private.resource_and_label_spec import ResourceAndLabelSpec  # noqa: E402


@pytest.fixture
def launcher(monkeypatch):
    """Stands in for ray.init on a machine that has a TPU, and notes what Ray's code then reaches for."""
    seen = SimpleNamespace(api_servers=[], metadata=[], address=None)

    def start_api_server(*arguments, **options):
        seen.api_servers.append(arguments)
        return None, None

    def init(address, num_cpus, include_dashboard, resources=None):
        seen.usage_stats = usage_lib.usage_stats_enabled()
        seen.address = services.get_node_ip_address()
        ResourceAndLabelSpec(num_cpus=num_cpus, num_gpus=0, resources=resources).resolve(is_head=True)
        head = mock.MagicMock(_gcs_address=None, _gcs_client=None, all_processes={})
        head.get_log_file_names.return_value = None, None
        head._ray_params.include_dashboard = include_dashboard
        head.start_api_server = lambda **options: node.Node.start_api_server(head, **options)
        node.Node.start_head_processes(head)

    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "start_api_server", start_api_server)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda address: "outside")
    monkeypatch.setattr(tpu, "_get_tpu_metadata", lambda key: seen.metadata.append(key))
    monkeypatch.setattr(tpu.TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4)
    monkeypatch.setattr(socket.socket, "connect", mock.Mock(side_effect=AssertionError("a connection")))
    monkeypatch.setattr(subprocess, "Popen", mock.Mock(side_effect=FileNotFoundError("no process may start")))
    return seen


def test_the_stand_in_sees_what_ray_does_by_itself(launcher):
    ray.init("local", num_cpus=1, include_dashboard=False)
    assert launcher.api_servers and launcher.metadata and launcher.address == "outside"


def test_no_usage_statistics_no_metadata_and_only_loopback(launcher):
    stock = node.Node.start_api_server
    start_local_ray(1)
    assert launcher.api_servers == launcher.metadata == [] and launcher.address in ("127.0.0.1", "::1")
    assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0" and not launcher.usage_stats
    assert node.Node.start_api_server is stock


def test_auto_has_the_same_safeguards_when_the_environment_says_local(launcher, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 1}}])
    RayRunner(Resources(), "auto", None)
    assert launcher.api_servers == launcher.metadata == [] and launcher.address in ("127.0.0.1", "::1")
