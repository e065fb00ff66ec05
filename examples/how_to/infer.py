"""Run an ONNX file on one batch."""

import sys

import numpy as np
import onnxruntime

ids = np.arange(12).reshape(2, 6)
session = onnxruntime.InferenceSession(sys.argv[1])
feeds = {"ids": ids, "mask": np.ones(ids.shape, np.float32)}
print(session.run(None, feeds)[0].shape)
