"""Behaviour cloning with an MLP, as in Hu et al. 2023 and Burns et al. 2023."""

from robotstack.training.recipes import register_method


def register() -> None:
    register_method(
        "robotstack.methods.bc.policy:Bc",
        "robotstack.methods.bc.config:BC_PRESETS",
        name="bc",
        title="BC",
        summary="Train an MLP by behaviour cloning",
        choose_preset="robotstack.methods.bc.config:choose_preset",
        stackable_heads=True,
    )
