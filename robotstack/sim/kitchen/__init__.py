"""This package holds the Franka Kitchen tasks of Hu et al. and Burns et al., on gymnasium-robotics' model."""
