"""A hardened run, as `load_policy` gives it."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import pytest
import torch

import robotstack as rs
from robotstack.core.messages import RobotstackError
from robotstack.data.images import as_stored
from robotstack.policies import info
from robotstack.policies.runs import find_checkpoint
from robotstack.policies.tensors import read_tensors
from robotstack.policies.transform_catalogue import cautions
from robotstack.runtime.predictor import ProcessPredictor, load_predict
from robotstack.serving.client import RemotePolicy, find_server
from robotstack.serving.export import onnx_inputs
from robotstack.serving.server import serving
from robotstack.training.hardening.alarms import Doubt
from tests.commands import call
from tests.hardening import scenes
from tests.training.runs import weights

COVERED = np.zeros((*scenes.SIZE, 3), np.uint8)
WARNING = "The camera top is covered"


def seen(image, row=0):
    return rs.Observation(qpos=scenes.pose(row), images={"top": image})


def shown_by(run, image, row=0):
    return rs.load_policy(run).preprocess(seen(image, row)).images["top"]


def changed(seed, row=0):
    image = scenes.frame(seed, row, table=scenes.stripes())
    image[8:16, 12:22] = (40, 200, 60)
    return scenes.slid(image, 2, -3)


def with_block(place, colour=scenes.RED, row=0):
    image = scenes.frame(0, row, block=False)
    image[place] = colour
    return image


def distance(one, other):
    return np.abs(one.astype(float) - other).mean()


@pytest.mark.parametrize(("seed", "row"), [(100, 0), (101, 0), (102, 2), (103, 5)])
def test_another_table_clutter_and_a_nudge_become_the_known_scene(hardened, seed, row):
    shown, wanted = (
        shown_by(hardened, changed(seed, row), row),
        scenes.frame(seed, row),
    )
    assert distance(shown, wanted) < distance(changed(seed, row), wanted) / 10
    assert distance(shown[scenes.block_place(seed)], scenes.RED) < 30


@pytest.mark.parametrize("colour", [(40, 200, 60), (55, 58, 62)], ids=["vivid", "as dull as a shadow"])
def test_clutter_alone_is_painted_over_and_the_rest_keeps_its_pixels(hardened, colour):
    wanted = scenes.frame(100, 2)
    cluttered = wanted.copy()
    cluttered[8:16, 12:22] = colour
    shown = shown_by(hardened, cluttered, 2)
    wanted = as_stored(wanted)
    assert distance(shown[8:16, 12:22], wanted[8:16, 12:22]) < 3
    assert np.array_equal(shown[:, 28:], wanted[:, 28:])


def test_at_the_start_no_more_objects_are_shown_than_the_demonstrations_had(hardened):
    image = scenes.frame(0, table=scenes.stripes(), block=False)
    places = np.s_[12:17, 32:37], np.s_[28:33, 42:47]
    for place in places:
        image[place] = scenes.RED
    shown = shown_by(hardened, image, 0)
    assert sorted(distance(shown[place], scenes.RED) < 30 for place in places) == [False, True]


@pytest.mark.parametrize("row", [0, 5])
@pytest.mark.parametrize("colour", [(40, 80, 230), (60, 200, 60)])
def test_an_object_of_another_colour_is_shown_in_the_known_one(hardened, row, colour):
    place = np.s_[20:25, 38:43]
    assert distance(shown_by(hardened, with_block(place, colour, row), row)[place], scenes.RED) < 30


def test_beside_the_object_one_of_another_colour_is_clutter(hardened):
    image = with_block(np.s_[12:17, 32:37])
    image[28:33, 42:47] = (40, 80, 230)
    assert distance(shown_by(hardened, image)[28:33, 42:47], 90) < 15


@pytest.mark.parametrize("seed", range(4))
def test_an_object_in_a_place_where_none_has_been_is_never_painted_over(hardened, seed):
    top, left = np.random.default_rng(seed).integers((8, 10), (12, 22))
    image = with_block(np.s_[top : top + 5, left : left + 5], row=5)
    image[32:40, 42:52] = (40, 200, 60)
    shown = shown_by(hardened, image, 5)
    assert distance(shown[top : top + 5, left : left + 5], scenes.RED) < 15
    assert distance(shown[32:40, 42:52], 90) < 5


def test_an_arm_that_reaches_in_raises_an_alarm_and_clutter_in_its_place_does_not(hardened):
    policy = rs.load_policy(hardened)
    for place, doubts in ((np.s_[28:, 36:40], {"top": Doubt.INTRUDER}), (np.s_[28:35, 35:42], {})):
        image = with_block(np.s_[12:17, 40:45], row=2)
        image[place] = (200, 150, 120)
        policy.preprocess(seen(image, 2))
        assert policy.scene_filter.doubts == doubts


def test_predict_takes_raw_frames(hardened, plain):
    robust, original = rs.load_policy(hardened), rs.load_policy(plain)
    wanted = original.predict(seen(scenes.frame(100)))
    assert (
        distance(robust.predict(seen(changed(100))), wanted)
        < distance(original.predict(seen(changed(100))), wanted) / 3
    )


def test_in_the_known_scene_it_acts_exactly_as_the_plain_run(hardened, plain):
    observation = seen(scenes.frame(100, 2), 2)
    assert np.array_equal(
        rs.load_policy(hardened).predict(observation), rs.load_policy(plain).predict(observation)
    )
    assert all(tensor.equal(weights(plain)[name]) for name, tensor in weights(hardened).items())
    assert find_checkpoint(hardened).fingerprint() != find_checkpoint(plain).fingerprint()


@pytest.mark.parametrize(
    ("image", "doubt", "words"),
    [
        (scenes.slid(scenes.frame(100), 3, 14), Doubt.MOVED, "top has moved too far"),
        (COVERED, Doubt.COVERED, "top is covered"),
        (scenes.frame(100, block=False), Doubt.LOST, "top shows no object"),
        (with_block(np.s_[8:13, 10:15]), Doubt.LOST, "top shows no object"),
    ],
)
def test_out_of_its_depth_it_warns_once_and_invents_nothing(hardened, plain, capsys, image, doubt, words):
    policy = rs.load_policy(hardened)
    chunks = [policy.predict(seen(image)) for _ in range(3)]
    assert capsys.readouterr().err.count(words) == 1
    assert policy.scene_filter.doubts == {"top": doubt}
    assert np.array_equal(chunks[2], rs.load_policy(plain).predict(seen(image)))
    policy.predict(seen(scenes.frame(100)))
    assert policy.scene_filter.doubts == {}


def test_a_warning_is_repeated_after_its_period(hardened, capsys, monkeypatch):
    monkeypatch.setattr(info, "WARNING_PERIOD", 0.0)
    policy = rs.load_policy(hardened)
    for _ in range(2):
        policy.predict(seen(scenes.frame(100, block=False)))
    assert capsys.readouterr().err.count("warning:") == 2


@pytest.mark.parametrize("served", [False, True])
def test_an_alarm_reaches_the_robot_with_its_own_chunk_and_a_warm_up_warns_nobody(hardened, capfd, served):
    with ExitStack() as stack:
        source = find_checkpoint(hardened).folder
        if served:
            source = find_server(stack.enter_context(serving(hardened, port=0)))
        load = partial(load_predict, source, "cpu", real_time=True)
        predictor = stack.enter_context(closing(ProcessPredictor(load, 14, None)))
        predictor.warm_up(seen(COVERED))
        assert "warning" not in capfd.readouterr().err
        raised = []
        for step, image in enumerate([scenes.frame(100), COVERED, COVERED, scenes.frame(100)]):
            predictor.submit(step, seen(image))
            raised.append(predictor.poll().alarms)
    sentence = f"The camera top {Doubt.COVERED.value}."
    assert raised == [(), (sentence,), (sentence,), ()]
    assert capfd.readouterr().err.count(WARNING) == 1 + served  # the server's terminal shows it too


def test_a_client_is_warned_though_the_server_has_warned_already(hardened, capsys):
    with serving(hardened, port=0) as address:
        for warnings in (2, 1):
            with closing(RemotePolicy(find_server(address))) as remote:
                remote.predict(remote.info.blank_observation())
                assert "warning" not in capsys.readouterr().err
                assert remote.predict(seen(COVERED)).shape[1] == 14
            assert capsys.readouterr().err.count(WARNING) == warnings


def test_a_run_and_its_server_say_whether_it_is_hardened(hardened, plain):
    for run, expected in [(hardened, True), (plain, False)]:
        with serving(run, port=0) as address:
            assert find_checkpoint(run).transforms == find_server(address).transforms
            assert ("hide people" in "".join(cautions(find_server(address).transforms))) is expected


def test_a_checkpoint_without_its_filter_is_refused(hardened, tmp_path):
    copy = shutil.copytree(find_checkpoint(hardened).folder, tmp_path / "copy")
    assert rs.load_policy(copy).scene_filter.config.cameras == ("top",)
    (copy / "scene_filter.safetensors").unlink()
    with pytest.raises(RobotstackError, match=r"scene_filter\.safetensors is missing"):
        rs.load_policy(copy)


def test_a_filtered_frame_s_features_pass_through_its_corrector(hardened, plain):
    """The corrector's arithmetic is repeated here, from its stored weights."""
    robust, original = rs.load_policy(hardened), rs.load_policy(plain)
    batch = original.collate([seen(shown_by(hardened, changed(100)))], live=False)
    stored = read_tensors(find_checkpoint(hardened).folder / "scene_filter.safetensors")
    with torch.no_grad():
        (features,) = original.see(batch)
        scaled = (features - stored["1.mean"]) / stored["1.spread"]
        hidden = torch.nn.functional.gelu(scaled @ stored["1.hidden.0.weight"].T + stored["1.hidden.0.bias"])
        change = stored["1.spread"] * (hidden @ stored["1.change.weight"].T + stored["1.change.bias"])
        plain_chunk, expected = (
            original.robot_actions(batch | {"encoded.top": own})[0].numpy()
            for own in (features, features + change)
        )
    np.testing.assert_allclose(robust.predict(seen(changed(100))), expected, atol=1e-6)
    assert np.abs(expected - plain_chunk).max() > 1e-4


