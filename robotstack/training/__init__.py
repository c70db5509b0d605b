"""This package holds the imitation and reinforcement-learning loops, and what builds on them."""
