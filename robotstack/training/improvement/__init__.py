"""`improve` runs HG-DAgger: in each round an operator corrects a policy, and a new run learns from that."""
