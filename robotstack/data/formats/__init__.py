"""This package reads files as named arrays, and works out the mapping that says what those arrays mean.

Each known layout is a preset of that mapping. Nothing here knows of `Episode`: `data` builds that on top.
"""
