"""Run what an Ethos-U board runs: Vela's command stream and compressed weights.

The format is from Arm's register definitions, and the arithmetic from what Vela assumes of the chip. No kernel is
shared with the simulator, so the two check each other. Not modelled: BLOCKDEP and the sizes of internal buffers.

`Interpreter(StreamProgram.from_npz(data))` is an engine. `Interpreter.execute` runs on memory that the caller holds.
"""

from requant.targets.ethos_u.stream.commands import StreamError
from requant.targets.ethos_u.stream.interpreter import Interpreter
from requant.targets.ethos_u.stream.program import Placement, StreamProgram

__all__ = ["Interpreter", "Placement", "StreamError", "StreamProgram"]
