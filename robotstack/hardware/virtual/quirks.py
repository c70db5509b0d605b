"""What real motors do where their manual is silent. A driver has to be right either way."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quirks:
    """The defaults are the possibilities that are harder on a driver."""

    jumps_to_old_goal: bool = True
    """At torque-on the motor heads for the last goal written, rather than staying where it is."""
    silence_ends_sync_read: bool = True
    """The motors listed after a silent one wait for it, and never answer."""
    reboot_follows_secondary_id: bool = True
    watchdog_needs_own_id: bool = True
    """Only packets that address the motor feed its watchdog, rather than any packet on the bus."""
    reversal_negates_homing_offset: bool = True
    goal_limit_error: int = 4
    """The error code for a goal outside the position limits: 4 (data range) or 6 (data limit)."""
    boot_seconds: float = 0.9


QUIRKS = {
    "harsh": Quirks(),
    "lenient": Quirks(
        jumps_to_old_goal=False,
        silence_ends_sync_read=False,
        reboot_follows_secondary_id=False,
        watchdog_needs_own_id=False,
        reversal_negates_homing_offset=False,
        goal_limit_error=6,
        boot_seconds=0.1,
    ),
}
