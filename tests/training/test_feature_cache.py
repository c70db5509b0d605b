import cv2
import h5py
import numpy as np
import pytest
import simplejpeg
import torch
from scipy.ndimage import gaussian_filter

import robotstack as rs
from robotstack.encoders.cache import cached_features
from robotstack.encoders.factory import make_encoder
from robotstack.testing.policy import random_observation
from tests.data import aloha_files
from tests.policies.tiny import RESNET
from tests.training.runs import metrics, train_act


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROBOTSTACK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def encode_folder(folder, feature="tokens", seed=0, protocol=None, limit_gb=1):
    """How many frames had to be encoded, once every cached feature is shown to be right."""
    torch.manual_seed(seed)
    encoder, dataset, counted = make_encoder(RESNET, protocol=protocol), rs.open_dataset(folder), []

    def encode(frames):
        counted.extend(frames)
        return getattr(encoder, feature)(torch.from_numpy(frames)).numpy()

    cached = cached_features(encoder, feature, dataset, ["top"], encode, "cpu32", limit_gb)
    count = len(counted)
    for episode, (entry,) in zip(dataset, cached, strict=True) if cached else ():
        direct = encode(episode.image("top", 9)[None])[0]
        np.testing.assert_allclose(entry.read(9), direct, rtol=1e-3, atol=1e-3)
    return count


def test_a_frame_is_encoded_again_only_if_its_features_would_differ(tmp_path):
    folder = aloha_files.write_folder(tmp_path / "data", "act_sim", 2)
    assert encode_folder(folder) == 24
    assert encode_folder(folder.rename(tmp_path / "moved")) == 0
    folder = tmp_path / "moved"
    assert [
        encode_folder(folder, **change) for change in ({"seed": 1}, {"protocol": "hu"}, {"feature": "pooled"})
    ] == [24] * 3
    with h5py.File(folder / "episode_1.hdf5", "r+") as file:
        file["observations/images/top"][9] = 255
    assert encode_folder(folder) == 12


def test_a_truncated_entry_is_made_again(tmp_path, cache):
    folder = aloha_files.write_folder(tmp_path / "data", "act_sim", 1)
    encode_folder(folder)
    (entry,) = (path for path in cache.rglob("*") if path.is_file())
    entry.write_bytes(entry.read_bytes()[:100])
    assert encode_folder(folder) == 12


def test_past_the_limit_it_says_so_and_learns_the_same(data, tmp_path, cache, capsys):
    direct = train_act(data, tmp_path / "direct", cache_gb=1e-9)
    assert "on the fly" in capsys.readouterr().err and not (cache / "features").exists()
    cached = train_act(data, tmp_path / "cached")
    assert metrics(cached)[-1]["loss"] == pytest.approx(metrics(direct)[-1]["loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "compresses"), [({}, True), ({"finetune": True}, False), ({"match_jpeg": False}, False)]
)
def test_a_frozen_policy_sees_live_frames_as_it_saw_stored_ones(data, tmp_path, settings, compresses):
    policy = rs.load_policy(train_act(data, tmp_path / "run", **settings), device="cpu")
    seen = random_observation(0, policy.info)
    live = next(iter(seen.images.values()))
    stored = simplejpeg.decode_jpeg(simplejpeg.encode_jpeg(live, 90, colorsubsampling="444", fastdct=False))
    np.testing.assert_array_equal(policy.collate([seen])["images.top"][0], stored if compresses else live)
    np.testing.assert_array_equal(policy.collate([seen], live=False)["images.top"][0], live)


def test_a_policy_of_aloha_s_jpeg_files_sees_live_frames_as_its_recorder_compressed_them(tmp_path):
    data = aloha_files.write_folder(tmp_path / "data", "trossen", 1, cameras=["top"])
    policy = rs.load_policy(train_act(data, tmp_path / "run", steps=1), device="cpu")
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(48, 64, 3)), (1, 1, 0))
    live = (128 + 150 * noise).clip(0, 255).astype(np.uint8)
    recorded = cv2.imdecode(cv2.imencode(".jpg", live, [cv2.IMWRITE_JPEG_QUALITY, 50])[1], cv2.IMREAD_COLOR)
    shown = policy.preprocess(rs.Observation(np.zeros(14), {"top": live})).images["top"]
    matched, raw = (np.abs(frame.astype(int) - recorded).mean() for frame in (shown, live))
    assert matched < raw / 10
