"""One pipeline for simulation and real robots: workers, predictors, operators, recording and deployment."""
