"""`improve`: rounds in which an operator corrects a policy, and a new run learns from that."""
