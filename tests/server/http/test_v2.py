import gzip
import json

import numpy as np
import pytest
from support.scenes import SCENE
from support.servers import metric, wait_for

INFER = "/v2/models/pipeline/infer"


def tensor(name, datatype, data, shape=None, **more):
    shape = [1, len(data)] if shape is None else shape
    return {"name": name, "datatype": datatype, "shape": shape, "data": data, **more}


IMAGE = tensor("image", "UINT8", list(SCENE.read_bytes()))
PROMPT = tensor("prompts", "BYTES", ["circle"])


@pytest.mark.parametrize(
    ("binary", "compression"), [(True, None), (False, "gzip"), (True, "deflate")]
)
def test_the_stock_http_client_works(server, binary, compression):
    triton = pytest.importorskip("tritonclient.http")
    inputs = []
    for given, dtype in (IMAGE, np.uint8), (PROMPT, object):
        inputs.append(triton.InferInput(given["name"], given["shape"], given["datatype"]))
        inputs[-1].set_data_from_numpy(np.array([given["data"]], dtype), binary_data=binary)
    with triton.InferenceServerClient(server.http.removeprefix("http://")) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("pipeline", "1") and not client.is_model_ready("decoder")
        assert client.get_server_metadata()["name"] == "triton"
        assert client.get_model_metadata("pipeline")["inputs"][0]["name"] == "image"
        assert "model_info" in client.get_model_config("pipeline")["parameters"]
        reply = client.infer(
            "pipeline",
            inputs,
            model_version="1",
            outputs=[triton.InferRequestedOutput("boxes", binary_data=binary)],
            request_id="mine",
            request_compression_algorithm=compression,
            response_compression_algorithm=compression,
        )
    assert reply.as_numpy("boxes").shape == (1, 3, 4) and reply.get_response()["id"] == "mine"


def test_a_valid_request_of_5_mb_works_as_curl_d_sends_it(http):
    image = tensor(
        "image", "UINT8", [IMAGE["data"] + [255] * 1_000_000], [1, len(IMAGE["data"]) + 1_000_000]
    )
    body = json.dumps({"inputs": [image, PROMPT]})
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert len(body) > 5_000_000 and http.post(INFER, content=body, headers=headers).is_success


@pytest.mark.parametrize(
    "path",
    [
        "/v2/repository/index",
        "/v2/repository/models/pipeline/unload",
        "/v2/systemsharedmemory/status",
        "/v2/cudasharedmemory/region/a/unregister",
        "/v2/logging",
        "/v2/trace/setting",
        "/v2/models/stats",
        "/v2/models/pipeline/stats",
        "/v2/models/pipeline/generate",
        "/v2/models/pipeline/trace/setting",
        "/v2/models/%2e%2e/config",
        "/v2/models/pipeline/versions/%2e%2e/config",
        "/docs/redoc.standalone.js",
    ],
)
def test_nothing_else_passes_through(http, path):
    for reply in http.get(path), http.post(path, json={}):
        assert reply.status_code in (404, 405) and reply.json()["error"]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([tensor("image", "UINT8", [1], [1, 2**30])], "its data has 1 values"),
        ([tensor("image", "UINT8", [], [1, 0, 2**30, 2**30])], "too large"),
        ([tensor("image", "UINT8", [1], [1, -1])], "cannot read inputs.0.shape.1"),
        ([tensor("image", "UINT8", [256])], "a value that is not UINT8"),
        ([tensor("image", "UINT8", [[[1]]])], "a value that is not UINT8"),
        ([IMAGE, tensor("conf", "FP32", [1e300])], "a value that is not FP32"),
        ([tensor("image", "UINT8", None, [1, 5])], "needs either data or"),
        ([tensor("image", "UINT8", None, [1, 5], parameters={"binary_data_size": 5})], "0 bytes"),
        ([tensor("image", "UINT8", None, [1, 5], parameters={"binary_data_size": 4})], "is 4"),
        ([IMAGE | {"parameters": {"shared_memory_region": "a"}}], "shared_memory_region"),
        ([tensor("image", "FP16", [1.0])], "FP16"),
        ([tensor("image", "INT32", [1]), PROMPT], "INT32"),
        ([tensor("image", "UINT8", [1, 2], [2, 1])], "leading axis of 2"),
        ([tensor("image", "UINT8", [], [0, 1])], "leading axis cannot be 0"),
        ([tensor("image", "UINT8", [1], [])], "image"),
        ([tensor("image", "UINT8", []), PROMPT], "the image is empty"),
        ([IMAGE, IMAGE], "image"),
        ([IMAGE, tensor("prompt", "BYTES", ["circle"])], "prompt"),
        ([PROMPT], "no input named image"),
        ([IMAGE], "0 prompts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_tensors_are_the_callers_fault(http, inputs, message):
    reply = http.post(INFER, json={"inputs": inputs})
    assert reply.status_code == 400 and message in reply.json()["error"], reply.text


@pytest.mark.parametrize(
    ("body", "headers", "status", "message"),
    [
        (b"[" * 100_000, {}, 400, "cannot read the body"),
        (b"{}", {"Inference-Header-Content-Length": "3"}, 400, "the body has 2 bytes"),
        (b"{}", {"Inference-Header-Content-Length": "-1"}, 400, "the body has 2 bytes"),
        (b"{}", {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
        (gzip.compress(b"{}")[:-4], {"Content-Encoding": "gzip"}, 400, "truncated"),
        (b"{}", {"Content-Encoding": "br"}, 415, "use gzip or deflate"),
        (b" " * 16_000_001, {}, 413, "16,000,001 bytes; the limit is 16,000,000"),
    ],
    ids=range(7),
)
def test_a_wrong_body_is_explained(http, body, headers, status, message):
    reply = http.post(INFER, content=body, headers=headers)
    assert reply.status_code == status and message in reply.json()["error"]


def test_the_metrics_port_has_tritons_metrics_and_ours(server, http):
    wanted = [
        ("nv_inference_request_success", {"model": "pipeline"}),
        ("sam3_http_requests", {"route": "/v1/segment", "status": "200"}),
    ]
    before = [metric(server, name, **labels) for name, labels in wanted]
    http.segment(prompt="circle").raise_for_status()
    for (name, labels), count in zip(wanted, before, strict=True):
        wait_for(lambda: metric(server, name, **labels) > count)  # noqa: B023
