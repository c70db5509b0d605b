"""An episode as a hardened policy sees it, so that further training meets the frames that deployment will."""

import hashlib

import numpy as np

from robotstack.data.dataset import Dataset
from robotstack.data.episode import Episode
from robotstack.policies.base import Policy
from robotstack.policies.scene_filter.filter import SceneFilter


def as_seen_by(policy: Policy, dataset: Dataset) -> Dataset:
    if not (scene_filter := policy.scene_filter):
        return dataset
    digest = hashlib.sha256()
    for camera, network in scene_filter.cameras.items():
        digest.update(camera.encode() + b"".join(t.numpy().tobytes() for t in network.state_dict().values()))
    joints = len(policy.info.joint_names)
    episodes = [FilteredEpisode(episode, scene_filter, digest.hexdigest(), joints) for episode in dataset]
    return Dataset(dataset.path, episodes)


class FilteredEpisode(Episode):
    def __init__(self, episode: Episode, scene_filter: SceneFilter, filter_digest: str, joints: int) -> None:
        self.path, self.info, self.rate_hz = episode.path, episode.info, episode.rate_hz
        self.joint_names, self.action_names = episode.joint_names, episode.action_names
        self.image_sizes = episode.image_sizes
        self._episode, self._filter, self._filter_digest = episode, scene_filter, filter_digest
        self._qpos = episode.qpos[:, :joints].astype(np.float32)
        self._index = {camera: episode.frame_index(camera) for camera in episode.cameras}

    def __len__(self) -> int:
        return len(self._episode)

    def column(self, name: str) -> np.ndarray | None:
        return self._episode.column(name)

    def frame_index(self, camera: str) -> np.ndarray:
        return self._index[camera]

    def frame(self, camera: str, number: int) -> np.ndarray:
        row = np.argmax(self._index[camera] == number)
        return self._filter(camera, self._episode.frame(camera, number), self._qpos[row])

    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self._episode.fingerprint()} {self._filter_digest}".encode()).hexdigest()
