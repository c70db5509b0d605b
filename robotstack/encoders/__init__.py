"""This package holds vision encoders, their weights and the cache of their features."""
