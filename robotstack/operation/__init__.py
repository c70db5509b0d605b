"""Running a robot: recording, teleoperation, replay and deployment."""
