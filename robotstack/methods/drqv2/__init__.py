"""This package is DrQ-v2 (Yarats et al. 2021), which learns from pixels and the task's reward."""
