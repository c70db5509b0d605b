"""A motor's profile generator, which turns each goal into a trajectory for its position controller."""

import math


class Profile:
    """A step with no limit, a rectangle with a speed limit, and a trapezoid with both limits.

    A new goal takes over at the trajectory's present position and velocity (the manual's velocity override).
    """

    def __init__(self, position: float) -> None:
        self.position, self.velocity = position, 0.0
        self.max_speed = self.max_acceleration = math.inf

    def advance(self, goal: float, seconds: float) -> float:
        """Move on towards the goal, and return the new position."""
        remaining = goal - self.position
        speed = min(self.max_speed, abs(remaining) / seconds)
        if self.max_acceleration == math.inf:
            self.velocity = math.copysign(speed, remaining)
        else:
            speed = min(speed, math.sqrt(2 * self.max_acceleration * abs(remaining)))
            change = self.max_acceleration * seconds
            wanted = math.copysign(speed, remaining)
            self.velocity = min(max(wanted, self.velocity - change), self.velocity + change)
        self.position += self.velocity * seconds
        return self.position
