"""recipe.json: what a compile was asked for and what it decided, to be read, edited and replayed.

It gives layers their precisions by names. From the widest to the narrowest, those are "*", "blocks", "blocks.*",
"blocks.3", "blocks.*.attention", "blocks.3.attention", and then the last two with ":MatMul" and with ":MatMul#2".
The narrowest that a recipe has wins.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from requant.errors import DataError, Error
from requant.ir import Graph, Node, Role
from requant.ir.graph import lineage
from requant.ops import Conv, Linear, MatMul, Normalize, Pointwise, Softmax
from requant.options import Options
from requant.precision import Precision
from requant.prune.cuts import Cut
from requant.recover.improve import known_techniques
from requant.search.layers import Layers
from requant.targets.base import Target

Kind = TypeVar("Kind", bound=BaseModel)

_WAY_OUT = "Correct it, or compile without recipe= to get a new one."
_OF_LLM = "is a language model's. Pass it to requant.compile_llm (--llm)."
_NOT_OF_LLM = "is not a language model's. Pass it to requant.compile."
EVERYTHING = "*"
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


class Recipe(BaseModel, frozen=True, extra="forbid"):
    format_version: Literal[1] = 1
    options: dict[str, Any]
    techniques: tuple[str, ...] = ()
    precisions: dict[str, str] = {}  # What "auto" chose.
    balanced_wide: tuple[str, ...] | None = None  # See EqualizingPrecisions.
    free_axes: bool = False  # Whether there were dynamic_shapes, which JSON cannot hold.
    trained: bool = False  # Whether there were training samples. A recipe holds no weights.
    cuts: dict[str, Cut] = {}
    distilled: float = Field(default=1.0, ge=0, le=10)  # The share of a full distillation that follows the cuts.
    architecture: str | None = None

    def decides_for(self, options: Options) -> bool:
        """False if `options` ask for a search or for techniques that the recipe's own compile never tried."""
        unsearched = options.precision == "auto" and self.options.get("precision", "auto") != "auto"
        untried = options.effort != "fast" and self.options.get("effort") == "fast" and not self.techniques
        return bool(self.precisions) or not (unsearched or untried)

    def saved(self, captured: Graph) -> dict[str, Any]:
        """As the file holds it, with what tells its model from another."""
        free_axes = not all(node.type.static for node in captured.inputs.values())
        whole = self.model_copy(update={"free_axes": free_axes, "architecture": architecture(captured)})
        return {"format_version": self.format_version} | whole.model_dump(exclude_defaults=True)

    def check_architecture(self, graph: Graph) -> None:
        if self.architecture not in (None, found := architecture(graph)):
            raise Error(
                f"The recipe is for another architecture ({self.architecture}) than this model's ({found}). "
                'Compile without recipe=, or delete its "architecture" line to use it all the same.'
            )

    def check(self, graph: Graph, target: Target) -> None:
        """Give this the captured graph."""
        self.check_architecture(graph)
        known_techniques(self.techniques)
        if self.precisions and self.options.get("precision", "auto") != "auto":
            raise Error(
                f'The recipe has "precisions", which need "precision": "auto" among its options, and it has '
                f'{self.options["precision"]!r}. Change that and add a "*" entry, or use "overrides" among the options.'
            )
        if self.free_axes and all(node.type.static for node in graph.inputs.values()):
            raise Error('The recipe was made with dynamic_shapes. Pass them again, or delete its "free_axes" line.')
        modules = sorted({path for node in graph.nodes for path in names_of(node.source.module)})
        for name in (*self.precisions, *(self.balanced_wide or ())):
            module = re.sub(r":\w+(#\d+)?$", "", name)
            if {name, module}.isdisjoint(("", EVERYTHING, *modules)):  # A file's node may end in ":0" itself.
                nearest = ", ".join(map(repr, get_close_matches(module, modules, 3, 0.0)))
                raise Error(
                    f"The recipe names the module {module!r}, which this model does not run: it is mistyped, or for "
                    f"another architecture. The nearest paths are {nearest}. {_WAY_OUT}"
                )
        for name, precision in self.precisions.items():
            if precision != "float" and not target.takes(Precision.parse(precision)):
                raise Error(
                    f"The recipe gives {name!r} the precision {precision}, which {target.name} lacks. {_WAY_OUT}"
                )


