"""Records episodes as they happen, on a rig or in a simulator that a person drives."""

import dataclasses
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from robotstack.core.controller import Controller
from robotstack.core.errors import require_at_least
from robotstack.core.files import exclusive_folder, versions
from robotstack.core.loop import Transition, every
from robotstack.core.progress import notify, warn
from robotstack.core.robot import Observation
from robotstack.core.seeds import check_seed
from robotstack.data.episode import EpisodeInfo
from robotstack.data.writer import EpisodeWriter
from robotstack.runtime.demonstrations import Recording, next_path, saved_episodes
from robotstack.runtime.operators import MARKS, VERDICT_HELP, VERDICT_KEYS, Quit, Verdict
from robotstack.runtime.recorder import InlineRecorder, OpenWriter, RigRecorder
from robotstack.runtime.session import EpisodeReport, Session


@dataclass(frozen=True)
class FrameOptions:
    """Which frames are stored, and how."""

    cameras: Sequence[str] | None = None
    frame_every: int = 1
    lossless: bool = False

    def __post_init__(self) -> None:
        require_at_least(1, frame_every=self.frame_every)


class LiveRecording:
    """Holds the folder until the session ends."""

    def __init__(
        self, session: Session, folder: Path, filming: FrameOptions, open_writer: OpenWriter | None = None
    ):
        spec = session.robot.spec
        self._session, self._folder, self._every = session, folder, filming.frame_every
        self._cameras = (
            spec.default_cameras if filming.cameras is None else tuple(dict.fromkeys(filming.cameras))
        )
        spec.check_cameras(self._cameras)
        self._scene = session.scene.stored_options() if session.scene else None
        saved_episodes(folder, spec, self._cameras, self._scene)
        session.stack.enter_context(exclusive_folder(folder))
        self.saved = saved_episodes(folder, spec, self._cameras, self._scene)
        open_writer = open_writer or partial(EpisodeWriter, lossless=filming.lossless)
        self._recorder: RigRecorder | InlineRecorder = (
            RigRecorder(session.rig, open_writer, self._every == 1)
            if session.rig
            else InlineRecorder(spec, open_writer)
        )
        session.stack.enter_context(closing(self._recorder))

    def play(self, controller: Controller, seed: int, steps: int | None) -> EpisodeReport:
        """Unless `keep` follows, the episode is dropped."""
        self._recorder.begin(next_path(self._folder))
        return self._session.play(controller, seed, steps, [every(self._every, self._cameras)], self._add)

    def keep(self, played: EpisodeReport, seed: int, operator: str, success: bool | None = None) -> None:
        notes = {"clamps": played.clamps, "held_steps": played.held_steps, "late": played.late}
        success = played.outcome.success if success is None else success
        self._recorder.save(
            EpisodeInfo(
                None, seed, self._scene, operator, success, played.outcome.strict_success, versions(), notes
            )
        )

    def fill(
        self, controller: Controller, operator: str, episodes: int, seed: int, steps: int | None
    ) -> Recording:
        """Record until the folder holds this many episodes, or the operator quits."""
        held, discarded, terminal = len(self.saved), 0, self._session.terminal
        seed = max(
            [seed, *(episode.info.seed + 1 for episode in self.saved if episode.info.seed is not None)]
        )
        with suppress(Quit):
            while held < episodes:
                notify(f"Episode {held + 1} of {episodes}. {VERDICT_HELP * terminal.interactive}")
                played = self.play(controller, check_seed(seed), steps)
                (warn if played.late else notify)(str(played))
                verdict = played.verdict or terminal.choose(VERDICT_HELP, VERDICT_KEYS, Verdict.KEEP)
                if verdict is Verdict.QUIT:
                    break
                if verdict in (Verdict.DISCARD, Verdict.REDO) or not played.outcome.steps:
                    discarded += 1
                else:
                    self.keep(played, seed, operator, MARKS.get(verdict))
                    held += 1
                seed += verdict is not Verdict.REDO
        return Recording(self._folder, held, held - len(self.saved), discarded)

    def _add(self, transition: Transition) -> None:
        seen = self._wanted(transition.observation, transition.index)
        following = self._wanted(transition.next_observation, transition.index + 1)
        self._recorder.add(dataclasses.replace(transition, observation=seen, next_observation=following))

    def _wanted(self, observation: Observation, step: int) -> Observation:
        """Without the frames that only the policy or the live view asked for."""
        cameras = every(self._every, self._cameras)(step)
        return dataclasses.replace(
            observation,
            images={name: observation.images[name] for name in cameras},
            image_times={name: observation.image_times[name] for name in cameras},
        )
