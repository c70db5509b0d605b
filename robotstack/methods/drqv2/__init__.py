"""DrQ-v2 (Yarats et al. 2021): reinforcement learning from pixels, on the task's reward."""

from robotstack.training.recipes import register_method


def register() -> None:
    register_method(
        "robotstack.methods.drqv2.policy:Agent",
        "robotstack.methods.drqv2.config:DRQ_PRESETS",
        name="drqv2",
        title="DrQ-v2",
        summary="Train DrQ-v2 on a simulated task's reward",
        choose_preset="robotstack.methods.drqv2.config:choose_preset",
        learner="robotstack.methods.drqv2.learner:DrqLearner",
    )
