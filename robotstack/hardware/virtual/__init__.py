"""An emulated ALOHA: motors on pseudo-terminals, followers in MuJoCo, and cameras that show the scene.

It shares no packet or unit code with the driver, so that a mistake in one shows against the other.
"""
