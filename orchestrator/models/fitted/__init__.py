"""A classifier that lasts: fitted once, then saved, extended, evaluated, served or exported.

It is a chain of ONNX graphs, so that only fitting needs PyTorch.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads it as it is imported
