"""This package writes whole datasets, in our own format, in ALOHA's or in LeRobot's.

A writer's `write` takes every episode in order, and passes over those that an earlier attempt wrote. Its
`losses` says in sentences what the format cannot hold of one. LeRobot's also needs `finish`, at the end.
"""
