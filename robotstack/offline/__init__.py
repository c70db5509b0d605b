"""This package scores runs on recorded episodes, with no robot and no simulator."""
