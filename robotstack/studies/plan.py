"""This module turns a study into jobs. Only `Plan.check` loads a simulator or an encoder."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from robotstack.core.config import from_plain, override, to_plain
from robotstack.core.messages import RobotstackError, unknown_name, warn
from robotstack.core.robot import RobotSpec
from robotstack.core.seeds import EVALUATION_SEED
from robotstack.core.stamps import Stamps, digest, file_stamps, scene_stamps
from robotstack.data.dataset import episode_files, open_dataset
from robotstack.encoders.catalogue import is_pretrained
from robotstack.encoders.config import split_prefix
from robotstack.policies.runs import find_checkpoint
from robotstack.probes.config import PROBES, EpisodeProbe, JaccardProbe, ProbeConfig
from robotstack.runtime.environments import EnvConfig
from robotstack.runtime.pool import Pool, ReadSpec
from robotstack.sim.shifts import KINDS_WITH_DISTRACTORS, UNSHIFTED
from robotstack.studies.allocation import Allocation, allocate
from robotstack.studies.config import AUGMENTED, HARDENED, Study, read_study
from robotstack.studies.jobs import Changes, Job, Kind, Manifest, PolicyEntry, ProbeEntry, StudyFolder
from robotstack.studies.race import episode_order, round_ends
from robotstack.studies.sources import DataSource, reading_stamps
from robotstack.training.config import STATE, ImitationConfig, RunConfig, encoder_stamps, picture_stamps
from robotstack.training.demonstrations import data_identity
from robotstack.training.former_defaults import former_preset
from robotstack.training.recipes import base_config, find_method, make_config

MAX_POLICIES = 20_000
_STACKED = 32  # heads in one batched model, at most
_STARTS = 10**9  # scene seeds, among which `own_starts` draws each evaluation's first
Needs = tuple[str, ...]


def read_plan(
    file: str | Path, race: bool = False, out: str | Path | None = None, **resources: Any
) -> "Plan":
    """Plan a study file. `race`, and the `cpus` and `gpus` that are not None, override what it says.

    A study that has begun in `out` keeps the default presets that it began with. One with a pilot
    is planned as far as that, until the pilot has finished in `out`.
    """
    study, given = read_study(file), {name: value for name, value in resources.items() if value is not None}
    study = replace(study, race=race or study.race, resources=replace(study.resources, **given))
    begun = StudyFolder(Path(out).expanduser()).begun() if out is not None else None
    try:
        plan = Plan(study, begun)
        if plan.in_pilot and out is not None:
            played = StudyFolder(Path(out).expanduser()).results(plan.jobs)
            if allocation := allocate(list(plan.policies.values()), played):
                return Plan(study, begun, allocation)
        return plan
    except RobotstackError as error:
        raise RobotstackError(f"{file}: {error}") from error


class Plan:
    def __init__(
        self, study: Study, begun: Manifest | None = None, allocation: Allocation | None = None
    ) -> None:
        self._allocation = allocation or {}
        self.in_pilot = not allocation and any(grid.pilot for grid in study.grid)
        if self.in_pilot and study.race:
            raise RobotstackError("A race gives every condition the same episodes. Leave out race, or pilot.")
        self._former_defaults = begun is not None and not begun.recommended_defaults
        self.changes = Changes(begun.first_stamps if begun else {})
        self._encoder_stamps = cache(encoder_stamps)  # it reads the weights
        self.sources = [
            DataSource(grid, place, view, self.changes)
            for grid in study.grid
            for place in grid.data or grid.tasks or ()
            for view in grid.cameras or [None]
        ]
        sizes = (len(source.grid.demos or [0]) * (1 + len(source.grid.treatments)) for source in self.sources)
        if (count := sum(sizes) * len(study.encoders) * len(study.seeds)) > MAX_POLICIES:
            raise RobotstackError(f"It has {count:,} policies, and the limit is {MAX_POLICIES:,}. Split it.")
        self.study = study
        self.jobs: dict[str, Job] = {}
        """The jobs, by id. A job comes after those that it needs."""
        self.rounds: dict[str, Job] = {}
        """With `race`, further jobs, each of which rolls out a part of an evaluation."""
        self.policies: dict[tuple[Any, ...], PolicyEntry] = {}
        self._probes: list[ProbeEntry] = []
        self._probes_of_user_data: list[ProbeConfig] = []
        self._methods: dict[str, None] = {}
        for source, encoder in itertools.product(self.sources, study.encoders):
            self._add_policies(source, encoder, "")
            if encoder != STATE and encoder in (source.grid.treated_encoders or study.encoders):
                for treatment in source.grid.treatments:
                    self._add_policies(source, encoder, treatment)
        if study.race:
            self._add_rounds()
        for table in study.probe:
            self._add_probes(dict(table))

    def manifest(self) -> Manifest:
        study, labels = self.study, {key: f"{job.kind} {job.label}" for key, job in self.jobs.items()}
        entries = tuple(self.policies.values()), tuple(self._probes), tuple(self._methods)
        began = not self._former_defaults, self.changes.first
        return Manifest(study.name, study.paper, study.encoders, *entries, labels, *began)

    def check(self) -> dict[EnvConfig, RobotSpec]:
        """Refuse the names that only a simulator or timm can tell are wrong. Return each scene's spec."""
        for name in self.study.encoders:
            if name.startswith(("timm:", "scratch:")):
                from robotstack.encoders.factory import named_config

                named_config(name)
        for source in {(source.folder, id(source.grid)): source for source in self.sources}.values():
            source.require_learnable()
        views = [(source.scene, source.cameras) for source in self.sources if source.scene]
        env_configs = list(dict(views))
        with Pool() as pool:
            specs = dict(zip(env_configs, pool.run(map(ReadSpec, env_configs)), strict=True))
        for env_config, cameras in views:
            specs[env_config].check_cameras(cameras or ())
            if not (specs[env_config].success_rule or specs[env_config].has_reward):
                raise RobotstackError(
                    f"{specs[env_config].name} tells neither success nor reward, so no policy can be scored "
                    "on it. Give its spec a success_rule."
                )
        for config in self._probes_of_user_data:
            try:
                config.require_data()
            except RobotstackError as error:
                warn(f"{error} Until then its jobs will fail, and the others will run.")
        return specs

    def shard(self, shard: str | None) -> list[Job]:
        """Return every Nth batch of policies or probes, with their evaluations and all that they need."""
        jobs = list(self.jobs.values())
        if shard is None:
            return jobs
        if self.study.race or any(grid.pilot for grid in self.study.grid):
            raise RobotstackError(
                "A race or a pilot needs every encoder's results. Use --ray in place of --shard."
            )
        match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", shard)
        if not match or int(match[1]) >= int(match[2]):
            raise RobotstackError(f"--shard is {shard!r}. Give I/N with I from 0 to N - 1, such as 0/4.")
        batches = list(dict.fromkeys(job.batch for job in jobs if job.kind in ("train", "probe")))
        ours = set(batches[int(match[1]) :: int(match[2])])
        chosen = {job.id for job in jobs if job.batch in ours}
        for kind in "harden", "evaluate":
            chosen |= {job.id for job in jobs if job.kind == kind and job.needs[0] in chosen}
        for job in reversed(jobs):
            chosen.update(job.needs if job.id in chosen else ())
        return [job for job in jobs if job.id in chosen]

    def _add(
        self, kind: Kind, label: str, inputs: Any, settings: dict[str, Any], needs: Needs, batch: str = ""
    ) -> str:
        """Add a job, unless one has the same `inputs`. Stored studies depend on the form of those."""
        key = digest(kind, inputs)
        self.jobs.setdefault(key, Job(key, kind, label, batch or key, needs, settings))
        return key

    def _weights(self, encoder: str) -> tuple[dict[str, str], Any]:
        """Return the `weights` setting, and what tells this file from another of its name."""
        if encoder not in self.study.weights:
            return {}, None
        given = Path(self.study.weights[encoder]).expanduser().absolute()
        file, _ = split_prefix(given)
        if not file.exists():
            raise RobotstackError(f"{given}, the weights of {encoder}, does not exist. Check the path.")
        return {"weights": str(given)}, (file.stat().st_size, int(file.stat().st_mtime))

    def _record(self, source: DataSource, episodes: int | None) -> Needs:
        if source.folder or not episodes:
            return ()
        settings = {"scene": to_plain(source.scene), "cameras": source.cameras, "episodes": episodes}
        settings |= {"frame_every": source.grid.frame_every, "recording": source.key}
        label = f"{episodes} episodes of {source.label}"
        return (self._add("record", label, source.identity(episodes), settings, (), source.key),)

    def _add_policies(self, source: DataSource, encoder: str, treatment: str) -> None:
        grid, method, steps = source.grid, find_method(source.grid.method), treatment.split("+")
        weights, stamp = self._weights(encoder)
        settings = {**grid.train, "encoder": encoder, **weights}
        if source.scene:
            settings |= {"robot": source.scene.task, "protocol": source.scene.options.protocol}
        if not method.needs_demonstrations:
            settings |= {"image_size": grid.image_size, "quality": grid.quality}
        if encoder == STATE:
            settings.pop("finetune", None)
        elif source.cameras:
            settings["cameras"] = source.cameras
        if AUGMENTED in steps:
            settings["augment"] = True
        named = former_preset(method.name, grid.preset, settings) if self._former_defaults else grid.preset
        preset = named or method.default_preset(settings)
        config = override(base_config(grid.method, preset, None, {}), settings, "A grid's train")
        finetunes = make_config(grid.method, preset=preset, **grid.train).finetune
        variant = grid.name or f"{method.title}, {'fine-tuned' if finetunes else 'frozen'}"
        self._methods[_described(variant, source, config, preset)] = None
        trained = f"{variant}, {AUGMENTED}" if AUGMENTED in steps else variant
        variant += f", {treatment}" if treatment else ""

        most = max(grid.demos) if grid.demos else None
        recipe = {"method": method.name, "preset": preset, **settings}
        data = source.data if method.needs_demonstrations else {}
        needs, stamps = self._record(source, most), config.stamps()
        if start := getattr(config, "init_from", None):
            checkpoint = find_checkpoint(start)
            stamps[f"the run {start}"] = digest(checkpoint.fingerprint(), checkpoint.stamps())
        if isinstance(config, ImitationConfig) and config.caches and is_pretrained(encoder):
            view: object = (config.input_size, config.blur) if config.input_size else config.blur
            view = (view, config.token_stride) if config.token_stride else view
            inputs: Any = source.identity(most), encoder, stamp, method.name, view, config.protocol
            inputs += (changed,) if (changed := self.changes.among(stamps)) else ()
            work, label = {"recipe": recipe | {"demos": most}, **data}, f"{source.label} by {encoder}"
            if AUGMENTED in steps:  # after the plain frames, which it would otherwise encode too
                needs += (plain,) if (plain := digest("encode", inputs)) in self.jobs else ()
                inputs += to_plain(config.augmentation), config.augmented_views
                label += f", {AUGMENTED}"
            needs = (self._add("encode", label, inputs, work, needs),)
        scenes = (
            part for word in grid.hardening.get("empty_scene", ()) for part in (word, word.partition("=")[2])
        )
        pictures = picture_stamps(grid.hardening.get("backgrounds"), *filter(None, scenes))
        for index, (demos, seed) in enumerate(itertools.product(grid.demos or [None], self.study.seeds)):
            own = recipe | {"seed": seed} | ({"demos": demos} if data else {})
            which = f"{encoder}, {source.label}, {f'{demos} demos, ' if demos else ''}seed {seed}"
            label = f"{variant}, {which}"
            batch = (
                digest(recipe, source.identity(None), needs, index // _STACKED) if config.stackable else ""
            )
            inputs = own | {"preset": grid.preset or preset}, stamp, source.identity(demos)
            inputs, work = self.changes.added_to(inputs, stamps), {"recipe": own, **data}
            job = self._add("train", f"{trained}, {which}", inputs, work, needs, batch)
            if HARDENED in steps:
                hardening = {"run": job, "hardening": grid.hardening | {"seed": seed, "demos": demos}}
                inputs = self.changes.added_to(hardening, pictures)
                job = self._add("harden", label, inputs, hardening | data, (job,))
            entry = (variant, encoder, source.suite, source.label, demos, seed)
            if entry in self.policies:
                raise RobotstackError(f"Two grids give the policy {label}. Give one of them another name.")
            policy = PolicyEntry(*entry, job, {}, source.kinds, treatment, grid.episodes, pilot=grid.pilot)
            evaluations = self._add_evaluations(source, policy, label)
            self.policies[entry] = replace(policy, evaluations=evaluations, own_starts=grid.own_starts)

    def _add_evaluations(self, source: DataSource, policy: PolicyEntry, label: str) -> dict[str, str]:
        """Policies that train as one batch are evaluated as one, which opens each scene once for all."""
        if source.scene is None:
            return {}
        grid, run, counts, jobs = source.grid, policy.job, self._allocation.get(policy.cell, {}), {}
        batch = digest("of", self.jobs[run].batch)
        for name in (UNSHIFTED, *source.kinds):
            episodes = counts.get(name, grid.pilot or grid.episodes)
            settings = {"run": run, "task": source.scene.task, "condition": name, "episodes": episodes}
            distracted = source.kinds.get(name) in KINDS_WITH_DISTRACTORS
            settings["distractors"] = grid.distractors if distracted else None
            if grid.own_starts:
                settings["seed"] = EVALUATION_SEED + int(digest(policy.seed, policy.task, name), 16) % _STARTS
            if name in source.fingerprints:
                settings["fingerprint"] = source.fingerprints[name]
            if changed := self.changes.among(source.stamps[name]):
                settings["changed"] = changed
            jobs[name] = self._add("evaluate", f"{label}, {name}", settings, settings, (run,), batch)
        return jobs

    def _add_rounds(self) -> None:
        planned: dict[str, int] = {}
        orders = cache(episode_order)
        entrants = Counter(variant for variant, _ in {key[:2] for key in self.policies})
        for key, entry in self.policies.items():
            if entrants[entry.variant] == 1:
                continue
            rounds = {}
            for name, job in ((name, self.jobs[job]) for name, job in entry.evaluations.items()):
                episodes = job.settings["episodes"]
                if planned.setdefault(entry.variant, episodes) != episodes:
                    raise RobotstackError(f"A race needs the same episodes in every grid of {entry.variant}.")
                order, parts = orders(episodes, entry.task, entry.demos, entry.seed, name), []
                for end in round_ends(episodes):
                    settings = job.settings | {"only": order[:end]}
                    label = f"{job.label}, {end} of {episodes} episodes"
                    parts.append(replace(job, id=digest(job.kind, settings), label=label, settings=settings))
                self.rounds |= {part.id: part for part in parts}
                rounds[name] = tuple(part.id for part in parts)
            self.policies[key] = replace(entry, rounds=rounds)
        if not planned:
            raise RobotstackError(
                "It evaluates no two encoders, so there is nothing to race. Leave out race."
            )

    def _add_probes(self, table: dict[str, Any]) -> None:
        kind, tasks = str(table.pop("kind", "")), table.pop("tasks", None)
        if kind not in PROBES:
            raise unknown_name("probe kind", kind, PROBES)
        name = str(table.pop("name", kind))
        if any(entry.name == name for entry in self._probes):
            raise RobotstackError(f"Two probes are called {name}. Give one of them a name of its own.")
        for key in sorted(table.keys() & {"encoder", "weights", "device"}):
            raise RobotstackError(f"A study sets a probe's {key} itself. Leave it out.")
        config = from_plain(PROBES[kind], table, f"The probe {name}")
        if not (targets := list(self._probe_targets(config, table, tasks))):
            raise RobotstackError(f"The probe {name} has nothing to run on. Give it data: {config.layout}.")
        for (label, work, inputs, own_stamps, needs), encoder in itertools.product(
            targets, self.study.encoders
        ):
            if encoder != STATE:
                weights, stamp = self._weights(encoder)
                settings = work | {"probe": kind, "recipe": work["recipe"] | {"encoder": encoder, **weights}}
                title = f"{name} of {encoder} on {label}"
                stamps = own_stamps | self._encoder_stamps(encoder, weights.get("weights"))
                job = self._add(
                    "probe", title, self.changes.added_to((settings, inputs, stamp), stamps), settings, needs
                )
                self._probes.append(ProbeEntry(name, encoder, label, job))

    def _probe_targets(
        self, config: ProbeConfig, table: Mapping[str, Any], tasks: Any
    ) -> Iterator[tuple[str, dict[str, Any], Any, Stamps, Needs]]:
        """Yield each job's label, settings, further inputs, stamps and needs. By default, on the grids'."""
        if config.data or getattr(config, "robot", None):
            self._probes_of_user_data.append(config)
            folder = config.data and config.data.expanduser().absolute()
            data = {"data": str(folder)} if folder else {}
            identity, stamps = None, scene_stamps(getattr(config, "robot", None))
            if folder and episode_files(folder):
                identity = data_identity(dataset := open_dataset(folder))
                stamps = reading_stamps(dataset, identity)
            elif folder:
                stamps = file_stamps(f"the content of {folder}", folder)
            yield (
                str(table.get("data") or table["robot"]),
                {"recipe": {**table, **data}},
                identity,
                stamps,
                (),
            )
            return
        known = [source.scene.task for source in self.sources if source.scene]
        for task in set(from_plain(list[str], tasks or [], "A probe's tasks")) - set(known):
            raise unknown_name("task of the grids", task, dict.fromkeys(known))
        for source in {source.label: source for source in self.sources}.values():
            if tasks and not (source.scene and source.scene.task in tasks):
                continue
            grid, recipe = source.grid, {"cameras": source.cameras, **table}
            if isinstance(config, JaccardProbe) and source.scene:
                scene = {"robot": source.scene.task, "protocol": source.scene.options.protocol}
                yield source.label, {"recipe": scene | recipe}, None, source.stamps[UNSHIFTED], ()
            elif isinstance(config, EpisodeProbe) and find_method(grid.method).needs_demonstrations:
                demos = config.demos or (grid.demos and max(*grid.demos, config.fewest)) or None
                work = {"recipe": recipe | {"demos": demos}, **source.data}
                yield source.label, work, source.identity(demos, probed=True), {}, self._record(source, demos)


def _described(variant: str, source: DataSource, config: RunConfig, preset: str) -> str:
    """Describe a grid's settings for the report."""
    grid = source.grid
    train, hardening = ([f"{key} = {own[key]}" for key in own] for own in (grid.train, grid.hardening))
    parts = [", ".join([f"the preset {preset}", *train])]
    if source.scene and source.scene.options.protocol and not source.folder:
        size = "{} x {} pixels".format(*grid.image_size) if grid.image_size else "the protocol's image size"
        parts += [f"the protocol {source.scene.options.protocol}", size, f"{grid.quality} render quality"]
    if hardening:
        parts.append(f"hardening with {', '.join(hardening)}")
    if grid.frame_every > 1:
        parts.append(f"a frame on one row in {grid.frame_every}")
    if source.scene:
        which = "best checkpoint, picked on other seeds" if config.selects_best else "final policy"
        parts.append(f"{grid.episodes} episodes a condition of the {which}")
    if grid.pilot:
        parts[-1] += f", on average: {grid.pilot} in each, and the rest where the encoders then differed"
    if grid.own_starts:
        parts.append("other initial states for each seed and condition")
    return f"{variant} on {source.suite}: {'; '.join(parts)}."
