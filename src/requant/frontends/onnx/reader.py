"""Open a file, check it, and cut it."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from requant.errors import DataError, Error, UnsupportedError
from requant.frontends.onnx.translate import needed_nodes

OLDEST_OPSET = 7

_LFS_POINTER = b"version https://git-lfs"


def opened(path: Path) -> ir.Model:
    content = path.read_bytes()
    if content.startswith(_LFS_POINTER):
        raise DataError(f"{path} is a Git LFS pointer, not the model. Fetch the model with `git lfs pull`.")
    try:
        proto = onnx.ModelProto.FromString(content)
    except DecodeError:
        proto = onnx.ModelProto()
    if not (proto.ir_version and proto.HasField("graph") and proto.opset_import):
        raise DataError(f"{path} is not an ONNX model, or is cut short. Download or export it again.")
    try:
        for node in proto.graph.node:
            node.name = node.name or next(filter(None, node.output), "")
        model = ir.serde.deserialize_model(proto)
        _check_texts(model)
        model.graph.sort()
    except (ir.serde.SerdeError, ValueError, TypeError, RecursionError) as error:
        while error.__cause__ is not None:
            error = error.__cause__  # type: ignore[assignment]
        raise DataError(f"{path} is not a valid ONNX model ({str(error)[:200]!r}). Export it again.") from None
    if (opset := opset_of(model)) < OLDEST_OPSET:
        raise UnsupportedError(
            f"{path} has opset {opset}, and requant reads {OLDEST_OPSET} and later. "
            "Update it with onnx.version_converter."
        )
    return model


def opset_of(model: ir.Model) -> int:
    """Of the standard's own operators. A file may use none of those."""
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", onnx.defs.onnx_opset_version()))


def _nodes(model: ir.Model) -> Iterator[ir.Node]:
    yield from ir.traversal.RecursiveGraphIterator(model.graph)
    for function in model.functions.values():
        yield from ir.traversal.RecursiveGraphIterator(function)


def _check_texts(model: ir.Model) -> None:
    """protobuf gives bytes for a string that is not UTF-8."""
    texts = [tensor.name for tensor in (*model.graph.inputs, *model.graph.outputs)]
    for node in _nodes(model):
        texts += [node.name, node.op_type, node.domain, *node.attributes, *(y.name for y in node.outputs)]
    if any(isinstance(text, bytes) for text in texts):
        raise ValueError("a name is not text")


def locate_external_data(model: ir.Model, path: Path) -> None:
    """It lies in the model's folder. Where the model is a link, as in a download cache, it may lie where that leads."""
    own, linked = path.absolute().parent.resolve(), path.resolve().parent

    def located(tensor: Any) -> Any:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        location = str(tensor.location)
        stated = Path(os.path.normpath(own / location.replace("\0", "?")))
        real = stated.resolve()
        if not stated.is_relative_to(own) or not (real.is_relative_to(own) or real.is_relative_to(linked)):
            raise DataError(f"{path} has weights in {location!r}, outside its folder. Save them beside the model.")
        if not real.is_file():
            raise DataError(f"{path} has its weights in {location!r}, which is missing. Put that beside the model.")
        if (tensor.offset or 0) + (tensor.length or 0) > real.stat().st_size:
            raise DataError(f"{stated}, with the weights of {path.name}, is cut short. Download or export it again.")
        return ir.ExternalTensor(
            real.name,
            tensor.offset,
            tensor.length,
            tensor.dtype,
            shape=tensor.shape,
            name=tensor.name,
            base_dir=real.parent,
        )

    for graph in model.graphs():
        for weight in graph.initializers.values():
            weight.const_value = located(weight.const_value)
    for node in _nodes(model):
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, located(attribute.value))


def cut(model: ir.Model, names: Sequence[str]) -> None:
    """Make those tensors the outputs, and drop what they do not need."""
    graph = model.graph
    tensors = {y.name: y for y in (*graph.inputs, *(y for node in graph for y in node.outputs)) if y.name}
    for name in names:
        if name not in tensors:
            owners = [y.name for node in graph if node.name == name for y in node.outputs if y.name]
            nearest = owners or difflib.get_close_matches(name, tensors, cutoff=0)
            raise Error(f"cut_at names {name!r}, which is no tensor of the file. The nearest names are {nearest}.")
    graph.outputs[:] = [tensors[name] for name in names]
    live = set(needed_nodes(graph, graph.outputs)[0])
    graph.remove([node for node in graph if node not in live], safe=True)