def architecture(graph: Graph) -> str:
    """A digest of a captured graph's layers that retraining leaves as it is, and so does another batch size."""
    layers = sorted(
        {
            (node.source.module, node.op.kind, node.inputs[1].shape if node.op.role is Role.WEIGHTED else ())
            for node in graph.operations
            if isinstance(node.op, Conv | Linear | MatMul | Normalize | Pointwise | Softmax)
        }
    )
    return f"{len(layers)} layers, {hashlib.sha256(repr(layers).encode()).hexdigest()[:12]}"


def read_recipe(source: str | os.PathLike[str] | Mapping[str, Any], kind: type[Kind]) -> Kind:
    """From a file, a saved folder or the file's parsed contents."""
    if not isinstance(source, str | os.PathLike | Mapping):
        raise Error(f"recipe is a {type(source).__name__}. Pass the path of a recipe.json.")
    where = "The recipe"
    try:
        data = source
        if not isinstance(source, Mapping):
            path = Path(source, "recipe.json") if Path(source).is_dir() else Path(source)
            where = f"The recipe {path}"
            data = json.loads(path.read_bytes())
        if isinstance(data, Mapping) and ("llm" in data) != ("llm" in kind.model_fields):
            raise DataError(f"{where} {_OF_LLM if 'llm' in data else _NOT_OF_LLM}")
        return kind.model_validate(data)
    except OSError as error:
        raise DataError(f"{where} cannot be read: {error.strerror}. Pass the recipe.json of a saved folder.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        place = "".join(f"{step}: " for step in problem["loc"])
        raise DataError(f"{where} is not one that requant reads: {place}{problem['msg']}. {_WAY_OUT}") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where} is not JSON: {error}. {_WAY_OUT}") from None


def written(layers: Iterable[Node], precisions: Mapping[Node, Precision]) -> dict[str, str]:
    """Few entries that give the same precisions."""
    chains = _chains(layers)
    members: dict[str, list[Node]] = defaultdict(list)
    for node, chain in chains.items():
        for name in dict.fromkeys(chain):
            members[name].append(node)

    entries: dict[str, Precision] = {}

    def right(name: str) -> int:
        return sum(_narrowest(chains[node], entries) == precisions[node] for node in members[name])

    # From the widest name on, each takes the commonest precision below it, if more layers are then right.
    for name in sorted(members, key=lambda name: (chains[members[name][0]].index(name), -len(members[name]))):
        commonest, count = Counter(precisions[node] for node in members[name]).most_common(1)[0]
        if count > right(name):
            entries[name] = commonest
    for name in list(entries)[1:]:  # Narrower entries may have left one with nothing to say.
        kept = entries.pop(name)
        if right(name) < len(members[name]):
            entries[name] = kept
    return {name: str(entries[name]) for name in members if name in entries}


@dataclass(frozen=True)
class NamedPrecisions:
    """What a recipe's entries give."""

    layers: Layers
    entries: Mapping[str, str]

    def of(self, graph: Graph) -> dict[Node, Precision]:
        parsed = {name: Precision.parse(precision) for name, precision in self.entries.items()}
        named = {node: _narrowest(chain, parsed) for node, chain in _chains(self.layers.open(graph)).items()}
        return self.layers.base(graph) | {node: precision for node, precision in named.items() if precision}


def idle(layers: Iterable[Node], entries: Iterable[str]) -> list[str]:
    """The entries that name none of the layers."""
    known = {EVERYTHING, *(name for chain in _chains(layers).values() for name in chain)}
    return [name for name in entries if name not in known]


def names_of(module: str) -> list[str]:
    """Those of a module and of its parents."""
    return [name for path in lineage(module) for name in _patterns(path)]


def _patterns(path: str, suffix: str = "") -> list[str]:
    """With "*" for every number, for the first, and for none. One that starts the path stays: "*" is every layer."""
    return [_NUMBER.sub("*", path, count) + suffix for count in (0, 1)] + [path + suffix]


def _chains(layers: Iterable[Node]) -> dict[Node, list[str]]:
    seen: Counter[tuple[str, str]] = Counter()
    chains = {}
    for node in layers:
        module, kind = node.source.module, node.op.kind
        seen[module, kind] += 1
        own = [*_patterns(module, f":{kind}"), *_patterns(module, f":{kind}#{seen[module, kind]}")]
        chains[node] = [EVERYTHING, *names_of(module), *own]
    return chains


def _narrowest(chain: list[str], entries: Mapping[str, Precision]) -> Precision | None:
    return next((entries[name] for name in reversed(chain) if name in entries), None)
