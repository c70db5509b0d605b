"""This package is behaviour cloning with an MLP, as in Hu et al. 2023 and Burns et al. 2023."""
