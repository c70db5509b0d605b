"""This package works on frames without a policy: it aligns, separates and augments them."""
