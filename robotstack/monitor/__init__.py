"""This package notices that a rollout has failed or is done, and tries again. It needs no torch."""
