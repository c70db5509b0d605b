"""A released run becomes an ONNX file that gives the released predictions."""

import json
from pathlib import Path

import numpy as np
import onnxruntime

from tests.commands import call

STORED = Path(__file__).with_name("83f4491")


def test_an_image_policy_is_exported_with_its_jpeg_matching(use_plugins, tmp_path):
    use_plugins(STORED / "lab.py")
    assert call("export", STORED / "bc", "--to", "onnx", "--out", tmp_path / "policy.onnx") == 0
    expected = json.loads((STORED / "predictions.json").read_text())["bc"]
    with np.load(STORED / "observations.npz") as arrays:
        qpos, frames = (
            np.stack([arrays[f"{scene}.{name}"] for scene in expected]) for name in ("qpos", "top")
        )
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (actions,) = session.run(["actions"], {"qpos": qpos.astype(np.float32), "top": frames})
    np.testing.assert_allclose(
        actions, [answer["actions"] for answer in expected.values()], rtol=0, atol=1e-4
    )
