"""Exports and plans of the demo model. Each is made once in a test run, and kept in its cache.

The files are shared: `shutil.copytree` a folder before you change it.
"""

from functools import cache
from pathlib import Path

from sam3_triton.contract import DECODER
from sam3_triton.deployment import ModelOptions
from sam3_triton.export.target import Target
from sam3_triton.provision.materials import materialise


@cache
def exported(precision="fp32"):
    """The deployment for the `onnx` runtime on the CPU, with weights; the gate has not seen it."""
    return materialise(ModelOptions("demo", "onnx", precision=precision, device="cpu"))


def export_folder(precision="fp32"):
    """What `sam3 export` writes. As a checkpoint, it has no weights."""
    return Path(exported(precision).files[DECODER]).parent


@cache
def build_folder(precision="fp16"):
    """What `sam3 build` writes, but for `pipeline`. With TensorRT-RTX it needs no GPU."""
    from sam3_triton.export import folders, plans
    from sam3_triton.host.cache import cache_dir

    folder = cache_dir("test-builds", precision)
    plans.build_to(folder, folders.open_onnx(export_folder(precision)), Target.here())
    return folder


def built(precision="fp16"):
    """The deployment of those plans. Good for configs and repositories; it needs a GPU to run."""
    from sam3_triton.contract import MAX_IMAGES
    from sam3_triton.export import folders
    from sam3_triton.provision import materials

    bundle = folders.open_plans(build_folder(precision))
    return materials.to_deployment(bundle, "tensorrt", "cuda", MAX_IMAGES)


def published_folder():
    """FP16 files with the tensors that others publish, from transformers' own modules."""
    from sam3_triton.host.cache import build_once, cache_dir
    from support.published import export_published

    return build_once(cache_dir("test-published"), export_published)


def assert_config_fits(config, onnx_file, exact=True):
    """Names, types and shapes. Unless `exact`, the config may fix what the graph leaves open."""
    import onnx
    from tritonclient.grpc.model_config_pb2 import DataType

    graph = onnx.load(onnx_file).graph
    renamed = {"FLOAT": "FP32", "FLOAT16": "FP16"}
    for tensors, ports in ((config.input, graph.input), (config.output, graph.output)):
        assert [tensor.name for tensor in tensors] == [port.name for port in ports]
        for tensor, port in zip(tensors, ports, strict=True):
            kind = onnx.TensorProto.DataType.Name(port.type.tensor_type.elem_type)
            assert DataType.Name(tensor.data_type) == f"TYPE_{renamed.get(kind, kind)}"
            listed = [-1] * (config.max_batch_size > 0) + list(tensor.dims)
            for size, dim in zip(listed, port.type.tensor_type.shape.dim, strict=True):
                assert size == (dim.dim_value or (-1 if exact else size)), tensor.name
