"""Each built-in method has a folder here, with its network, config, presets and update rule."""

from robotstack.training.recipes import register_method


def register_built_in_methods() -> None:
    register_method(
        "robotstack.methods.act.policy:Act",
        "robotstack.methods.act.config:ACT_PRESETS",
        name="act",
        title="ACT",
        summary="Train ACT on demonstrations",
        choose_preset="robotstack.methods.act.config:choose_preset",
        feature="tokens",
    )
    register_method(
        "robotstack.methods.bc.policy:Bc",
        "robotstack.methods.bc.config:BC_PRESETS",
        name="bc",
        title="BC",
        summary="Train an MLP by behaviour cloning",
        stackable_heads=True,
    )
    register_method(
        "robotstack.methods.flow.policy:Flow",
        "robotstack.methods.flow.config:FLOW_PRESETS",
        name="flow",
        title="Flow",
        summary="Train a flow-matching transformer on demonstrations",
        feature="tokens",
    )
    register_method(
        "robotstack.methods.drqv2.policy:Agent",
        "robotstack.methods.drqv2.config:DRQ_PRESETS",
        name="drqv2",
        title="DrQ-v2",
        summary="Train DrQ-v2 on a simulated task's reward",
        choose_preset="robotstack.methods.drqv2.config:choose_preset",
        learner="robotstack.methods.drqv2.learner:DrqLearner",
    )
    register_method(
        "robotstack.methods.rot.policy:RotAgent",
        "robotstack.methods.rot.config:ROT_PRESETS",
        name="rot",
        title="ROT",
        summary="Train ROT from one demonstration, in simulation",
        choose_preset="robotstack.methods.rot.config:choose_preset",
        learner="robotstack.methods.rot.learner:RotLearner",
    )
