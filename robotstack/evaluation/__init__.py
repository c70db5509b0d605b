"""Rollouts, their statistics and their reports."""
