"""State that the caller passes in and gets back."""

from __future__ import annotations

from collections.abc import Mapping

from requant.errors import Error
from requant.ir import Node, State
from requant.ir.program import Leaf


def passed_state(
    state: Mapping[str, int], inputs: Mapping[str, Node], leaves: list[Leaf], outputs: Mapping[str, Node]
) -> list[State]:
    pairs: list[State] = []
    for name, index in state.items():
        if name not in inputs:
            raise Error(f"state= names {name!r}, which is not an input. The inputs are: {', '.join(inputs)}.")
        if not isinstance(index, int) or not -len(leaves) <= index < len(leaves) or not (output := leaves[index].name):
            choices = ", ".join(f"{index} ({leaf.name})" for index, leaf in enumerate(leaves) if leaf.name)
            raise Error(f"state= pairs {name} with {index!r}, which is not an output's index. Choose from: {choices}.")
        if inputs[name].type != outputs[output].type.encoded(None):
            raise Error(
                f"state= pairs {name}, which is {inputs[name].type}, with output {index}, which is "
                f"{outputs[output].type}. Pair it with the output that holds its next value."
            )
        if any(pair.output == output for pair in pairs):
            raise Error(f"state= pairs output {index} with two inputs. Return that value twice, once for each.")
        pairs.append(State(name, output))
    return pairs
