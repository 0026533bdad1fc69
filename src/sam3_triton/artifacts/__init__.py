"""ONNX files and plans on disk: their manifests, tensors and Triton configs. Needs no torch."""
