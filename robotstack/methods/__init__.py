"""The built-in methods: a folder for each, with its network, config, presets and update rule."""

from robotstack.methods import act, bc, drqv2, flow, rot


def register_built_in_methods() -> None:
    for method in (act, bc, flow, drqv2, rot):
        method.register()
