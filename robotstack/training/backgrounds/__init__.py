"""What the demonstrations show of each camera: whether it moves, and which pixels are background."""
