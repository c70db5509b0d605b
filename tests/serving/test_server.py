"""`serve`, with openpi's own client where that is installed, and with clients that get it wrong."""

import dataclasses
import socket
import threading
from contextlib import closing, contextmanager, nullcontext
from http.client import HTTPConnection

import numpy as np
import pytest
import torch
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

import robotstack as rs
from robotstack.core.chunks import CommittedObservation
from robotstack.methods.flow.policy import Flow
from robotstack.policies import jpeg
from robotstack.policies.checkpoint import save_checkpoint
from robotstack.policies.runs import Progress, find_checkpoint
from robotstack.serving import server
from robotstack.serving.client import RemotePolicy, find_server
from robotstack.serving.protocol import KEY_FOR_VARIABLE, KEY_VARIABLE, MAX_MESSAGE_BYTES, pack, unpack
from robotstack.serving.server import serving
from robotstack.testing.policy import INFO, random_observation
from tests.commands import refusal
from tests.data.recordings import SPEC
from tests.policies.test_flow import make_flow
from tests.policies.tiny import make_policy

SEEN = random_observation()
REQUEST = {"state": SEEN.qpos, "images": SEEN.images, "seed": 3}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    policy = make_flow(dataclasses.replace(INFO, spec=SPEC))
    policy.reference_frames = SEEN.images
    save_checkpoint(folder := tmp_path_factory.mktemp("served") / "run", policy, Progress(5))
    return folder


@pytest.fixture(scope="module")
def address(run):
    with serving(run, port=0) as address:
        yield address


@pytest.fixture(scope="module")
def expected(run):
    return rs.load_policy(run).predict(SEEN, seed=3)


def port_of(address):
    return int(address.rpartition(":")[2])


def test_an_array_is_packed_as_openpi_packs_it():
    known = "84c40b5f5f6e6461727261795f5fc3c40464617461c4040000803fc4056474797065a33c6634c40573686170659101"
    assert pack({"a": np.float32([1])}).hex() == f"81a161{known}"


def test_openpis_client_gets_the_actions_of_the_run(address, expected):
    clients = pytest.importorskip("openpi_client.websocket_client_policy")
    from openpi_client.action_chunk_broker import ActionChunkBroker

    client = clients.WebsocketClientPolicy("127.0.0.1", port_of(address))
    assert client.get_server_metadata()["spec"]["name"] == SPEC.name
    np.testing.assert_array_equal(client.infer(REQUEST | {"prompt": "Reach"})["actions"], expected)
    channels_first = {name: image.transpose(2, 0, 1) for name, image in SEEN.images.items()}
    broker = ActionChunkBroker(client, 2)
    for row in expected[:2]:
        reply = broker.infer(REQUEST | {"images": channels_first, "seed": np.int64(3)})
        np.testing.assert_array_equal(reply["actions"], row)
    assert set(reply["server_timing"]) == {"infer_ms", "prev_total_ms"}
    with pytest.raises(RuntimeError, match="no image from top"):
        client.infer(REQUEST | {"images": {"cam_high": SEEN.images["top"]}})


def test_our_client_gets_the_runs_description_and_its_real_time_chunking(address, run):
    found, local = find_server(address), rs.load_policy(run)
    assert found.info == local.info and found.fingerprint() == find_checkpoint(run).fingerprint()
    np.testing.assert_equal(found.reference_frames(), SEEN.images)
    seen = CommittedObservation(**vars(SEEN), committed=np.ones((2, 14)))
    with closing(RemotePolicy(found)) as remote:
        np.testing.assert_array_equal(remote.predict(seen, seed=1), local.predict(seen, seed=1))
    with pytest.raises(rs.RobotstackError, match="a sentence as --task"):
        find_server(f"{address}?prompt=Reach")
    with pytest.raises(rs.RobotstackError, match=f"at {address} does not fit test/reach: the policy has"):
        found.on(SPEC)


def test_on_a_gpu_a_frame_is_prepared_once_and_only_an_evaluations_batch_is_padded(tmp_path, monkeypatch):
    policy = make_policy("act")
    policy.set_transforms([jpeg.JpegMatching(jpeg.Jpeg(), policy), *policy.transform_list])
    save_checkpoint(tmp_path / "run", policy, Progress())
    expected, empty, compress, forward = (
        policy.predict(SEEN),
        torch.empty,
        jpeg.as_stored,
        type(policy).forward,
    )
    compressed, rows = [], []
    monkeypatch.setattr("robotstack.policies.checkpoint.load_policy", lambda *_, **__: policy)
    with serving(tmp_path / "run", port=0) as address, closing(RemotePolicy(find_server(address))) as remote:
        # The CPU takes a GPU's path, less the pinned memory and the GPU's random numbers.
        monkeypatch.setattr(policy.accelerator, "on_gpu", True)
        monkeypatch.setattr(policy.accelerator, "seeded", nullcontext)
        monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **rest: empty(*size, **rest))
        monkeypatch.setattr(jpeg, "as_stored", lambda *given: compressed.append(given) or compress(*given))
        monkeypatch.setattr(
            type(policy),
            "forward",
            lambda self, batch: rows.append(len(batch["qpos"])) or forward(self, batch),
        )
        for seed in (3, None):
            np.testing.assert_allclose(remote.predict(SEEN, seed=seed), expected, atol=1e-5)
    assert rows == [8, 1] and len(compressed) == 2 * len(INFO.cameras)
    chunks = policy.predict_batch([random_observation(1)] * 9 + [SEEN])
    assert len(chunks) == 10 and rows[2:] == [8, 8]
    np.testing.assert_allclose(chunks[9], expected, atol=1e-5)


