"""Weights files: PyTorch's and safetensors in, safetensors and ONNX out. Reading needs only NumPy."""
