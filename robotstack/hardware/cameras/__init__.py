"""This package shares a camera's frames between processes."""
