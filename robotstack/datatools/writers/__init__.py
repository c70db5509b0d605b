"""This package writes whole datasets, in our own format, in ALOHA's or in LeRobot's.

Each format's writer has three methods. `write` takes every episode in order, and passes over those that an
earlier attempt wrote. `losses` says in sentences what the format cannot hold of one. `finish` comes last.
"""
