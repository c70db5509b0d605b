"""This module holds what is known of the screwdriver's scene without MuJoCo."""

SCREWDRIVER = "screwdriver"
"""The body and its free joint, whose origin is the middle of the handle. Its geoms' names start so too."""
SPREAD = (0.11, 0.15, 10.0)
"""How far a placement's x and y, in metres, and its yaw, in degrees, stray to either side."""
