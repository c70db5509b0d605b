"""This package turns a few simulated demonstrations into many: `track`, then `plan`, then `player`."""
