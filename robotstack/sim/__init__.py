"""This package holds the simulated robots, their rendering and their visual shifts."""
