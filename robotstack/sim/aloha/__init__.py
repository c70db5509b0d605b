"""This package holds the simulated ALOHA, on gym-aloha's scenes."""
