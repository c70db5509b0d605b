"""The real driver on an emulator, which also does what a person does at a real rig."""

from robotstack.hardware.rig import Rig
from robotstack.hardware.virtual.client import ask_scene


class EmulatedRig(Rig):
    def outcome(self) -> tuple[bool, bool]:
        told = ask_scene(str(self.config.scene), command="outcome")
        return told["success"], told["strict_success"]

    def _set_scene(self, seed: int | None) -> None:
        ask_scene(str(self.config.scene), command="reset", seed=seed)


def push_emulated_gripper(scene: str, arm: str, end: str) -> None:
    ask_scene(scene, command="push_gripper", arm=arm, to=end)
