"""Shows a policy the scene that it was trained in, whatever a fixed camera now sees around the robot."""
