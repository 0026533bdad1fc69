"""Graphs that give wrong answers."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

BY_BATCH = "the batch size"


def corrupt(source, target, output, factor):
    """A copy of the graph with one output multiplied by a number, or by its batch size."""
    model = onnx.load(source)
    graph, sound = model.graph, f"{output}_sound"
    for names in (names for node in graph.node for names in (node.input, node.output)):
        names[:] = [sound if name == output else name for name in names]
    if factor == BY_BATCH:
        graph.node.append(helper.make_node("Shape", [sound], ["factor"], end=1))
    else:
        graph.initializer.append(numpy_helper.from_array(np.float32([factor]), "factor"))
    graph.node.append(helper.make_node("CastLike", ["factor", sound], ["factor_cast"]))
    graph.node.append(helper.make_node("Mul", [sound, "factor_cast"], [output]))
    onnx.save(model, target)
    return str(target)
