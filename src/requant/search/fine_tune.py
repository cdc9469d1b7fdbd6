"""The last step of a compile that has training samples: distillation through the rounding that was decided on."""

from __future__ import annotations

from dataclasses import replace

from requant.budget import Budget
from requant.errors import TooLargeError
from requant.search.result import Result
from requant.search.search import Realize
from requant.train import Distiller


def fine_tuned(result: Result, distiller: Distiller, budget: Budget, realize: Realize) -> Result:
    """Precisions and scales stay. Other codes compress otherwise, so the program is built and measured again."""
    if not budget.fits(result.figures):  # A refusal follows.
        return result
    decision = result.decision
    decision = replace(decision, recipe=decision.recipe.model_copy(update={"trained": True}))

    def noted(chosen: Result, note: str) -> Result:
        return replace(chosen, decision=replace(chosen.decision, notes=(*decision.notes, note)), curve=result.curve)

    untrained = replace(result, decision=decision)
    graph = distiller.run(decision.exact.graph, result.plan)
    if graph is result.plan.graph:
        return noted(
            untrained, "Training through the rounding gained nothing on the held-out samples, and is left out."
        )
    try:
        trained = realize(replace(decision, rounded=replace(decision.rounded, graph=graph)), True)
    except TooLargeError:
        trained = None
    if trained is None or (budget.met(result.figures) and not budget.met(trained.figures)):
        return noted(untrained, "Training through the rounding is left out: the program then missed its budget.")
    teacher = "the float model" if distiller.training.loss is None else "the labels"
    return noted(trained, f"The weights were trained on {teacher}, through the program's rounding.")
