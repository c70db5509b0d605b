"""This package makes a task for the simulated ALOHA from a TOML file."""
