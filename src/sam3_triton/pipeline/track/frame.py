"""One frame's way through the tracker."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from sam3_triton import hints
from sam3_triton.contract import ModelSpec
from sam3_triton.detections import Detections
from sam3_triton.errors import InvalidInput
from sam3_triton.masks.rle import Packed
from sam3_triton.pipeline import mask_rle
from sam3_triton.pipeline.job import Job, finite
from sam3_triton.pipeline.track import masks
from sam3_triton.pipeline.track.fates import RECORD, Fates, Judge, Track
from sam3_triton.pipeline.track.finder import Findings, Row
from sam3_triton.pipeline.track.follower import Follower, Seen, own_rows
from sam3_triton.pipeline.track.memories import Remembered, remember
from sam3_triton.pipeline.track.streams import Scene
from sam3_triton.prompts import BOX_LABEL, Box
from sam3_triton.request import BY_HAND, Seed, TrackRequest
from sam3_triton.runners.base import Download, upload

_SEED_LEVEL = 0.5  # the logit from which a detection's pixel seeds a track


class Passage:
    """Call `follow`, then `settle`. The constructor checks the request against the scene."""

    def __init__(
        self,
        job: Job,
        options: TrackRequest,
        scene: Scene,
        time: float,
        spec: ModelSpec,
        follower: Follower,
        turn: AbstractContextManager[object],
    ) -> None:
        request: TrackRequest = job.request
        self._job, self._options, self._scene, self._time = job, options, scene, time
        self._rules, self._follower, self._turn = spec.tracker, follower, turn
        self._device, self._side = follower.device, spec.grid * 4
        self._next_id = max(scene.next_id, request.next_id, *(x.id + 1 for x in request.seeds))

        gone = {*request.remove_ids, *(seed.id for seed in request.seeds)}
        if unknown := [x for x in request.remove_ids if x >= self._next_id]:
            raise InvalidInput(f"there has been no track {unknown[0]} to remove")
        kept = [copy(track) for track in scene.tracks if track.id not in gone]
        named = list(zip(request.object_ids, hints.within(request.objects, *job.size), strict=True))
        self._corrections = {owner: own for owner, own in named if owner}
        if unknown := [x for x in self._corrections if x not in (track.id for track in kept)]:
            raise InvalidInput(f"there is no track {unknown[0]} to correct, or it has ended")
        added = [own for owner, own in named if not owner]
        # Clicks refine what a track remembers. A box says where its whole object is, so it forgets.
        boxed = {x: own for x, own in named if x and any(isinstance(hint, Box) for hint in own)}
        afresh = [replace(track, past=()) for track in kept if track.id in boxed]
        going_on = [track for track in kept if track.id not in boxed]
        self._resting, self._followed = (kept, []) if request.seeds_only else ([], going_on)
        self._clicks = [*(boxed[track.id] for track in afresh), *added]
        if (count := len(kept) + len(added) + len(request.seeds)) > options.max_objects:
            raise InvalidInput(
                f"the stream would have {count} objects; its max_objects is {options.max_objects}"
            )
        for seed in request.seeds:
            if not BY_HAND <= seed.prompt < len(scene.sought) or not 0 <= seed.score <= 1:
                raise InvalidInput(
                    f"the seed of track {seed.id} needs a score from 0 to 1, and the index of one "
                    f"of the stream's {len(scene.sought)} prompts, or {BY_HAND}"
                )
        self._seeds = [masks.seed_logits(seed, *job.size, self._side) for seed in request.seeds]
        self._tracks = [
            *self._followed,
            *afresh,
            *(self._new_track(BY_HAND, 0.0, False) for _ in added),
            *map(self._seeded, request.seeds),
        ]
        for track in (*self._followed, *afresh):
            track.age += 1

    def follow(self) -> None:
        """Only queues work, which the GPU does while the host waits for the detections."""
        follower, followed = self._follower, self._followed
        corrections = [self._corrections.get(track.id, ()) for track in followed]
        with self._turn, self._job.watch("tracker"):
            parts = follower.follow([x.past for x in followed], corrections, self._scene.frames)
            parts += follower.click(self._clicks)
            parts += (
                follower.seed(upload(torch.stack(self._seeds), self._device)) if self._seeds else []
            )
            shapes = (self._side, self._side), (), (), (0,), ()
            seen = (
                Seen.join(parts)
                if parts
                else Seen(*(torch.empty(0, *x, device=self._device) for x in shapes))
            )
            self._seen = seen._replace(
                logits=masks.cleaned(seen.logits, self._rules.fill_hole_area)
            )

    def settle(self, found: Findings) -> tuple[Scene, Detections]:
        fates, sureness = self._judge(found)
        known, candidates = len(self._tracks), found.candidates
        on_trial = self._rules.hotstart_delay > 0
        born = [
            self._new_track(int(candidates.prompts[x]), float(candidates.scores[x]), on_trial)
            for x in fates.born
        ]
        rows = [row for row in range(known) if row not in fates.ended]
        tracks = [*(self._tracks[row] for row in rows), *born]
        sureness = [*(sureness[row] for row in rows), *(track.score for track in born)]

        with self._turn, self._job.watch("memory"):
            shown, remembered, pointers = self._masks(found, fates, rows)
            prompted = [
                row >= len(self._followed) or self._tracks[row].id in self._corrections
                for row in rows
            ] + [True] * len(born)
            anchors = [row in fates.anchored for row in rows] + [False] * len(born)
            memories = self._follower.memorise(remembered, prompted)
            for track, memory, pointer, *sure in zip(
                tracks, memories, pointers, prompted, anchors, strict=True
            ):
                track.past = remember(
                    track.past,
                    Remembered(self._scene.frames, memory, pointer, any(sure)),
                    self._rules,
                )
            shown = masks.kept_apart(shown, [track.prompt for track in tracks], sureness)
        with self._job.watch("masks"):
            texts, boxes = mask_rle.outline(shown, *self._job.size[::-1])

        withheld = {self._tracks[row].id for row in fates.withheld}
        in_view = [
            Row(track.id, track.prompt, track.score, box, text)
            for track, box, text in zip(tracks, boxes, texts, strict=True)
            if box[2] and track.id not in withheld
        ]
        scene = replace(
            self._scene,
            frames=self._scene.frames + 1,
            tracks=(*self._resting, *tracks),
            next_id=self._next_id,
            has_clicks=self._scene.has_clicks or any(x.prompt == BY_HAND for x in self._tracks),
            depth=found.depth,
        )
        return scene, self._answer(scene, in_view, found, self._warnings(fates, in_view))

    def _new_track(self, prompt: int, score: float, on_trial: bool, known_id: int = 0) -> Track:
        number, self._next_id = known_id or self._next_id, self._next_id + (not known_id)
        credit = self._rules.init_trk_keep_alive
        return Track(number, prompt, score, self._time, on_trial, credit)

    def _seeded(self, seed: Seed) -> Track:
        if len(seed.trial) not in (0, RECORD) or not all(0 <= x < 2**30 for x in seed.trial):
            raise InvalidInput(f"the seed of track {seed.id} has a damaged trial record")
        track = self._new_track(seed.prompt, seed.score, False, seed.id)
        return track.resumed(seed.trial) if seed.trial else track

    def _judge(self, found: Findings) -> tuple[Fates, list[float]]:
        """Also how sure the tracker is that each object is in view."""
        seen = self._seen
        with self._turn:
            shared = Download(masks.shared_pixels(torch.cat([seen.logits, found.logits])))
            numbers = Download(torch.stack([seen.quality, seen.presence, seen.sums]))
        quality, presence, _ = finite(numbers.wait().numpy())
        for row, track in enumerate(self._tracks[: len(self._followed) + len(self._clicks)]):
            track.on_trial &= track.id not in self._corrections
            track.score = float(quality[row]) if track.prompt == BY_HAND else track.score
        judge = Judge(
            self._rules,
            self._options,
            self._scene.frames,
            self._time,
            self._tracks,
            found.candidates,
            shared.wait().numpy(),
        )
        fates = Fates() if self._job.request.seeds_only else judge.decide(presence)
        return fates, torch.tensor(presence).double().sigmoid().tolist()

    def _masks(
        self, found: Findings, fates: Fates, rows: list[int]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Logits to show and to remember, and pointers: of these rows, then of the newborn."""
        shown, seeds = (
            self._seen.logits,
            torch.where(found.logits >= _SEED_LEVEL, masks.SURE, -masks.SURE),
        )
        for row in fates.blanked:
            shown[row] = -masks.SURE
        remembered = shown.clone()
        for row, vouching in fates.anchored.items():
            shown[row] = found.logits[vouching]
            if not self._rules.recondition_on_trk_masks:
                remembered[row] = seeds[vouching]
        kept = self._index(rows)
        prompts = [self._tracks[row].prompt for row in rows]
        shown, remembered = shown[kept], masks.without_crowded_out(remembered[kept], prompts)
        pointers = own_rows(self._seen.pointers[kept])
        if fates.born:
            born = self._index(fates.born)
            shown = torch.cat(
                [shown, masks.cleaned(found.logits[born], self._rules.fill_hole_area)]
            )
            remembered = torch.cat([remembered, seeds[born]])
            pointers += own_rows(Seen.join(self._follower.seed(seeds[born])).pointers)
        return shown, remembered, pointers

    def _index(self, rows: Sequence[int]) -> Tensor:
        return upload(torch.tensor(rows, dtype=torch.int64), self._device)

    def _warnings(self, fates: Fates, in_view: list[Row]) -> list[str]:
        clicked = self._tracks[len(self._followed) :][: len(self._clicks)]
        warnings = [
            f"track {track.id} has an empty mask; correct it with more hints"
            for track in clicked
            if track.id not in (row.id for row in in_view)
        ]
        if fates.dropped:
            most = min(self._options.max_objects, self._rules.max_num_objects)
            warnings.append(
                f"the limit of {most} objects was reached, so the weakest are not tracked; "
                "raise max_objects"
            )
        return warnings

    def _answer(
        self, scene: Scene, in_view: list[Row], found: Findings, warnings: list[str]
    ) -> Detections:
        labels = [x.prompt.label for x in scene.sought] + [BOX_LABEL] * scene.has_clicks
        best = found.best_scores or [0.0] * len(scene.sought)
        best += [
            max((x.score for x in in_view if x.prompt == BY_HAND), default=0.0)
        ] * scene.has_clicks
        in_view, untracked = (
            sorted(x, key=lambda row: -row.score) for x in (in_view, found.untracked)
        )
        rows = in_view[: self._options.max_detections] + untracked
        on_trial = sorted((x for x in scene.tracks if x.on_trial), key=lambda x: x.id)
        return Detections(
            *self._job.size,
            boxes=np.array([row.box for row in rows], np.float32).reshape(-1, 4),
            scores=np.array([row.score for row in rows], np.float32),
            prompt_indexes=np.array([row.prompt % len(labels) for row in rows], np.int32),
            prompt_labels=labels,
            best_scores=np.array(best, np.float32),
            rles=cast(list[str], Packed([row.rle for row in rows]))
            if self._options.masks
            else None,
            warnings=list(dict.fromkeys(found.warnings + warnings)),
            ids=np.array([row.id for row in rows], np.int32),
            live_ids=np.array(sorted(track.id for track in scene.tracks), np.int32),
            trial_ids=np.array([x.id for x in on_trial], np.int32),
            trial_records=np.array([x.record for x in on_trial], np.int32).reshape(-1, RECORD),
        )
