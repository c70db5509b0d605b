"""Reinforcement learning in simulation: DrQ-v2 and ROT, on one loop."""
