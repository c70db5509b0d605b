"""This package holds what reinforcement-learning methods share: a loop, a collector and a replay buffer."""
