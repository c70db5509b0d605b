"""Tools that convert, render and show whole datasets."""
