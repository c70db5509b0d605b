"""This package drives an ALOHA rig: its motors, its cameras and its guard."""