WITHOUT_TORCH = """
import json, sys
sys.modules.update(torch=None, robotstack=None, onnx=None)
import numpy, onnxruntime
session = onnxruntime.InferenceSession("policy.onnx")
actions, alarms = session.run(["actions", "alarms"], dict(numpy.load("inputs.npz")))
sentences = numpy.array(json.loads(session.get_modelmeta().custom_metadata_map["alarms"]))
print(json.dumps([actions.tolist(), [sentences[raised].tolist() for raised in alarms]]))
"""


@pytest.mark.slow
def test_the_exported_file_filters_and_raises_alarms_without_torch(hardened, tmp_path):
    reaching = scenes.frame(100, 2)
    reaching[28:, 36:40] = (200, 150, 120)
    blue, missing = with_block(np.s_[20:25, 38:43], (40, 80, 230)), scenes.frame(100, block=False)
    observations = [seen(image) for image in (scenes.frame(100), changed(100), blue, missing, COVERED)]
    observations += [seen(changed(102, 2), 2), seen(reaching, 2)]
    assert call("export", hardened, "--out", tmp_path / "policy.onnx") == 0
    policy = rs.load_policy(hardened)
    np.savez(tmp_path / "inputs.npz", **onnx_inputs(policy, observations))
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path)
    actions, alarms = json.loads(output)
    assert [len(raised) for raised in alarms] == [0, 0, 0, 1, 1, 0, 1]
    for observation, chunk, raised in zip(observations, actions, alarms, strict=True):
        np.testing.assert_allclose(chunk, policy.predict(observation), atol=2e-4)
        assert tuple(raised) == policy.alarms


@pytest.mark.parametrize("row", [0, 5])
def test_on_another_table_a_print_in_the_object_s_colour_goes_and_the_object_stays(hardened, row):
    image, block, box = (
        scenes.frame(0, row, scenes.stripes(), block=False),
        np.s_[28:33, 32:37],
        np.s_[12:18, 42:48],
    )
    image[block], image[box] = scenes.RED, (225, 70, 70)
    shown = shown_by(hardened, image, row)
    assert distance(shown[block], scenes.RED) < 15
    assert distance(shown[box], scenes.empty()[box]) < 10
