"""Vision encoders, their weights and the cache of their features."""
