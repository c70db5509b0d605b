"""This package holds cheap measures of an encoder, which may predict how well a policy will do on it."""
