"""The DeepMind Control Suite, scored by return."""
