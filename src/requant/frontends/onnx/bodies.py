"""The bodies that the standard gives many of its operators, and its own evaluator for nodes of constants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from requant.frontends.onnx.tensors import constant, element_of, sizes
from requant.frontends.value import Value
from requant.ir import Builder


def schema_of(node: ir.Node, opset: int) -> onnx.defs.OpSchema | None:
    known = not node.domain and onnx.defs.has(node.op_type, opset)
    return onnx.defs.get_schema(node.op_type, opset) if known else None


def has_body(schema: onnx.defs.OpSchema | None) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def _proto(node: ir.Node, attributes: Sequence[ir.Attr]) -> onnx.NodeProto:
    """The node alone, with the attributes that it refers to filled in."""
    inputs = [f"x{index}" if x is not None else "" for index, x in enumerate(node.inputs)]
    outputs = [f"y{index}" if y.name else "" for index, y in enumerate(node.outputs)]
    proto = onnx.helper.make_node(node.op_type, inputs, outputs)
    proto.attribute.extend(map(ir.serde.serialize_attribute, attributes))
    return proto


def body_of(schema: Any, node: ir.Node, attributes: Sequence[ir.Attr], operands: Sequence[Value | None]) -> ir.Function:
    if schema.has_context_dependent_function:
        types = [
            onnx.helper.make_tensor_type_proto(element_of(x), sizes(x)) if x else onnx.TypeProto() for x in operands
        ]
        serialized = schema.get_context_dependent_function_with_opset_version(
            max(schema.context_dependent_function_opset_versions),
            _proto(node, attributes).SerializeToString(),
            [type.SerializeToString() for type in types],
        )
    else:
        serialized = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    if not serialized:
        raise ValueError("the standard does not define it for these operands")
    proto = onnx.FunctionProto.FromString(serialized)
    made = {name for inner in proto.node for name in inner.output}
    outputs = proto.output[: len(node.outputs)]
    # An optional output that the node leaves out may not be in the body.
    proto.output[:] = [name if name in made else outputs[0] for name in outputs]
    del proto.attribute_proto[:]
    defaults = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.name}
    proto.attribute[:] = [name for name in proto.attribute if name not in defaults]
    proto.attribute_proto.extend(defaults.values())
    return ir.serde.deserialize_function(proto)


def evaluated(
    builder: Builder, node: ir.Node, attributes: Sequence[ir.Attr], operands: Sequence[Value | None], opset: int
) -> list[Value]:
    from onnx.reference import ReferenceEvaluator

    feed = {f"x{index}": x.node.values for index, x in enumerate(operands) if x is not None}
    results = ReferenceEvaluator(_proto(node, attributes), opsets={"": opset}).run(None, feed)
    return [constant(builder, np.asarray(result)) for result in results]
