"""What `prepare_qat` returns: a module to train, with the decisions that `compile` then keeps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from requant.data.samples import Model
from requant.errors import Error
from requant.ir.graph import MAIN
from requant.options import Options
from requant.search.decision import Decision
from requant.search.result import Result
from requant.train.module import Frame, RoundingModule
from requant.train.weights import Weights

# These decided where the module rounds.
_SETTLED = "target", "precision", "overrides", "state", "inputs", "outputs", "quantized_io", "fallback", "cut_at"
_OF_PREPARING = "training", "loss", "recipe", "entries"
_AGAINST_FLOAT = "min_sqnr", "max_drop"  # A trained module has left the float model.


@dataclass(frozen=True, eq=False)
class Origin:
    model: Model
    decision: Decision
    options: Options

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Prepared(RoundingModule):
    def __init__(self, model: Model, result: Result, options: Options) -> None:
        feeder, decision = model.feeders[MAIN], result.decision
        batch = 1 if feeder.batch == 1 else result.measurement.runner.manifest.batch
        weights = Weights(decision.exact.graph, result.plan, tables=True)
        super().__init__(Frame(weights, feeder.signature, feeder.nesting, batch))
        self._origin = Origin(model, decision, options)
        self.dead = result.dead

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `compile`. Options that it was not given are as they were for `prepare_qat`."""
        if late := [name for name in _OF_PREPARING if given.get(name) is not None]:
            raise Error(f"A prepared module keeps its weights and scales. Pass {late[0]}= to prepare_qat instead.")
        earlier = self._origin.options
        names = earlier.model_fields_set.difference(_AGAINST_FLOAT)
        return {**given, **{name: getattr(earlier, name) for name in names if given[name] is None}}

    def captured(self, options: Options) -> Model:
        """The model that it was prepared from, with this module as what a program is measured against."""
        for name in _SETTLED:
            if (now := getattr(options, name, None)) != (then := getattr(self._origin.options, name, None)):
                raise Error(
                    f"The module was prepared with {name}={then!r}, and cannot be compiled with {now!r}. "
                    "Leave that argument as it was, or call prepare_qat again."
                )
        return replace(self._origin.model, reference=self.reference, reference_name="the prepared module")

    def decision(self, options: Options) -> Decision:
        earlier = self._origin.decision
        trained = replace(earlier.rounded, graph=self.trained_graph())
        recipe = earlier.recipe.model_copy(update={"options": options.saved(), "trained": True})
        return Decision(recipe, earlier.precisions, trained, trained)
