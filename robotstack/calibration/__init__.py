"""Gripper ranges, shadow motors and camera views of a rig."""
