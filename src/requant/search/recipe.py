"""recipe.json: what a compile was asked for and what it decided, to be read, edited and replayed."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from requant.errors import DataError, Error
from requant.ir import Graph, Role
from requant.ops import Conv, Linear, MatMul, Normalize, Pointwise, Softmax
from requant.options import Options
from requant.precision import Precision
from requant.recover.improve import known_techniques
from requant.search.names import EVERYTHING, names_of
from requant.targets.base import Target

Kind = TypeVar("Kind", bound=BaseModel)

_WAY_OUT = "Correct it, or compile without recipe= to get a new one."
_OF_LLM = "is a language model's. Pass it to requant.compile_llm (--llm)."
_NOT_OF_LLM = "is not a language model's. Pass it to requant.compile."


class Recipe(BaseModel, frozen=True, extra="forbid"):
    format_version: Literal[1] = 1
    options: dict[str, Any]
    techniques: tuple[str, ...] = ()
    precisions: dict[str, str] = {}  # What "auto" chose.
    balanced_wide: tuple[str, ...] | None = None  # See EqualizingPrecisions.
    free_axes: bool = False  # Whether there were dynamic_shapes, which JSON cannot hold.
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
            if module not in ("", EVERYTHING, *modules):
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
