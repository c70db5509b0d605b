"""This package lets other programs use a policy: over the network, or as an ONNX file."""
