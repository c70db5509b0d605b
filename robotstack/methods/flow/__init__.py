"""This package is flow matching (Lipman et al. 2023), with real-time chunking (Black et al. 2025)."""
