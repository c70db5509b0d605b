"""Files that are not what they should be, on the disk and from a server of our own."""

import errno
import hashlib
import http.server
import io
import os
import threading
from functools import partial

import huggingface_hub
import pytest
import timm
import torch

from robotstack import RobotstackError, make_encoder
from robotstack.encoders import download
from robotstack.encoders.catalogue import Source
from robotstack.encoders.download import fetch
from tests.commands import run

PAGE = b"<!DOCTYPE html><html>Sign in to download</html>"


def saved(content):
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def state(architecture):
    return timm.create_model(architecture).state_dict()


WEIGHTS = saved({"weight": torch.ones(1000)})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: saved(state("resnet18"))[:-1000], "truncated"),
        (lambda: PAGE, "web page"),
        (lambda: b"", "empty"),
        (lambda: saved(state("resnet34")), "also has layer1.2"),
        (lambda: saved(state("test_vit")), "does not fit the architecture"),
        (
            lambda: saved({k: v for k, v in state("resnet18").items() if "4.1.conv2" not in k}),
            "lacks layer4.1.conv2",
        ),
        (lambda: saved(state("resnet18") | {"bn1.bias": torch.full((64,), torch.nan)}), "NaN"),
    ],
)
def test_a_wrong_file_is_named_with_its_fault(content, message, tmp_path):
    (tmp_path / "weights.pth").write_bytes(content())
    with pytest.raises(RobotstackError, match=f"weights.pth.*{message}"):
        make_encoder("resnet18", weights=tmp_path / "weights.pth")


def test_a_file_that_names_code_is_not_run(tmp_path):
    class Hook:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": state("test_resnet"), "hook": Hook()}, tmp_path / "weights.pth")
    with pytest.raises(RobotstackError, match="nothing in it was run"):
        make_encoder("timm:test_resnet", weights=tmp_path / "weights.pth")
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Serves `server.body`, and claims the length of WEIGHTS if the body is a part of them."""
    monkeypatch.setenv("ROBOTSTACK_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header(
                "Content-Length", len(WEIGHTS if WEIGHTS.startswith(served.body) else served.body)
            )
            self.end_headers()
            self.wfile.write(served.body)

        def do_HEAD(self):
            served.asked.append((self.path, self.headers["User-Agent"]))
            self.send_error(served.status)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.url = f"http://127.0.0.1:{served.server_port}/model.pth"
        served.status, served.asked = 403, []
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def test_a_download_is_checked_and_made_once(server):
    server.body = WEIGHTS
    source = Source(url=server.url, checksum=f"md5:{hashlib.md5(WEIGHTS).hexdigest()[:8]}")
    assert fetch("mine", source).read_bytes() == WEIGHTS
    server.body = PAGE
    assert fetch("mine", source).read_bytes() == WEIGHTS


@pytest.mark.parametrize(
    ("body", "message"), [(WEIGHTS[:2000], "truncated"), (PAGE, "web page"), (WEIGHTS, "not the published")]
)
def test_a_bad_download_says_where_to_put_the_file_and_leaves_none(server, body, message, tmp_path):
    server.body = body
    with pytest.raises(RobotstackError, match=f"{server.url}.*{message}.*{tmp_path}/weights/mine/model.pth"):
        fetch("mine", Source(url=server.url, checksum="md5:00000000"))
    assert not list(tmp_path.rglob("*model.pth*"))


@pytest.fixture
def hub(server, monkeypatch, tmp_path):
    """The server as the hub, for a client that was imported with its telemetry on."""
    endpoint = f"http://127.0.0.1:{server.server_port}"
    ours = partial(huggingface_hub.hf_hub_download, cache_dir=tmp_path, token=False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", ours)
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    return server


@pytest.mark.parametrize(
    ("status", "message", "files_tried"),
    [
        (403, "403 Forbidden.*allows this repository", 1),
        (404, "404 Not Found.*mirror.*has this repository", 2),
    ],
)
def test_a_hub_that_refuses_is_not_called_out_of_reach(hub, status, message, files_tried):
    hub.status = status
    with pytest.raises(RobotstackError, match=f"the hub answered {message}"):
        fetch("mine", Source(repo="lab/private", files=("model.safetensors", "pytorch_model.bin")))
    assert len({path for path, _ in hub.asked}) == files_tried


def test_a_download_tells_the_hub_nothing_of_this_machine_and_leaves_the_callers_setting(hub):
    with pytest.raises(RobotstackError):
        fetch("mine", Source(repo="lab/private"))
    assert hub.asked and not any("torch/" in agent or "agent/" in agent for _, agent in hub.asked)
    assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY is False


def test_a_full_disk_is_not_blamed_on_the_network(server, monkeypatch, tmp_path):
    def fill(url, path):
        path.write_bytes(WEIGHTS[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(download, "_stream", fill)
    with pytest.raises(RobotstackError, match="The disk has no room"):
        fetch("mine", Source(url=server.url))
    assert not list(tmp_path.rglob("*model.pth*"))


def test_with_no_network_the_message_names_the_url_and_the_place(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "ROBOTSTACK_CACHE": str(tmp_path)}
    message = run("encoder", "check", "resnet18", status=2, env=offline).stderr
    assert "timm/resnet18.a1_in1k/resolve/main" in message and f"{tmp_path}/weights/resnet18" in message
