"""This package runs, records and deploys controllers, in the same way in simulation and on real robots."""
