"""Compile a small CNN for a CPU, with any batch size, and load it again."""

import torch
from digits import trained

import requant

digits = trained()
batches = torch.cat(digits.calibration).split(8)
free_batch = ({0: torch.export.Dim("batch")},)
requant.compile(digits.model, batches, target="cpu", dynamic_shapes=free_batch).save("out/cpu")

compiled = requant.load("out/cpu")
print(compiled.report)
digits.compare(compiled)
print("Saved in out/cpu")
