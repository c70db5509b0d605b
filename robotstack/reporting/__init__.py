"""HTML pages and plots, drawn from stored results."""