def array(**changes):
    return {b"__ndarray__": True, b"data": bytes(112), b"dtype": "<f8", b"shape": [14]} | {
        name.encode(): value for name, value in changes.items()
    }


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (b"\xc1garbage", "not binary msgpack"),
        ("text", "not binary msgpack"),
        (b"\x93\x01\x02\x03", "not a map"),
        (REQUEST | {"state": array(dtype="|O")}, "numeric arrays"),
        (REQUEST | {"state": array(shape=[10**12])}, "numeric arrays"),
        (REQUEST | {"state": "joints"}, "state must be an array"),
        (REQUEST | {"state": np.full(14, np.nan)}, "NaN"),
        (REQUEST | {"state": np.zeros(7)}, "14 numbers"),
        (REQUEST | {"images": [1]}, "images must map"),
        (REQUEST | {"images": SEEN.images | {"top": np.zeros((3, 224, 224), np.uint8)}}, "(48, 64, 3)"),
        (
            REQUEST | {"images": {"cam_high": np.zeros((3, 224, 224), np.uint8)}},
            "ALOHA programs send them, and this policy did not learn from such frames. Send top at 48",
        ),
        (REQUEST | {"seed": -1}, "seed"),
        (REQUEST | {"committed": np.zeros(3)}, "steps x 14"),
        ({"images": SEEN.images}, "under the key state"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_and_the_others_are_still_served(address, expected, frame, message):
    with connect(address, proxy=None) as good, connect(address, proxy=None) as bad:
        good.recv(), bad.recv()
        bad.send(pack(frame) if isinstance(frame, dict) else frame)
        assert message in bad.recv()
        with pytest.raises(ConnectionClosed, match="1011"):
            bad.recv()
        good.send(pack(REQUEST))
        np.testing.assert_array_equal(unpack(good.recv())["actions"], expected)


def test_a_request_past_the_limit_is_refused(address):
    with connect(address, proxy=None) as client, pytest.raises(ConnectionClosed):
        client.recv()
        client.send(pack(REQUEST | {"extra": bytes(MAX_MESSAGE_BYTES)}))
        client.recv()
    assert find_server(address)


def test_a_fault_in_the_policy_tells_the_client_nothing_about_the_server(address, monkeypatch, capsys):
    monkeypatch.setattr(Flow, "forward", lambda *_: {}["/home/secret"])
    with pytest.raises(rs.RobotstackError, match="The prediction failed") as raised:
        RemotePolicy(find_server(address)).predict(SEEN)
    assert "secret" not in str(raised.value) and "secret" in capsys.readouterr().err


def test_a_key_is_checked_and_a_web_page_is_refused(run, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "right")
    with serving(run, port=0) as address, closing(HTTPConnection("127.0.0.1", port_of(address))) as http:
        with pytest.raises(rs.RobotstackError, match=f"set {KEY_FOR_VARIABLE}={address}$"):
            find_server(address)
        monkeypatch.setenv(KEY_FOR_VARIABLE, address)
        assert find_server(address)
        headers = {"Authorization": "Api-Key right"}
        with connect(address, additional_headers=headers, proxy=None) as client:
            assert client.recv()
        with pytest.raises(InvalidStatus, match="403"):
            connect(address, additional_headers=headers, origin="http://127.0.0.1", proxy=None).__enter__()
        for key, message in [("wrong", f"refused the key. Set {KEY_VARIABLE}"), ("", "asks for a key")]:
            monkeypatch.setenv(KEY_VARIABLE, key)
            with pytest.raises(rs.RobotstackError, match=message):
                find_server(address)
        http.request("GET", "/healthz")
        assert http.getresponse().read() == b"OK\n"


@contextmanager
def listening_for_keys(keys, redirect=None):
    """A server that asks for no key, and notes each one that it gets."""

    def note(client, request):
        keys.append(request.headers.get("Authorization"))
        if not redirect:
            return None
        response = client.respond(307, "")
        response.headers["Location"] = redirect
        return response

    with serve(lambda client: client.send(pack({})), "127.0.0.1", 0, process_request=note) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{listener.socket.getsockname()[1]}"


def test_a_key_goes_only_to_the_host_and_port_that_it_was_set_for(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "dummy")
    with listening_for_keys(keys := []) as own, listening_for_keys(keys, redirect=own) as other:
        for bound, sent in [
            ("", None),
            (other, None),
            (own[:-1], None),
            (own.replace("127.0.0.1", "localhost"), None),
            (f"{own}/", "Api-Key dummy"),
            (f"{other}, {own}?prompt=Reach", "Api-Key dummy"),
        ]:
            monkeypatch.setenv(KEY_FOR_VARIABLE, bound)
            find_server(f"{own}?prompt=Fold")
            assert keys.pop() == sent
        monkeypatch.setenv(KEY_FOR_VARIABLE, other)
        with pytest.raises(rs.RobotstackError, match="No policy server answers"):
            find_server(other)
        monkeypatch.setenv(KEY_FOR_VARIABLE, "dummy")
        with pytest.raises(rs.RobotstackError, match="Give ws://HOST:PORT") as raised:
            find_server(own)
    assert keys == ["Api-Key dummy"] and "dummy" not in str(raised.value)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "robot.invalid"])
def test_any_address_but_loopback_needs_a_key(run, host, monkeypatch, capsys):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    monkeypatch.setattr(server, "_listen", lambda *_: pytest.fail("It would have listened."))
    assert "needs a key" in refusal(capsys, "serve", run, "--host", host)


def test_a_port_in_use_is_named(run, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in refusal(capsys, "serve", run, "--port", taken.getsockname()[1])
