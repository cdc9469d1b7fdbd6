"""The walk over a torch.fx graph.

An operator whose operands are all constant is run. Any other goes to its converter, then to PyTorch's decomposition
of that one operator, and failing both becomes an Opaque node, which is refused later if an output still needs it.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils import _pytree as pytree

from requant import ops
from requant.frontends.formulas.fourier import Complex
from requant.frontends.torch.call import COMPLEX_CONVERTERS, CONVERTERS, Call, bound_arguments
from requant.frontends.torch.converters import python_arithmetic, weight_only
from requant.frontends.torch.decompose import decomposition, is_random, operator_names
from requant.frontends.torch.sizes import Sizes
from requant.frontends.torch.source import source_of
from requant.frontends.torch.stand_in import flat
from requant.frontends.torch.weights import is_packed
from requant.frontends.value import DataDependentError, NoCounterpartError, Value, dtype_of, lift
from requant.ir import Builder, DType, Node, Source, Type

# Where the subgraph is among the arguments of each wrapper that changes nothing here.
_WRAPPERS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4, "wrap": 0, "tag_activation_checkpoint": 0}
_DATA_DEPENDENT = "the shape that it gives depends on a tensor's data. Keep every element, and mask with torch.where"


@dataclass(frozen=True)
class _Pending:
    """One of an operator's several results. It is built when it is first read."""

    build: Callable[[], Any]
    name: str
    source: Source


