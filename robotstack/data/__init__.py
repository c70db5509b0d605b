"""This package reads and writes episodes, and joins them into datasets."""
