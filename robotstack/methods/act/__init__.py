"""ACT: Action Chunking with Transformers (Zhao et al. 2023)."""

from robotstack.training.recipes import register_method


def register() -> None:
    register_method(
        "robotstack.methods.act.policy:Act",
        "robotstack.methods.act.config:ACT_PRESETS",
        name="act",
        title="ACT",
        summary="Train ACT on demonstrations",
        feature="tokens",
    )
