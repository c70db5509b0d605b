"""Reinforcement learning in simulation: the loop, the collector and the replay buffer that methods share."""
