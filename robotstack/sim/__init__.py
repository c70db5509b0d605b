"""Simulated robots, their rendering and their visual shifts."""
