"""The experts' keyframes."""

from collections.abc import Sequence

from robotstack.sim.kitchen.keyframes import Keyframe, Script

SCRIPTS: dict[str, Sequence[Script]] = {
    "sdoor_open": [
        [
            Keyframe((-130, -30, -50), pitch=20),
            Keyframe((-30, -5, -50), pitch=20),
            Keyframe((180, -5, -50), yaw=-10, pitch=20),
            Keyframe((400, -5, -50), yaw=-20, pitch=20),
        ]
    ],
    "light_on": [
        [
            Keyframe((70, -60, 0), open=False),
            Keyframe((60, -25, 0), open=False),
            Keyframe((-50, -25, 0), open=False),
        ]
    ],
    "knob1_on": [
        [
            Keyframe((0, -110, 0)),
            Keyframe((0, -38, 0)),
            Keyframe((0, -38, 0), roll=45, open=False),
            Keyframe((0, -38, 0), roll=100, open=False),
        ]
    ],
    "micro_open": [
        [
            Keyframe((20, -100, 50), yaw=40),
            Keyframe((0, 0, 50), yaw=40),
            Keyframe((-20, -160, 50), yaw=40, open=False),
            Keyframe((-100, -330, 50), yaw=40, open=False),
            Keyframe((-230, -460, 50), yaw=60, open=False),
        ]
    ],
    "ldoor_open": [
        [
            Keyframe((100, -30, -130), yaw=50, pitch=20, open=False),
            Keyframe((40, 0, -130), yaw=50, pitch=20, open=False),
            Keyframe((-70, -130, -130), yaw=55, pitch=20, open=False),
        ]
    ],
}
