"""This package holds Hu's eight robosuite tasks, with the Panda and the Jaco."""
