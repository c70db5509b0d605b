"""Episode files as each ALOHA recorder writes them, made with h5py and OpenCV and none of our code."""

import cv2
import h5py
import numpy as np

SIZE = (48, 64)
RED = (220, 20, 20)
_FOUR = ("cam_high", "cam_low", "cam_left_wrist", "cam_right_wrist")
CAMERAS = {
    "act_sim": ("top",),
    "aloha1": _FOUR,
    "mobile": ("cam_high", "cam_left_wrist", "cam_right_wrist"),
    "trossen": _FOUR,
    "trossen2": ("camera_high", "camera_low", "camera_wrist_right", "camera_wrist_left"),
}
VARIANTS = tuple(CAMERAS)


def picture(row, size=SIZE):
    """RGB. The top left quarter is red, the top right blue, and the bottom half a grey that tells the row."""
    height, width = size
    image = np.full((height, width, 3), grey(row), np.uint8)
    image[: height // 2, : width // 2] = RED
    image[: height // 2, width // 2 :] = RED[::-1]
    return image


def grey(row):
    return 40 + 10 * (row % 20)


def red_patch(image):
    """The mean colour in the middle of `picture`'s red quarter, at whatever size it now has."""
    height, width = image.shape[:2]
    return image[height // 8 : 3 * height // 8, width // 8 : 3 * width // 8].mean(axis=(0, 1))


def trajectory(rows, width, seed):
    phase = np.random.default_rng(seed).uniform(0, 2 * np.pi, width)
    return 0.5 * np.sin(phase + 0.03 * np.arange(rows)[:, None])


def write_episode(path, variant, *, rows=12, arms=2, seed=0, size=SIZE, cameras=None):
    """Returns the arrays that went in, by their names in the file."""
    cameras = CAMERAS[variant] if cameras is None else cameras
    motion = trajectory(rows + 1, 7 * arms, seed)
    arrays = {"action": motion[1:], "observations/qpos": motion[:-1], "observations/qvel": motion[:-1] / 3}
    if variant != "act_sim":
        arrays["observations/effort"] = motion[:-1] * 100
    if variant == "mobile":
        arrays["base_action"] = trajectory(rows, 2, seed + 1)
    frames = [picture(row, size) for row in range(rows)]
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs["sim"] = variant == "act_sim"
        for name, values in arrays.items():
            file.create_dataset(name, values.shape, "float32")[...] = values
        stored = np.stack(frames)
        if variant not in ("act_sim", "aloha1"):
            file.attrs["compress"] = True
            # RGB goes unconverted into an encoder that expects BGR.
            encoded = [cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 50])[1] for frame in frames]
            lengths = [jpeg.size for jpeg in encoded]
            stored = np.stack([np.pad(jpeg.ravel(), (0, max(lengths) + 40 - jpeg.size)) for jpeg in encoded])
            file["compress_len"] = np.array([lengths] * len(cameras), np.float32)
        for camera in cameras:
            file.create_dataset(f"observations/images/{camera}", data=stored, chunks=(1, *stored.shape[1:]))
    return {name: values.astype(np.float32) for name, values in arrays.items()}


def write_folder(folder, variant, episodes=3, **options):
    for number in range(episodes):
        write_episode(folder / f"episode_{number}.hdf5", variant, seed=number, **options)
    return folder
