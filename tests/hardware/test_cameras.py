"""The camera code against the real pyrealsense2 pipeline and OpenCV, which play recordings."""

import dataclasses
import time
from types import SimpleNamespace

import cv2
import numpy as np
import pyrealsense2 as sdk
import pytest

from robotstack import RobotstackError
from robotstack.core.clock import SystemClock
from robotstack.hardware.config import CameraConfig
from robotstack.hardware.frame_ring import Frame, FrameReader, FrameRing
from robotstack.hardware.realsense import RealSense
from robotstack.hardware.webcam import Webcam, connected
from tests.clocks import ManualClock

HEIGHT, WIDTH = SIZE = 48, 64
STAMPS = [1000 + 50 * number + 20 * (number > 5) for number in range(12)]  # ms, with one late frame


def picture(number):
    """Red at the top, and its own number in green."""
    image = np.zeros((*SIZE, 3), np.uint8)
    image[: HEIGHT // 2, :, 0], image[..., 1] = 200, number
    return image


def write_recording(path):
    device = sdk.software_device()
    device.register_info(sdk.camera_info.name, "D405")
    device.register_info(sdk.camera_info.serial_number, "42")
    sensor, stream, intrinsics = device.add_sensor("Stereo Module"), sdk.video_stream(), sdk.intrinsics()
    intrinsics.height, intrinsics.width = stream.height, stream.width = SIZE
    stream.type, stream.fmt, stream.fps, stream.bpp = sdk.stream.color, sdk.format.rgb8, 30, 3
    stream.index, stream.uid, stream.intrinsics = 0, 1, intrinsics
    profile = sensor.add_video_stream(stream)
    recorder = sdk.recorder(str(path), device)
    sensor.open(profile)
    sensor.start(sdk.frame_queue(100))
    for number, stamp in enumerate(STAMPS):
        frame = sdk.software_video_frame()
        frame.pixels, frame.stride, frame.bpp = picture(number), 3 * WIDTH, 3
        frame.timestamp, frame.domain, frame.frame_number = (
            stamp,
            sdk.timestamp_domain.hardware_clock,
            number + 1,
        )
        frame.profile = profile.as_video_stream_profile()
        sensor.on_video_frame(frame)
        time.sleep(0.05)
    time.sleep(0.3)
    sensor.stop()
    sensor.close()
    del recorder


def test_a_realsense_recording_comes_back_with_its_colours_and_times(tmp_path):
    write_recording(path := tmp_path / "camera.db3")
    camera = RealSense(CameraConfig("realsense", device=str(path), size=SIZE), SystemClock())
    frames = [frame for _ in range(len(STAMPS) + 1) if (frame := camera.read())]
    camera.close()
    numbers = [int(frame.image[0, 0, 1]) for frame in frames]
    assert len(frames) > len(STAMPS) / 2 and numbers == sorted(set(numbers))
    np.testing.assert_array_equal([frame.image for frame in frames], [picture(number) for number in numbers])
    np.testing.assert_allclose(
        np.diff([f.time for f in frames]) * 1e3, np.diff(np.take(STAMPS, numbers)), atol=0.01
    )
    with pytest.raises(RobotstackError, match="cannot give colour 640 wide"):
        RealSense(CameraConfig("realsense", device=str(path)), SystemClock())


def test_an_absent_realsense_is_refused_with_those_that_are_present(monkeypatch):
    monkeypatch.setattr("robotstack.hardware.realsense.connected", lambda: {"111": "", "222": ""})
    with pytest.raises(RobotstackError, match=r"serial number 333\. Present: 111, 222"):
        RealSense(CameraConfig("realsense", serial="333"), SystemClock())


def test_a_webcams_frames_are_rgb_and_its_end_is_an_error(tmp_path):
    video = cv2.VideoWriter(
        path := str(tmp_path / "camera.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 30, SIZE[::-1]
    )
    video.write(cv2.cvtColor(picture(0), cv2.COLOR_RGB2BGR))
    video.release()
    camera = Webcam(CameraConfig("webcam", device=path, size=SIZE), SystemClock())
    np.testing.assert_allclose(camera.read().image[[5, -5], 5], [(200, 0, 0), (0, 0, 0)], atol=10)
    with pytest.raises(RobotstackError, match="stopped sending"):
        camera.read()


class Sensor:
    def __init__(self, colour):
        self.colour, self.options = colour, {}

    def is_color_sensor(self):
        return self.colour

    def set_option(self, option, value):
        self.options[option.name] = value


@pytest.mark.parametrize(("colour_sensor", "exposure"), [(False, 8000), (True, 80)], ids=["D405", "D435"])
def test_a_realsense_is_reset_before_it_starts_and_then_locked(monkeypatch, colour_sensor, exposure):
    events, sensors = [], [Sensor(False), Sensor(True)] if colour_sensor else [Sensor(False)]
    device = SimpleNamespace(
        get_info=lambda key: "42",
        supports=lambda key: True,
        hardware_reset=lambda: events.append("reset"),
        query_sensors=lambda: sensors,
    )

    def start(request):
        events.append("start")
        return SimpleNamespace(get_device=lambda: device)

    monkeypatch.setattr(sdk, "context", lambda: SimpleNamespace(query_devices=lambda: [device]))
    monkeypatch.setattr(sdk, "pipeline", lambda: SimpleNamespace(start=start))
    RealSense(CameraConfig("realsense", serial="42", exposure_ms=8, white_balance=4600), ManualClock())
    assert events == ["reset", "start"]
    assert sensors[-1].options == {
        "enable_auto_exposure": 0,
        "exposure": exposure,
        "enable_auto_white_balance": 0,
        "white_balance": 4600,
    }


def test_a_webcam_is_opened_through_v4l2_and_locked_or_refused(monkeypatch):
    controls, opened = {}, []

    def set_control(control, value):
        controls[control] = min(value, 250) if control == cv2.CAP_PROP_FOCUS else value
        return True

    def capture(device, backend):
        opened.append(backend)
        return SimpleNamespace(isOpened=lambda: True, set=set_control, get=controls.get, release=list)

    monkeypatch.setattr(cv2, "VideoCapture", capture)
    config = CameraConfig("webcam", device="/dev/null", fps=60, exposure_ms=8, white_balance=4600, focus=35)
    Webcam(config, ManualClock())
    names = ["FPS", "AUTOFOCUS", "FOCUS", "AUTO_EXPOSURE", "EXPOSURE", "AUTO_WB", "WB_TEMPERATURE"]
    assert [controls[getattr(cv2, f"CAP_PROP_{name}")] for name in names] == [60, 0, 35, 1, 80, 0, 4600]
    assert opened == [cv2.CAP_V4L2]
    with pytest.raises(RobotstackError, match="does not take this focus"):
        Webcam(dataclasses.replace(config, focus=900), ManualClock())


def test_identical_webcams_are_named_by_their_ports_and_realsenses_left_out(tmp_path):
    links = {f"by-path/pci-0-usb-0:{port}:1.0-video-index0": 2 * port for port in range(3)}
    links |= {"by-id/usb-C270-video-index0": 2, "by-path/pci-0-usbv2-0:0:1.0-video-index0": 0}
    for name, node in links.items():
        (link := tmp_path / "dev/v4l" / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(f"../../video{node}")
    (label := tmp_path / "sys/class/video4linux/video4/name").parent.mkdir(parents=True)
    label.write_text("Intel(R) RealSense(TM) Depth Ca")
    assert [link.name for link in connected(tmp_path / "dev")] == [
        f"pci-0-usb-0:{port}:1.0-video-index0" for port in range(2)
    ]


def test_a_reader_that_falls_behind_counts_what_it_missed():
    ring = FrameRing.create(SIZE, slots=4)
    reader = FrameReader(ring.handle)
    for number in range(10):
        ring.write(Frame(picture(number), number))
    assert [frame.image[0, 0, 1] for frame in iter(reader.read, None)] == [7, 8, 9] and reader.missed == 7
    ring.close()
