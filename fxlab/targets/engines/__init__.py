"""Lowering to inference engines: FX partition → ONNX → ONNX Runtime, TensorRT or an engine of your own."""
