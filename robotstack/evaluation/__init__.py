"""This package rolls policies out, in simulation and in trials on a robot, and scores them."""
