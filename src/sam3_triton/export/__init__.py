"""Making ONNX files and TensorRT plans."""
