"""The task of following objects through the frames of a stream."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from sam3_triton.contract import BACKBONE_FEATURES, CLICK_NECK, TRACKER, axis_ranges
from sam3_triton.detections import Detections
from sam3_triton.errors import Unsupported
from sam3_triton.limits import Limits
from sam3_triton.pipeline import prompting
from sam3_triton.pipeline.job import Handler, Job
from sam3_triton.pipeline.phrases import Phrases
from sam3_triton.pipeline.tokenizer import Tokenizer
from sam3_triton.pipeline.track.finder import Finder, Sought
from sam3_triton.pipeline.track.follower import Follower
from sam3_triton.pipeline.track.frame import Passage
from sam3_triton.pipeline.track.streams import Place, Scene
from sam3_triton.prompts import Prompt, identity
from sam3_triton.request import TrackRequest
from sam3_triton.runners.base import settle


@dataclass
class TrackJob(Job):
    request: TrackRequest
    place: Place | None = None
    limits: Limits = field(default_factory=Limits)


class Follow(Handler):
    job_type = TrackJob
    needs_backbone = True

    @cached_property
    def _phrases(self) -> Phrases:
        length = self._deployment.spec.text_length
        return Phrases(self._runner, Tokenizer(self._deployment.tokenizer, length))

    def look_up(self, job: TrackJob, limits: Limits) -> None:
        if job.place is None:
            raise Unsupported(f"a frame belongs to a stream: use `track`, or the model {TRACKER}")
        job.place.has_lane.set()
        job.limits, job.needs_pyramid = limits, job.place.may_detect
        limits.check_object_count(len(job.request.objects))

    def answer(self, job: TrackJob) -> Detections:
        assert job.place and job.backbone is not None
        spec = self._deployment.spec
        with self._turn, job.watch("neck"):
            features = self._runner.run(CLICK_NECK, {BACKBONE_FEATURES: job.backbone})
        batch = axis_ranges(spec, self._deployment.max_batch)["tracks"].max
        follower = Follower(self._runner, spec.tracker, features, job.size, batch)
        return job.place.advance(
            job.request.frame_number, partial(self._advance, job, job.place, follower)
        )

    def _advance(
        self, job: TrackJob, place: Place, follower: Follower, scene: Scene
    ) -> tuple[Scene, Detections]:
        request, options, spec = job.request, place.options, self._deployment.spec
        scene = replace(scene, sought=scene.sought + self._newly_sought(job, scene, options))
        time = place.arrived if request.time is None else request.time
        frame = Passage(job, options, scene, time, spec, follower, self._turn)
        frame.follow()
        sought = () if request.seeds_only else scene.sought
        found = Finder(self._runner, spec, self._turn).find(
            job, sought, options.untracked, scene.depth
        )
        settled = frame.settle(found)
        settle(self._runner.device)  # the next frame reads these memories on another CUDA stream
        return settled

    def _newly_sought(
        self, job: TrackJob, scene: Scene, options: TrackRequest
    ) -> tuple[Sought, ...]:
        """A prompt that the stream has already may be sent again."""
        known = {identity(x.prompt) for x in scene.sought}
        new: dict[object, Prompt] = {}
        for prompt in job.request.prompts:
            if identity(prompt) not in known:
                new.setdefault(identity(prompt), prompt)
        if not (prompts := list(new.values())):
            return ()
        job.limits.check_prompt_count(len(known) + len(prompts))
        for prompt in prompts:
            if prompt.exemplar:
                prompting.check_exemplar(prompt.exemplar, self._deployment.spec)
        texts = self._phrases.look_up(prompts, use_cache=True)
        with self._turn, job.watch("text"):
            self._phrases.encode([texts])
        usual = self._deployment.spec.tracker.score_threshold_detection
        return tuple(
            Sought(
                prompt,
                texts.tokens[ids],
                next(x for x in (prompt.conf, options.conf, usual) if x is not None),
            )
            for prompt, ids in zip(prompts, texts.ids, strict=True)
        )
