"""This package holds the interfaces and the loop that every robot, controller and command shares."""
