"""Policies for other languages: an ONNX graph, or an SQL expression."""
