"""Asks the server at the first argument about the second, in each way. Prints JSON."""

import json
import sys
from pathlib import Path

import numpy as np
from toy_contract import MeasureRequest

from sam3_triton import Client, Unsupported
from sam3_triton.client.grpc import GrpcTransport
from sam3_triton.client.transport import Address

url, image = sys.argv[1], Path(sys.argv[2]).read_bytes()
tensors = {
    "image": np.frombuffer(image, np.uint8)[None],
    "task": np.array([[b"measure"]], object),
    "gain": np.float32([[5]]),
}
with Client(url) as client:
    said = {"tasks": client.info().tasks, "circles": len(client.segment(image, "circle"))}
    try:
        requests = MeasureRequest(image), MeasureRequest(image, gain=3)
        answers = [client.run(request) for request in requests]
        said["encoded again"] = ["vision" in answer.timings for answer in answers]
        stock = GrpcTransport(Address.parse(url))
        plain = stock.run(stock.infer("pipeline", tensors), 60)["best_scores"]
        said["levels"] = [*(answer.best_scores.item() for answer in answers), plain.item()]
    except Unsupported as error:
        said["refused"] = str(error)
print(json.dumps(said))
