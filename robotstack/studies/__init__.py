"""This package turns a study file into jobs that record, train and evaluate, and reports on them."""
