"""This module reads a RealSense's colour stream, from a camera by serial number or from a recording."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from robotstack.core.clock import Clock
from robotstack.core.messages import RobotstackError, require_extra
from robotstack.hardware.config import CameraConfig
from robotstack.hardware.frame_ring import Frame

_RESET_SECONDS, _BACK_WITHIN = 2.0, 20.0  # for a camera to leave the USB after a reset, and to return
_MAX_LATENCY = 0.1
"""Seconds from exposure to arrival beyond which a camera's idea of the host's time is not believed."""
_DRIFT = 1e-4
"""The most by which a camera's clock is taken to run slower than the host's."""


def connected() -> dict[str, str]:
    """Describe each RealSense that is plugged in, by serial number."""
    rs = _sdk()
    devices, found = rs.context().query_devices(), {}
    for index in range(len(devices)):
        with suppress(RuntimeError):  # it is leaving the USB, perhaps for a reset
            device = devices[index]
            found[device.get_info(rs.camera_info.serial_number)] = _describe(device)
    return found


class RealSense:
    def __init__(self, config: CameraConfig, clock: Clock) -> None:
        self._rs = rs = _sdk()
        self._clock, self._live = clock, config.serial is not None
        self._offset = float("inf")
        self._last_stamp = -float("inf")
        request = rs.config()
        if self._live:
            present = connected()  # first, since starting an absent camera blocks for 15 s
            if config.serial not in present:
                raise RobotstackError(
                    f"No RealSense has the serial number {config.serial}. Present: "
                    f"{', '.join(present) or 'none'}. Plug it in, or correct the serial in the rig file."
                )
            # As in Trossen's launch file: a D405 that was not closed properly often sends no frames.
            _find(str(config.serial), clock).hardware_reset()
            clock.sleep(_RESET_SECONDS)
            _find(str(config.serial), clock)
            request.enable_device(config.serial)
        elif Path(str(config.device)).is_file():
            request.enable_device_from_file(config.device, False)
        else:
            raise RobotstackError(f"The recording {config.device} does not exist. Correct the device.")
        height, width = config.size
        request.enable_stream(rs.stream.color, width, height, rs.format.rgb8, config.fps)
        self._pipeline = rs.pipeline()
        try:
            device = self._pipeline.start(request).get_device()
        except RuntimeError as error:
            raise RobotstackError(
                f"It cannot give colour {width} wide and {height} high at {config.fps} fps ({error}). "
                "Choose a size and a rate that it has, use a USB 3 port, and close programs that use it."
            ) from error
        self.description = _describe(device)
        if config.exposure_ms is not None or config.white_balance is not None:
            self._lock(device, config)

    def read(self) -> Frame | None:
        try:
            arrived, frames = self._pipeline.try_wait_for_frames(500)  # ms
        except RuntimeError as error:
            raise RobotstackError(f"It was unplugged ({error}). Plug it in again.") from error
        if not arrived or not (colour := frames.get_color_frame()):
            return None
        stamp = colour.get_timestamp() / 1000
        if stamp == self._last_stamp:
            return None
        on_host_clock = colour.get_frame_timestamp_domain() != self._rs.timestamp_domain.hardware_clock
        captured = self._capture_time(stamp, on_host_clock)
        return Frame(np.array(colour.get_data()), captured)

    def close(self) -> None:
        with suppress(RuntimeError):  # it has stopped by itself if it was unplugged
            self._pipeline.stop()

    def _lock(self, device: Any, config: CameraConfig) -> None:
        option, sensors = self._rs.option, list(device.query_sensors())
        # A D405's colour comes from its stereo module, whose exposure is in microseconds. The colour sensor
        # that other models have counts in hundreds of them.
        colour_sensors = [sensor for sensor in sensors if sensor.is_color_sensor()]
        sensor, units_per_ms = (colour_sensors[0], 10) if colour_sensors else (sensors[0], 1000)
        try:
            if config.exposure_ms is not None:
                sensor.set_option(option.enable_auto_exposure, 0)
                sensor.set_option(option.exposure, round(config.exposure_ms * units_per_ms))
            if config.white_balance is not None:
                sensor.set_option(option.enable_auto_white_balance, 0)
                sensor.set_option(option.white_balance, config.white_balance)
        except RuntimeError as error:
            self.close()
            raise RobotstackError(
                f"It does not take this exposure_ms or white_balance ({error}). Correct them in the rig file."
            ) from error

    def _capture_time(self, stamp: float, on_host_clock: bool) -> float:
        now, age = self._clock.now(), time.time() - stamp
        interval, self._last_stamp = stamp - self._last_stamp, stamp
        if self._live and on_host_clock and 0 <= age < _MAX_LATENCY:
            self._offset = now - age - stamp
        elif not 0 < interval < 1:  # the first frame, or a clock that has jumped
            self._offset = now - stamp
        elif self._live:  # the frame that came quickest says best how the two clocks differ
            self._offset = min(self._offset + _DRIFT * interval, now - stamp)
        else:  # a recording keeps its own intervals, so a frame that comes early waits
            self._clock.sleep(stamp + self._offset - now)
        return stamp + self._offset


def _find(serial: str, clock: Clock) -> Any:
    """Wait for the device. The rig's other cameras are being reset meanwhile, and vanish in mid-query."""
    rs, give_up = _sdk(), clock.now() + _BACK_WITHIN
    while clock.now() < give_up:
        with suppress(RuntimeError):
            for device in rs.context().query_devices():
                if device.get_info(rs.camera_info.serial_number) == serial:
                    return device
        clock.sleep(0.25)
    raise RobotstackError("It did not come back after a reset. Unplug it, and plug it in again.")


def _describe(device: Any) -> str:
    info = _sdk().camera_info
    fields = {"": info.name, "serial ": info.serial_number, "USB ": info.usb_type_descriptor}
    return ", ".join(label + device.get_info(key) for label, key in fields.items() if device.supports(key))


def _sdk() -> Any:
    require_extra("pyrealsense2", "hardware")
    try:
        import pyrealsense2
    except ImportError as error:
        raise RobotstackError(
            f"pyrealsense2 does not load ({error}). Install the system packages libusb-1.0-0 and libudev1."
        ) from error
    return pyrealsense2
