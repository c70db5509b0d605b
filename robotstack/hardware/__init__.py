"""The ALOHA rig: motors, cameras and the guard."""
