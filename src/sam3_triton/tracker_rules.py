"""How a checkpoint wants its objects followed. Exports and builds keep these in their manifests."""

from dataclasses import dataclass

_ANCHORS = 4  # where a checkpoint sets no bound


@dataclass(frozen=True)
class TrackerRules:
    """The names and defaults are those of transformers' `Sam3VideoConfig` and its tracker's."""

    score_threshold_detection: float = 0.5
    det_nms_thresh: float = 0.1
    new_det_thresh: float = 0.7
    assoc_iou_thresh: float = 0.1  # from which a detection is of a known object
    trk_assoc_iou_thresh: float = 0.5  # from which it bears that object's track out
    max_num_objects: int = 10000
    fill_hole_area: int = 16

    hotstart_delay: int = 15  # frames of a new track's trial
    hotstart_unmatch_thresh: int = 8
    hotstart_dup_thresh: int = 8

    suppress_unmatched_only_within_hotstart: bool = True  # or hide one whose credit has run out
    init_trk_keep_alive: int = 30
    max_trk_keep_alive: int = 30
    min_trk_keep_alive: int = -1
    decrease_trk_keep_alive_for_empty_masklets: bool = False
    suppress_overlapping_based_on_recent_occlusion_threshold: float = 0.7

    recondition_every_nth_frame: int = 16
    recondition_on_trk_masks: bool = True
    high_conf_thresh: float = 0.8
    high_iou_thresh: float = 0.8

    num_maskmem: int = 7
    max_cond_frame_num: int = _ANCHORS
    max_object_pointers_in_encoder: int = 16
    multimask_output_in_sam: bool = True
    multimask_output_for_tracking: bool = True
    multimask_min_pt_num: int = 0
    multimask_max_pt_num: int = 1

    @property
    def anchors(self) -> int:
        """How many conditioning frames a track keeps: those on which it was sure of its object."""
        return self.max_cond_frame_num if self.max_cond_frame_num > 0 else _ANCHORS

    @property
    def most_memories(self) -> int:
        return self.anchors + self.num_maskmem - 1

    @property
    def most_pointers(self) -> int:
        return self.anchors + self.max_object_pointers_in_encoder - 1

    def takes_a_guess(self, points: int, first_sight: bool) -> bool:
        """Whether the best of three masks is the answer to so many points."""
        allowed = self.multimask_output_in_sam and (
            first_sight or self.multimask_output_for_tracking
        )
        return allowed and self.multimask_min_pt_num <= points <= self.multimask_max_pt_num
