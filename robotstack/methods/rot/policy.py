"""ROT's policy is DrQ-v2's actor. The two methods differ only in how they train it."""

from robotstack.methods.drqv2.policy import Agent


class RotAgent(Agent):
    method = "rot"
