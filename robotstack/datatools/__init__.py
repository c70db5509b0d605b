"""This package holds the tools that check, show, convert, render, trim and copy whole datasets."""
