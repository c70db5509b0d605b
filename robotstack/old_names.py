"""Keeps the import paths of earlier releases working, after their code has moved or been renamed."""

import pkgutil
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# A module of an earlier release, and the modules that hold its names today.
MOVED = {
    "core.terminal": "core.signals",
    "data.audit": "datatools.audit",
    "data.formats.aloha": "",
    "data.formats.answers": "data.formats.mapping",
    "data.formats.benchmarks": "data.formats.presets",
    "data.formats.foreign": "data.array_episode data.source",
    "data.formats.papers": "",
    "data.formats.recognition": "data.source data.discovery",
    "data.selection": "datatools.selection",
    "data.symptoms": "datatools.quality",
    "evaluation.actors": "runtime.actors",
    "evaluation.jobs": "runtime.jobs",
    "evaluation.pages": "reporting.pages",
    "evaluation.pool": "runtime.pool",
    "evaluation.report": "reporting.evaluation_page",
    "evaluation.results": "reporting.pages reporting.evaluation_page",
    "evaluation.scenes": "runtime.scenes",
    "hardware.discovery": "hardware.kits",
    "hardware.rig": "hardware.opening",
    "hardware.scene": "hardware.virtual.client",
    "hardware.virtual.arm": "hardware.virtual.kits hardware.models",
    "hardware.virtual.witness": "hardware.virtual.monitor",
    "hardware.virtual.world": "hardware.virtual.scene",
    "operation": "",
    "operation.conversion": "datatools.conversion datatools.preview",
    "operation.demonstrations": "runtime.demonstrations",
    "operation.deployment": "runtime.deployment",
    "operation.driving": "runtime.commands",
    "operation.live_recording": "runtime.live_recording",
    "operation.live_view": "runtime.live_view",
    "operation.operators": "runtime.supervisor runtime.keyboard hardware.teleoperation",
    "operation.predictor": "runtime.predictor",
    "operation.record": "runtime.record",
    "operation.recorder": "runtime.recorder",
    "operation.rendering": "datatools.rendering",
    "operation.session": "runtime.session",
    "operation.showing": "datatools.show",
    "operation.trial": "evaluation.trial",
    "operation.trial_plan": "evaluation.trial_plan",
    "operation.trial_report": "evaluation.trial_report",
    "policies.act": "methods.act.policy",
    "policies.agent": "methods.drqv2.policy methods.rot.policy",
    "policies.bc": "methods.bc.policy",
    "policies.configs": "training.config methods.act.config methods.bc.config methods.drqv2.config",
    "policies.import_act": "methods.act.importing encoders.renaming",
    "policies.transformer": "methods.act.transformer",
    "probes.changes": "probes.perturbations",
    "probes.lens": "probes.features",
    "probes.pictures": "probes.images",
    "studies.figures": "reporting.study_figures",
    "studies.numbers": "studies.analysis reporting.measurements",
    "studies.report": "reporting.study_page",
    "studies.results": "reporting.measurements",
    "training.config": "methods.act.config methods.bc.config",
    "training.pupil": "training.imitation_run",
    "training.rl.config": "methods.drqv2.config methods.rot.config",
    "training.rl.drqv2": "methods.drqv2.learner training.rl.config",
    "training.rl.loop": "methods.rot.learner policies.runs",
    "training.rl.rot": "methods.rot.learner",
    "training.rl.setting": "training.rl.environment",
}
# A name of an earlier release, and today's.
RENAMED = {
    "data.formats.aloha:RATE_HZ": "data.formats.presets:ALOHA_RATE_HZ",
    "data.formats.foreign:Camera": "data.array_episode:FrameReader",
    "data.formats.foreign:ForeignEpisode": "data.array_episode:ArrayEpisode",
    "data.symptoms:Symptom": "datatools.quality:Problem",
    "data.symptoms:camera_symptoms": "datatools.quality:check_camera",
    "data.symptoms:row_symptoms": "datatools.quality:check_rows",
    "encoders.cpu_kernels:pack_convolutions": "encoders.cpu_kernels:pack_layers",
    "encoders.untrained:random_pictures": "encoders.untrained:random_images",
    "encoders.untrained:settle_batch_norm": "encoders.untrained:calibrate_batch_norm",
    "evaluation.asking:AskedEpisode": "training.rl.episodes:ExplorationEpisode",
    "evaluation.jobs:Describe": "runtime.jobs:ReadSpec",
    "evaluation.jobs:Film": "runtime.jobs:RolloutVideo",
    "evaluation.jobs:Look": "runtime.jobs:FirstFrames",
    "evaluation.jobs:Pilot": "runtime.jobs:PolicyInterface",
    "evaluation.pool:Ask": "runtime.pool:Request",
    "hardware.virtual.camera:LOOK_FILE": "hardware.virtual.camera:RENDERING_FILE",
    "hardware.virtual.hands:Hands": "hardware.virtual.teleoperator:ScriptedTeleoperator",
    "hardware.virtual.leader:Gesture": "hardware.virtual.leader:HandMotion",
    "hardware.virtual.witness:Witness": "hardware.virtual.monitor:ArmMonitor",
    "operation.deployment:Deployed": "runtime.deployment:PolicyController",
    "operation.live_recording:Filming": "runtime.demonstrations:FrameOptions",
    "operation.recorder:RigRecorder": "runtime.recorder:ProcessRecorder",
    "operation.rendering:Look": "datatools.rendering:RenderConfig",
    "operation.rendering:redrawn": "datatools.rendering:rerendered",
    "operation.session:Played": "runtime.session:EpisodeReport",
    "probes.changes:CHANGES": "probes.perturbations:PERTURBATIONS",
    "probes.episodes:Footage": "probes.episodes:EpisodeFeatures",
    "probes.episodes:Moment": "probes.episodes:Timestep",
    "probes.episodes:moments": "probes.episodes:sample_timesteps",
    "probes.lens:Lens": "probes.features:FeatureExtractor",
    "probes.masks:Masked": "probes.masks:MaskedFrame",
    "probes.pictures:centre": "probes.images:load_centre_crop",
    "probes.pictures:opened": "probes.images:open_image",
    "probes.pictures:squashed": "probes.images:load_resized",
    "probes.run:Findings": "probes.run:ProbeResult",
    "studies.answers:answers": "studies.conclusions:conclusions",
    "studies.answers:rows": "reporting.measurements:select",
    "studies.jobs:Outline": "studies.jobs:Manifest",
    "studies.numbers:Number": "reporting.measurements:Measurement",
    "studies.numbers:all_numbers": "studies.analysis:analyse",
    "studies.results:PLAIN": "reporting.measurements:IN_DOMAIN",
    "studies.results:Results": "studies.results:StudyScores",
    "studies.results:Scored": "studies.results:PolicyScores",
    "studies.results:grouped": "reporting.measurements:group_by",
    "studies.sources:Source": "studies.sources:DataSource",
    "studies.study:Ending": "studies.study:StudyResult",
    "studies.study:Preview": "studies.study:DryRun",
    "studies.work:Batch": "studies.worker:JobBatch",
    "studies.work:Results": "studies.worker:JobResults",
    "training.pupil:Pupil": "training.imitation_run:ImitationRun",
    "training.rl.exploration:Explorer": "training.rl.collector:Collector",
    "training.rl.exploration:Perception": "training.rl.collector:ObservationEncoder",
    "training.rl.exploration:Round": "training.rl.collector:EpisodeBatch",
    "training.rl.setting:reference_look": "training.rl.environment:reference_frames_job",
    "training.team:Team": "training.distributed:ProcessGroup",
    "training.team:join_team": "training.distributed:init_process_group",
}


def _look_up(module: str, name: str) -> Any:
    """What `from robotstack.MODULE import NAME` gave, where the module no longer defines it."""
    if renamed := RENAMED.get(f"{module}:{name}"):
        return pkgutil.resolve_name(f"robotstack.{renamed}")
    for home in () if name.startswith("__") else MOVED.get(module, "").split():
        if name in (names := vars(import_module(f"robotstack.{home}"))):
            return names[name]
    raise AttributeError(f"module 'robotstack.{module}' has no attribute {name!r}")


class _Loader(SourceFileLoader):
    """Runs the module's file, if it still has one, and gives the module its old names."""

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        vars(module)["__getattr__"] = partial(_look_up, self.name.removeprefix("robotstack."))


class _Finder:
    def __init__(self) -> None:
        self._modules = {f"robotstack.{name.partition(':')[0]}" for name in [*MOVED, *RENAMED]}

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        spec.loader = _Loader(name, spec.origin or "")
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
