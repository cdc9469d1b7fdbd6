"""Run a script under torchrun, on this machine's loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def on_two_ranks(script, folder):
    """The script gets `folder` as its argument."""
    if sys.platform != "linux":
        pytest.skip("names Linux's loopback interface")
    (folder / "rank.py").write_text(script)
    paths = os.pathsep.join(filter(None, (str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}
    launch = "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = [sys.executable, "-m", "torch.distributed.run", *launch, folder / "rank.py", folder]
    subprocess.run(command, check=True, env=environment)
