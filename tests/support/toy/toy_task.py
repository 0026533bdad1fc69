import numpy as np
import torch

from sam3_triton import Detections
from sam3_triton.pipeline.job import Handler


class Meter(torch.nn.Module):
    def __init__(self, config, weights):
        super().__init__()
        self.scale = torch.nn.Buffer((weights / "meter").exact.read("scale", 1))

    def forward(self, fpn_feat_2, gain):
        return (fpn_feat_2.float().abs().mean() * self.scale * gain,)


class Measure(Handler):
    def answer(self, job):
        inputs = {
            "fpn_feat_2": job.features["fpn_feat_2"],
            "gain": torch.tensor([job.request.gain]),
        }
        level = self._runner.run("meter", inputs)["level"].cpu().numpy()
        nothing = np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int32)
        return Detections(*job.size, *nothing, ["level"], level)