class Translator:
    """Values are constant torch tensors, Values, Complex pairs, numbers, sizes, and sequences of those."""

    def __init__(self, builder: Builder, sizes: Sizes, taken: Iterable[str]) -> None:
        self._builder, self._sizes = builder, sizes
        self._names = Counter(taken)
        self._labels: dict[int, str] = {}
        self._constants: dict[int, tuple[Tensor, Any]] = {}  # The tensor is held so that its id stays its own.
        self._decomposing: list[tuple[object, str, Source]] = []
        self._refusals: list[str] = []  # The reason for each Opaque so far, or "".
        self._unsized: dict[Node, fx.Node] = {}  # Each value whose shape depends on data, and the operator to blame.

    def label(self, tensor: Tensor, name: str) -> None:
        self._labels.setdefault(id(tensor), name)

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        output = module.graph.output_node()
        live = {output}
        for node in reversed(module.graph.nodes):
            if node in live:
                live.update(node.all_input_nodes)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function" and node in live:
                values[node] = self._call_or_carry(node, values.__getitem__)
        return fx.node.map_arg(output.args[0], values.__getitem__)

    def value(self, operand: Any, source: Source) -> Any:
        """`operand` with its constant tensors in the graph."""
        if isinstance(operand, list | tuple):
            return [self.value(item, source) for item in operand]
        if not isinstance(operand, Tensor):
            return operand
        if id(operand) not in self._constants:
            name = self._labels.get(id(operand))
            self._builder.at(name or "constant", source)
            value: Value | Complex
            if operand.is_complex():
                value = Complex(lift(self._builder, operand.real), lift(self._builder, operand.imag))
            else:
                value = weight_only(self._builder, operand) or lift(self._builder, operand)
                value = Value(self._builder, self._builder.rename(value.node, name, "")) if name else value
            self._constants[id(operand)] = operand, value
        return self._constants[id(operand)][1]

    def _source(self, node: fx.Node) -> Source:
        return self._decomposing[0][2] if self._decomposing else source_of(node)

    def _call_or_carry(self, node: fx.Node, read: Callable[[fx.Node], Any]) -> Any:
        """One Opaque stands for each step from a shape that depends on data to a value of a fixed shape."""
        leaves = flat(map(read, node.all_input_nodes))
        leaves = flat([leaf.real, leaf.imag] if isinstance(leaf, Complex) else leaf for leaf in leaves)
        operands = [leaf.node for leaf in leaves if isinstance(leaf, Value)]
        cause = next((self._unsized[operand] for operand in operands if operand in self._unsized), node)
        if cause is node:
            with suppress(DataDependentError):
                return self._call(node, read)
        self._refusals.append(_DATA_DEPENDENT)
        example = node.meta.get("val")
        example = example if isinstance(example, Tensor) and not example.is_complex() else None
        shape = (
            None if example is None or not all(map(self._sizes.knows, example.shape)) else self._sizes.shape(example)
        )
        type = Type(shape or (), DType.FLOAT if example is None else dtype_of(example.dtype))
        self._builder.at(self._unique(_short_name(node)), self._source(cause))
        # With no constant to fold it on, it is never run. A function of its own keeps it apart from its like.
        op = ops.Opaque(_label(cause), type, lambda *_: torch.empty(()), _DATA_DEPENDENT)
        made = self._builder.add(op, *(operand for operand in operands if not operand.is_constant))
        if shape is None:
            self._unsized[made] = cause
        return Value(self._builder, made)

    def _call(self, node: fx.Node, read: Callable[[fx.Node], Any]) -> Any:
        example: Any = node.meta.get("val")
        source = self._source(node)
        if isinstance(example, torch.SymInt) and self._sizes.knows(example):
            return self._sizes.dim(example)
        if _is_empty(example):
            return torch.empty([size if isinstance(size, int) else 1 for size in example.shape], dtype=example.dtype)
        args: Any = fx.node.map_arg(node.args, read)
        kwargs = fx.node.map_arg(node.kwargs, read)
        if str(node.target).startswith("export.access_subclass_inner_tensor"):
            return getattr(*args)
        if node.target is operator.getitem:
            item = args[0][args[1]]
            if not isinstance(item, _Pending):
                return item
            self._builder.at(item.name, item.source)
            return self._finish(item.build(), example, item.name)
        if isinstance(node.target, HigherOrderOperator) and _short_name(node) in _WRAPPERS:
            body, *operands = args[_WRAPPERS[_short_name(node)] :]
            return self.run(body, operands)
        if not any(map(_is_symbolic, flat([args, kwargs]))) and self._is_constant(node):
            return self._evaluate(node, args, kwargs)
        stem = (
            self._decomposing[0][1] if self._decomposing else ".".join(filter(None, (source.module, _short_name(node))))
        )
        name = self._unique(stem)
        reason = ""
        try:
            result = self._convert(node, read, name, source)
        except NoCounterpartError as error:
            result, reason = NotImplemented, str(error)
        if result is NotImplemented and not reason:
            known = len(self._refusals)
            parts = self._decompose(node, read, stem, source)
            if parts is not None and len(self._refusals) == known:
                return parts
            reason = next(filter(None, self._refusals[known:]), "")
        if result is NotImplemented:
            return self._opaque(node, read, name, source, reason)
        if not isinstance(result, list | tuple):
            return self._finish(result, example, name)

        def build(index: int) -> Any:
            try:
                return result[index]() if callable(result[index]) else result[index]
            except NoCounterpartError as error:
                return self._opaque(node, read, name, source, str(error))[index]

        names = [name, *(self._unique(stem) for _ in result[1:])]
        return [_Pending(partial(build, index), names[index], source) for index in range(len(result))]

    def _unique(self, stem: str) -> str:
        name = stem
        while self._names[name]:
            self._names[stem] += 1
            name = f"{stem}_{self._names[stem] - 1}"
        self._names[name] += 1
        return name

    def _is_constant(self, node: fx.Node) -> bool:
        """Whether running it on constant operands gives all that there is to know about its result."""
        if isinstance(node.target, OpOverload):
            return not is_random(node) and not any(word in str(node.target) for word in ("dequantize", "fake_quant"))
        return not isinstance(node.target, HigherOrderOperator)

    def _evaluate(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        assert callable(node.target)
        if isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
            args = args[0].clone(), *args[1:]
        args, kwargs = pytree.tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        result = node.target(*args, **kwargs)
        if "empty" in _short_name(node):
            result.zero_()  # The same model must give the same bytes.
        self._bind(node.meta.get("val"), result)
        return result

    def _convert(self, node: fx.Node, read: Callable[[fx.Node], Any], name: str, source: Source) -> Any:
        if not isinstance(node.target, OpOverload):
            arguments = fx.node.map_arg(node.args, read)
            if node.target is torch.ops.higher_order.cond:
                return self._cond(*arguments, source=source)
            self._builder.at(name, source)
            return python_arithmetic(self._builder, node.target, arguments)
        named = {key: self.value(fx.node.map_arg(x, read), source) for key, x in bound_arguments(node).items()}
        examples = flat([node.meta.get("val"), *(operand.meta.get("val") for operand in node.all_input_nodes)])
        table = COMPLEX_CONVERTERS if any(isinstance(x, Tensor) and x.is_complex() for x in examples) else CONVERTERS
        names = operator_names(node.target)
        converter = next((table[key] for key in names if key in table), None)
        if converter is None:
            return NotImplemented
        self._builder.at(name, source)
        return Call(self._builder, names[-1], node, self._sizes, named).run(converter, *named.values())

    def _cond(self, condition: Any, *branches: Any, source: Source) -> Any:
        if_true, if_false, operands = branches
        if not _is_symbolic(condition):
            return self.run(if_true if condition else if_false, operands)
        sides = [self.value(self.run(branch, operands), source) for branch in (if_true, if_false)]
        if any(first.shape != second.shape for first, second in zip(*sides, strict=True)):
            raise DataDependentError
        return [lambda pair=pair: condition.reshape().where(*pair) for pair in zip(*sides, strict=True)]

    def _decompose(self, node: fx.Node, read: Callable[[fx.Node], Any], stem: str, source: Source) -> Any:
        """The result of PyTorch's decomposition, if it has one."""
        if any(target is node.target for target, _, _ in self._decomposing) or not (parts := decomposition(node)):
            return None
        self._decomposing.append((node.target, stem, source))
        try:
            return self.run(parts, [read(operand) for operand in node.all_input_nodes])
        finally:
            self._decomposing.pop()

    def _opaque(self, node: fx.Node, read: Callable[[fx.Node], Any], name: str, source: Source, reason: str) -> Any:
        target: Any = node.target
        leaves, tree = pytree.tree_flatten(fx.node.map_arg((node.args, node.kwargs), read))
        leaves = [leaf.stacked() if isinstance(leaf, Complex) else leaf for leaf in leaves]
        operands = [leaf.node for leaf in leaves if isinstance(leaf, Value)]
        reason = reason or ("it draws random numbers" if is_random(node) else "")
        self._refusals.append(reason)
        self._builder.at(name, source)

        def emit(example: Any, index: int | None = None) -> Any:
            def call(*tensors: Tensor) -> Any:
                supply = iter(tensors)
                args, kwargs = tree.unflatten([next(supply) if isinstance(x, Value) else x for x in leaves])
                return target(*args, **kwargs) if index is None else target(*args, **kwargs)[index]

            if isinstance(example, list):  # As the edges of histogramdd. It is refused, so they are never told apart.
                return [emit(x, index) for x in example]
            if not isinstance(example, Tensor):
                example = torch.empty(())
            type = Type(self._sizes.shape(example), dtype_of(example.dtype))
            value = Value(
                self._builder,
                self._builder.add(ops.Opaque(_label(node), type, call, reason), *([] if is_random(node) else operands)),
            )
            return Complex(value, value) if example.is_complex() else value

        example = node.meta.get("val")
        return [emit(x, i) for i, x in enumerate(example)] if isinstance(example, list | tuple) else emit(example)

    def _bind(self, example: Any, result: Any) -> None:
        """Learn the sizes that PyTorch could not, because they depend on the data of constants."""
        for traced, known in zip(flat([example]), flat([result]), strict=False):
            if isinstance(traced, Tensor) and len(traced.shape) == len(known.shape):
                for size, meaning in zip(traced.shape, known.shape, strict=True):
                    self._sizes.bind(size, meaning)
            elif isinstance(known, int):
                self._sizes.bind(traced, known)

    def _finish(self, result: Any, example: Any, name: str) -> Any:
        """Give a converter's result the shape and dtype that PyTorch's has, and its name."""
        if isinstance(result, Complex):
            return Complex(self._conform(result.real, example), self._conform(result.imag, example))
        if not isinstance(result, Value):
            return result
        if isinstance(example, Tensor):
            result = self._conform(result, example)
        if result.is_constant and result.node.type.encoding is None and isinstance(example, Tensor):
            tensor = result.tensor.to(example.dtype)
            self._constants[id(tensor)] = tensor, result
            return tensor
        if result.is_constant:
            return result
        return Value(self._builder, self._builder.rename(result.node, name, name))

    def _conform(self, value: Value, example: Tensor) -> Value:
        self._bind(example, value)
        shape = self._sizes.shape(example)
        # One free size has many expressions, and a Reshape between two of them would only be in the way.
        if [size if isinstance(size, int) else None for size in shape] != [
            size if isinstance(size, int) else None for size in value.shape
        ]:
            value = value.reshape(*shape)
        return value.cast(dtype_of(example.dtype))


def _short_name(node: fx.Node) -> str:
    if isinstance(node.target, OpOverload):
        return operator_names(node.target)[-1].rpartition(":")[2].strip("_")
    return str(getattr(node.target, "__name__", node.target))


def _label(node: fx.Node) -> str:
    return str(getattr(node.target, "overloadpacket", _short_name(node)))


def _is_symbolic(operand: object) -> bool:
    """Whether it is more than a plain tensor or number: computed at run time, or a weight with an encoding."""
    return is_packed(operand) or isinstance(operand, Value | Complex | sympy.Expr)


def _is_empty(example: Any) -> bool:
    return isinstance(example, Tensor) and any(isinstance(size, int) and size == 0 for size in example.shape)
