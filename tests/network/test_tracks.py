"""The full-size tracker against transformers, with SAM 2.1's weights on a photograph."""

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from support import sam2

from sam3_triton import Box, Point
from sam3_triton.contract import TRACKING
from sam3_triton.deployment import Deployment
from sam3_triton.export.onnx_files import cached_exports, ensure_exports
from sam3_triton.network.checkpoint import Checkpoint
from sam3_triton.pipeline.track.follower import Follower, Seen
from sam3_triton.pipeline.track.memories import Remembered, remember
from sam3_triton.runners import open_runner
from sam3_triton.verify.checks import stage_checks
from sam3_triton.verify.clip import Rehearsal
from sam3_triton.verify.expected import Expected, model_input
from sam3_triton.verify.reference import without_tf32
from sam3_triton.verify.report import BOUNDS, bounds_for
from sam3_triton.verify.samples import Sample
from sam3_triton.verify.track_reference import VideoRunner

FRAMES, WINDOW = 30, (440, 340)
SIZES = {"cuda": 1024, "cpu": 512}  # the same weights; 1024 px would take a core half an hour
# On the first frame: the coffee, the spoon, and the cup by a box.
OBJECTS = [(Point(290, 140),), (Point(355, 280), Point(400, 110)), (Box(170, 15, 245, 290),)]
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
ON_CPU, ON_GPU = pytest.mark.slow, pytest.mark.gpu


@pytest.fixture
def parts(tmp_path, device):
    folder, photograph = sam2.find()
    model = sam2.reference(folder, SIZES[device])
    sam2.save_as_sam3(model, tmp_path)
    return (
        model.to(device),
        Checkpoint.at(tmp_path, SIZES[device]),
        Image.open(photograph).convert("RGB"),
    )


def deployed(checkpoint, runtime, precision, device):
    precisions, files = dict.fromkeys(TRACKING, precision), {}
    if runtime == "onnx":
        ensure_exports(bundle := cached_exports(checkpoint, precisions))
        files = {name: str(graph.path) for name, graph in bundle.graphs.items()}
    places = str(checkpoint.tokenizer_file), str(checkpoint.folder)
    return Deployment(runtime, checkpoint.spec, device, precisions, *places, files, max_batch=1)


def pixels_of(image, device):
    return (((model_input(image, SIZES[device]) + 1) / 2 - MEAN) / DEVIATION).to(device)


def as_neck(levels):
    maps = (x.permute(1, 2, 0).unflatten(2, (int(len(x) ** 0.5), -1)) for x in levels)
    return {f"click_feat_{n}": x.contiguous() for n, x in enumerate(maps)}


def their_session(objects, device):
    from transformers import Sam2VideoInferenceSession

    session = Sam2VideoInferenceSession(
        inference_device=device, inference_state_device=device, dtype=torch.float32
    )
    for number, hints in enumerate(objects):
        rows = [
            [(x.x, x.y, 2), (x.x + x.w, x.y + x.h, 3)] if isinstance(x, Box) else [(x.x, x.y, 1)]
            for x in hints
        ]
        table = torch.tensor(rows, dtype=torch.float32).view(1, 1, -1, 3)
        points = table[..., :2] / torch.tensor(WINDOW) * SIZES[device]
        inputs = {"point_coords": points, "point_labels": table[..., 2].int()}
        session.add_point_inputs(session.obj_id_to_idx(number), 0, inputs)
    session.obj_with_new_inputs = list(range(len(objects)))
    return session


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("device", "count"),
    [pytest.param("cpu", 2, marks=ON_CPU), pytest.param("cuda", 3, marks=ON_GPU)],
)
@torch.no_grad()
def test_clicked_objects_are_followed_through_a_pan(parts, device, count, precision):
    model, checkpoint, photograph = parts
    runner = open_runner(deployed(checkpoint, "torch", precision, device), TRACKING)
    objects, rules = OBJECTS[:count], checkpoint.spec.tracker
    session, pasts, ious, centres = their_session(objects, device), [()] * count, [], []
    for number in range(FRAMES):
        left, top = 5 * number, 2 * number
        frame = photograph.crop((left, top, left + WINDOW[0], top + WINDOW[1]))
        with without_tf32():
            wanted = model(session, frame=pixels_of(frame, device))
        features = as_neck(session.cache.get_vision_features(number)["vision_feats"])

        follower = Follower(runner, rules, features, WINDOW, count)
        seen = Seen.join(
            follower.follow(pasts, [()] * count, number) if number else follower.click(objects)
        )
        memories = follower.memorise(seen.logits, [not number] * count)
        pasts = [
            remember(past, Remembered(number, memory, pointer, not number), rules)
            for past, memory, pointer in zip(pasts, memories, seen.pointers, strict=True)
        ]

        ours, theirs = (
            F.interpolate(x, WINDOW[::-1], mode="bilinear")[:, 0].cpu() > 0
            for x in (seen.logits[:, None], wanted.pred_masks)
        )
        assert theirs.sum((1, 2)).min() > 1000, "these are to be real objects"
        ious.append((ours & theirs).sum((1, 2)) / (ours | theirs).sum((1, 2)))
        centres.append(ours[0].nonzero().float().mean(0) + torch.tensor([top, left]))
        gap = (seen.presence - wanted.object_score_logits.flatten()).abs().max()
        print(f"frame {number}: IoU {ious[-1].min():.4f}, presence within {gap:.3f}", flush=True)
    ious, drift = torch.stack(ious), (torch.stack(centres) - centres[0]).abs().max()
    print(f"{precision}: mean IoU {ious.mean():.5f}, least {ious.min():.5f}, drift {drift:.1f} px")
    assert ious.min() >= BOUNDS[precision].iou
    assert drift < 5  # it stays on its spot of the photograph


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("runtime", "device"),
    [pytest.param("onnx", "cpu", marks=ON_CPU), pytest.param("torch", "cuda", marks=ON_GPU)],
)
@torch.no_grad()
def test_the_gate_passes_each_stage(parts, runtime, device, precision):
    model, checkpoint, photograph = parts
    deployment = deployed(checkpoint, runtime, precision, device)

    def neck(image):
        levels = model.get_image_features(pixels_of(image, device)[None]).fpn_hidden_states
        return as_neck([level.cpu() for level in levels])

    sample, rules = Sample("photograph", photograph, ()), checkpoint.spec.tracker
    cases = Rehearsal(VideoRunner(model), rules, sample, neck(photograph), neck).cases(4)
    runner, bounds = open_runner(deployment, TRACKING), bounds_for(deployment.info())
    checks = list(stage_checks(runner, Expected(cases, []), bounds, published=False))
    print(*checks, sep="\n")
    assert len(checks) == 7 and all(check.passed for check in checks)
