"""This package draws HTML pages and plots from stored results."""
