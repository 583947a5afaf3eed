"""Converts a fitted predictor to an ONNX model, with a model card and an example."""
