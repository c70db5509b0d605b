"""Flow matching over action chunks (Lipman et al. 2023), with real-time chunking (Black et al. 2025)."""

from robotstack.training.recipes import register_method


def register() -> None:
    register_method(
        "robotstack.methods.flow.policy:Flow",
        "robotstack.methods.flow.config:FLOW_PRESETS",
        name="flow",
        title="Flow",
        summary="Train a flow-matching transformer on demonstrations",
        feature="tokens",
    )
