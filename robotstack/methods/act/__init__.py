"""This package is ACT, Action Chunking with Transformers (Zhao et al. 2023)."""
