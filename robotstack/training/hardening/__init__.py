"""This package makes a trained run survive a changed scene, from its own demonstrations."""
