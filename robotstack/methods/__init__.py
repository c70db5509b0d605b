"""The built-in methods: a folder for each, with its network, config, presets and update rule."""
