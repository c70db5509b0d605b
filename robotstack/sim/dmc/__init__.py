"""This package holds the DeepMind Control Suite, which is scored by return."""
