"""This package is ROT, Regularised Optimal Transport (Haldar et al. 2022), which builds on DrQ-v2."""
