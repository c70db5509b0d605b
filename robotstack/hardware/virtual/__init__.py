"""This package emulates an ALOHA: motors on pseudo-terminals, followers in MuJoCo, and cameras.

It shares no packet or unit code with the driver, so that a mistake in one shows against the other.
"""
