"""Compile FOLDER/model.pt2 with ExecuTorch's Arm backend, by the steps of its manual, and write FOLDER/result.json.

Arguments: FOLDER SECONDS TARGET SYSTEM_CONFIG MEMORY_MODE [VELA_FLAG...]. It gives up after SECONDS of CPU time,
unless that is 0. To make its environment:

    python -m venv ENV
    ENV/bin/pip install torch==2.13.0 "executorch[ethos-u]==1.5.1"
    ENV/bin/pip install --no-deps ethos-u-vela==5.2.0
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from benchmarks.peers.shared import cpu_seconds, small_model


def compile_exported(exported, samples, spec):
    calls = [((), sample) if isinstance(sample, dict) else (sample, {}) for sample in samples]
    quantizer = EthosUQuantizer(spec)
    quantizer.set_global(get_symmetric_quantization_config())
    observed = prepare_pt2e(exported.module(check_guards=False), quantizer)
    with torch.no_grad():
        for args, kwargs in calls:
            observed(*args, **kwargs)
    quantized = torch.export.export(convert_pt2e(observed), *calls[0])
    edge = to_edge_transform_and_lower(
        quantized, partitioner=[EthosUPartitioner(spec)], compile_config=EdgeCompileConfig(_check_ir_validity=False)
    )
    return edge.to_executorch(ExecutorchBackendConfig(extract_delegate_segments=False))


def main(folder, patience, target, system_config, memory_mode, *flags):
    folder = Path(folder)
    spec = EthosUCompileSpec(target, system_config, memory_mode, extra_flags=list(flags))
    model, samples = small_model()
    compile_exported(torch.export.export(model, samples[0]), samples, spec)

    spec.dump_intermediate_artifacts_to(str(folder / "vela"))  # Keeps Vela's summary.
    exported, samples = torch.export.load(folder / "model.pt2"), torch.load(folder / "samples.pt")
    start = cpu_seconds()

    def give_up(*_):
        result = {"seconds": cpu_seconds() - start, "whole": False, "finished": False}
        (folder / "result.json").write_text(json.dumps(result))
        os._exit(0)

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, float(patience))
    program = compile_exported(exported, samples, spec)
    seconds = cpu_seconds() - start

    (plan,) = program.executorch_program.execution_plan
    on_cpu = [operator.name for operator in plan.operators if not operator.name.startswith("quantized_decomposed")]
    whole = len(plan.delegates) == 1 and not on_cpu
    (folder / "result.json").write_text(json.dumps({"seconds": seconds, "whole": whole, "finished": True}))


if __name__ == "__main__":
    main(*sys.argv[1:])
