"""`improve` works in rounds: an operator teaches a run where it fails, and a new run learns from that."""
