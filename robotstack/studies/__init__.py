"""Jobs that chain recording, training and evaluation."""
