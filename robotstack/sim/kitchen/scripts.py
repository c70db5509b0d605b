"""This module holds the experts' scripts. A task's later ones suit scenes in which the earlier fail."""

from collections.abc import Sequence

from robotstack.sim.kitchen.expert import Keyframe, Script, Sweep

SCRIPTS: dict[str, Sequence[Script | Sweep]] = {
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
        ],
        [
            Keyframe((10, -105, -40), pitch=-5, roll=-20),
            Keyframe((15, -35, -35), yaw=5, roll=-20, open=False),
            Keyframe((10, -50, -40), yaw=5, pitch=-5, roll=25, open=False),
            Keyframe((10, -40, -35), pitch=5, roll=75, open=False),
        ],
        [
            Keyframe((-20, -130, 0), yaw=5, roll=5),
            Keyframe((-20, -40, 0), roll=5),
            Keyframe((-15, -55, -10), yaw=5, pitch=5, roll=45, open=False),
            Keyframe((-25, -35, 0), yaw=10, pitch=5, roll=105, open=False),
        ],
        [
            Keyframe((5, -105, 0), pitch=5, roll=10),
            Keyframe((0, -30, 0), pitch=15, roll=5),
            Keyframe((0, -10, 0), pitch=5, roll=55, open=False),
            Keyframe((0, -25, 0), pitch=5, roll=110, open=False),
        ],
        [
            Keyframe((5, -110, -15), yaw=-5),
            Keyframe((0, -40, -15), pitch=-5, roll=-10),
            Keyframe((10, -35, -15), roll=45, open=False),
            Keyframe((0, -35, -20), roll=100, open=False),
        ],
        [
            Keyframe((5, -125, 0), yaw=5, roll=10),
            Keyframe((-5, -40, 0), yaw=5, pitch=10, roll=5),
            Keyframe((0, -25, 0), yaw=5, pitch=10, roll=65, open=False),
            Keyframe((0, -35, -5), yaw=5, roll=110, open=False),
        ],
    ],
    "micro_open": [
        [
            Keyframe((20, -100, 50), yaw=40),
            Keyframe((0, 0, 50), yaw=40),
            Keyframe((-20, -160, 50), yaw=40, open=False),
            Keyframe((-100, -330, 50), yaw=40, open=False),
            Keyframe((-230, -460, 50), yaw=60, open=False),
        ],
        [
            Keyframe((45, -100, 15), yaw=45, pitch=-10, roll=15),
            Keyframe((5, 15, 25), yaw=40, roll=15, open=False),
            Keyframe((0, -155, 25), yaw=50, pitch=-10, roll=20, open=False),
            Keyframe((-100, -335, 20), yaw=50, pitch=-15, roll=10, open=False),
            Keyframe((-240, -435, 20), yaw=65, pitch=-15, roll=15, open=False),
        ],
        [
            Keyframe((25, -100, 60), yaw=35, pitch=5, roll=10),
            Keyframe((-5, -5, 60), yaw=35, pitch=10, roll=5),
            Keyframe((-15, -165, 60), yaw=40, pitch=5, roll=10, open=False),
            Keyframe((-110, -335, 60), yaw=40, pitch=10, roll=10, open=False),
            Keyframe((-240, -465, 55), yaw=60, pitch=5, roll=10, open=False),
        ],
        [
            Keyframe((15, -100, 70), yaw=25, pitch=10, roll=-5),
            Keyframe((5, -10, 70), yaw=30, pitch=15, roll=-5, open=False),
            Keyframe((-25, -155, 75), yaw=25, pitch=5, open=False),
            Keyframe((-100, -330, 70), yaw=35, pitch=10, open=False),
            Keyframe((-230, -470, 70), yaw=55, pitch=10, roll=5, open=False),
        ],
        [
            Keyframe((5, -130, 40), yaw=30, roll=-15),
            Keyframe((0, -30, 45), yaw=30, roll=-15),
            Keyframe((-20, -185, 50), yaw=35, roll=-10, open=False),
            Keyframe((-130, -365, 40), yaw=35, pitch=-5, roll=-15, open=False),
            Keyframe((-235, -490, 40), yaw=55, pitch=-5, roll=-20, open=False),
        ],
    ],
    # The handle leaves the arm's reach at 0.9 rad, short of the goal. So the hand pushes it that far, swings
    # under the door, and pushes on from behind. The poses come from an evolutionary search.
    "ldoor_open": [
        Sweep(
            handle=(-0.682, 0.582, 2.6),
            poses=(
                (-1.454, -1.104, 1.277, -1.345, -0.602, 1.702, 0.481, 0),
                (-1.683, -1.114, 1.453, -1.128, -0.339, 1.857, 0.223, 1),
                (-1.711, -1.094, 1.543, -0.898, -0.346, 1.875, -0.068, 1),
                (-1.628, -1.101, 1.627, -0.669, -0.301, 1.792, -0.384, 1),
                (-1.593, -1.105, 1.594, -0.509, -0.155, 1.548, -0.355, 0),
                (-1.823, -1.331, 1.736, -0.58, -0.388, 1.398, -0.655, 0),
                (-1.872, -1.322, 1.596, -0.63, -0.592, 1.37, -0.338, 0),
                (-1.709, -1.169, 1.548, -0.528, -0.542, 1.442, -0.193, 0),
            ),
        )
    ],
}
