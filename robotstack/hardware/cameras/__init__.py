"""Cameras. Each is captured in a process of its own, into a ring of frames in shared memory."""
