"""This package holds what all policies share: their interface, transforms and checkpoints."""
