import json

import numpy as np

from robotstack.core.clock import SystemClock
from robotstack.hardware.config import CameraConfig
from robotstack.hardware.virtual import camera


def test_a_noisy_virtual_camera_gives_each_frame_of_a_still_scene_its_own_noise(tmp_path):
    np.zeros(1, camera.SHARED).tofile(tmp_path / camera.POSE_FILE)
    rendering = {"rendered": True, "shifts": ["sensor_noise"], "kit": "aloha1"}
    (tmp_path / camera.RENDERING_FILE).write_text(json.dumps(rendering))
    config = CameraConfig("virtual", device=str(tmp_path), serial="top", size=(48, 64), fps=100)
    source = camera.VirtualCamera(config, SystemClock())
    first, second = (source.read().image.astype(float) for _ in range(2))
    source.close()
    table = np.s_[8:16, 20:44]
    assert 5 < (second - first)[table].std() / np.sqrt(2) < 7  # the shift's 6 grey levels
