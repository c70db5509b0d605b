"""Other tools' datasets.

A reader (HDF5, LeRobot, pickle) turns files into named arrays, and knows nothing of what they mean. A
mapping says what they mean, and each known layout is a preset of it.
"""
