"""This package brings a rig up: it finds and checks its parts, and calibrates motors, grippers and views."""
