"""The simulated ALOHA, on gym-aloha's scenes."""
