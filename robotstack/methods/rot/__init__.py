"""ROT: Regularised Optimal Transport (Haldar et al. 2022). It builds on DrQ-v2."""

from robotstack.training.recipes import register_method


def register() -> None:
    register_method(
        "robotstack.methods.rot.policy:RotAgent",
        "robotstack.methods.rot.config:ROT_PRESETS",
        name="rot",
        title="ROT",
        summary="Train ROT from one demonstration, in simulation",
        learner="robotstack.methods.rot.learner:RotLearner",
    )
