"""`rig park`: the only ways in which torque goes off."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from robotstack.core.errors import require_extra
from robotstack.hardware.clock import rig_clock
from robotstack.hardware.config import RigConfig
from robotstack.hardware.interbotix import InterbotixArm
from robotstack.hardware.rig import Rig


def park(config: RigConfig, check: Callable[[float], None] | None = None) -> None:
    """`check` is a supervisor's, which can stop the move: see `Guarded.supervise`."""
    with Rig(replace(config, cameras={})) as rig:
        if check:
            rig.supervise(check)
        if config.named("leader"):
            rig.leaders()
        rig.park()


def release(name: str, config: RigConfig) -> None:
    """Let an arm go where it is, and restart motors that have shut down. Somebody must be holding it."""
    clock, arm = rig_clock(config), config.arms[name]
    if config.driver != "dynamixel":
        with closing(InterbotixArm(name, config, clock)) as driver:
            driver.release()
            return driver.restart_failed_motors()
    require_extra("dynamixel_sdk", "hardware")
    from robotstack.hardware.dynamixel import registers as reg
    from robotstack.hardware.dynamixel.bus import Bus

    # The driver itself refuses an arm with a fault, which is when this is needed.
    with closing(Bus(name, arm.port, arm.hardware.motors, clock)) as bus:
        bus.store(reg.TORQUE, dict.fromkeys(bus.motors, 0))
        return bus.reboot([motor for motor, table in bus.tables().items() if table[reg.HARDWARE_ERROR]])
