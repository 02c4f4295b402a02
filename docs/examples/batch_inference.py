"""Spreads batch inference over a Dask cluster: batch_inference.py [SCHEDULER]."""

import sys
from typing import Any

import numpy as np
import onnx
from dask.distributed import Client

import warpfold


def classify(batch: Any, model: warpfold.Model, softmax: warpfold.Kernel) -> Any:
    (logits,) = model.run({"x": batch}, threads=1)
    return softmax(logits, threads=1)


def main() -> None:
    random = np.random.default_rng(0)
    weights = random.normal(size=(64, 10)).astype(np.float32)
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        linear (float[batch, 64] x) => (float[batch, 10] logits) { logits = MatMul(x, w) }""")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    model = warpfold.Model.from_files({"linear.onnx": proto.SerializeToString()})
    softmax = warpfold.compile(warpfold.operator("softmax", [[warpfold.Var("batch"), 10]]))
    batches = [random.normal(size=(100 + i, 64)).astype(np.float32) for i in range(16)]

    local = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with Client(sys.argv[1]) if sys.argv[1:] else Client(**local) as client:
        # Each worker unpickles the two once, and keeps them for all its batches.
        sent = client.scatter([model, softmax], broadcast=True)
        results = client.gather(client.map(classify, batches, model=sent[0], softmax=sent[1]))
        workers = len(client.nthreads())

    for batch, result in zip(batches, results, strict=True):
        powers = np.exp((batch @ weights).astype(np.float64))
        np.testing.assert_allclose(result, powers / powers.sum(1, keepdims=True), atol=1e-5)
    print(f"{len(batches)} batches on {workers} workers: all match")


if __name__ == "__main__":
    main()
