"""Meta-World's cameras, R3M's three that Burns's protocol needs, and how each gives an upright image."""

import mujoco

from robotstack.sim.renderer import View

_UPSIDE_DOWN = ("corner", "corner2", "corner3", "corner4")
_STOCK = ("topview", "behindGripper", "gripperPOV")
_R3M = {"left_cap2": (-0.5, 0, 0.4), "right_cap2": (0.3, 0, 0.5), "top_cap2": (0, 0.9, 0.6)}


def add_r3m_cameras(scene: mujoco.MjSpec) -> None:
    for name, position in _R3M.items():
        scene.worldbody.add_camera(
            name=name, pos=position, mode=mujoco.mjtCamLight.mjCAMLIGHT_TARGETBODY, targetbody="tablelink"
        )


def views(protocol: str | None) -> dict[str, View]:
    """Hu squashes a 640 x 480 frame, and rights a corner camera by its rows alone, which mirrors it."""
    hu = protocol == "hu"
    aspect = 640 / 480 if hu else None
    return {
        **{name: View(name, flip_rows=True, flip_columns=not hu, aspect=aspect) for name in _UPSIDE_DOWN},
        **{name: View(name, aspect=aspect) for name in (*_R3M, *_STOCK)},
    }
