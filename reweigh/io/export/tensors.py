"""Arithmetic that is written as in NumPy, and recorded as a graph of standard ONNX operators."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TypeAlias, TypeVar

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

OPSETS, _IR_VERSION = {"": 20, "ai.onnx.ml": 5}, 10  # the first with text, and trees of doubles
_INPUT, _CONSTANT, _NETWORK = "input", "constant", "network"  # in place of an operator
_NARROWER = {"f": ["float32"], "i": ["int32", "int16", "int8"]}

Operand: TypeAlias = "Tensor | ArrayLike"
Key = TypeVar("Key")
Size: TypeAlias = "Tensor | int"


@dataclass(frozen=True, eq=False)
class Operation:
    operator: str
    inputs: Sequence["Tensor"] = ()
    attributes: Mapping[str, object] = field(default_factory=dict)
    outputs: int = 1
    name: str = ""
    serial: int = field(default_factory=count().__next__)  # later than those of its inputs


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array that the graph will work out. Text has the type `object`."""

    operation: Operation
    dtype: np.dtype
    output: int = 0

    __array_ufunc__ = None  # so that an array on the left leaves the work to us

    def __add__(self, other: Operand) -> "Tensor":
        return _binary("StringConcat" if self.dtype == object else "Add", self, other)

    def __radd__(self, other: Operand) -> "Tensor":
        return _binary("Add", other, self)

    def __sub__(self, other: Operand) -> "Tensor":
        return _binary("Sub", self, other)

    def __rsub__(self, other: Operand) -> "Tensor":
        return _binary("Sub", other, self)

    def __mul__(self, other: Operand) -> "Tensor":
        return _binary("Mul", self, other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return _binary("Div", self.astype(float), other)

    def __floordiv__(self, other: Operand) -> "Tensor":
        return _binary("Div", self - self % other, other)

    def __mod__(self, other: Operand) -> "Tensor":
        """Of whole numbers."""
        return _binary("Mod", self, other)

    def __matmul__(self, other: Operand) -> "Tensor":
        return _binary("MatMul", self, other)

    def __neg__(self) -> "Tensor":
        return self.apply("Neg")

    def __lt__(self, other: Operand) -> "Tensor":
        return _binary("Less", self, other, bool)

    def __le__(self, other: Operand) -> "Tensor":
        return _binary("LessOrEqual", self, other, bool)

    def __gt__(self, other: Operand) -> "Tensor":
        return _binary("Greater", self, other, bool)

    def __ge__(self, other: Operand) -> "Tensor":
        return _binary("GreaterOrEqual", self, other, bool)

    def __and__(self, other: Operand) -> "Tensor":
        return _binary("And", self, other)

    def __or__(self, other: Operand) -> "Tensor":
        return _binary("Or", self, other)

    def __xor__(self, other: Operand) -> "Tensor":
        return _binary("BitwiseXor", self, other)

    def __rshift__(self, bits: int) -> "Tensor":
        return self.apply("BitShift", np.array(bits, self.dtype), direction="RIGHT")

    def __invert__(self) -> "Tensor":
        return self.apply("Not")

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value until the graph is run")

    def __getitem__(self, key: object) -> "Tensor":
        """Each index acts on its own axis, and a mask must be flat."""
        keys, found = key if isinstance(key, tuple) else (key,), self
        for place, each in reversed([*enumerate(keys)]):
            axis = sum(earlier is not None for earlier in keys[:place])
            if each is None:
                found = found.apply("Unsqueeze", [axis])
            elif not isinstance(each, slice):
                index = tensor(each if isinstance(each, Tensor) else np.asarray(each, np.int64))
                found = found.apply(
                    "Compress" if index.dtype == bool else "Gather", index, axis=axis
                )
            elif each != slice(None):
                start = 0 if each.start is None else each.start
                stop = 2**62 if each.stop is None else each.stop
                found = found.apply("Slice", _shape(start), _shape(stop), [axis])
        return found

    def apply(
        self, operator: str, *others: Operand, dtype: DTypeLike | None = None, **attributes: object
    ) -> "Tensor":
        return self.several(operator, [dtype or self.dtype], *others, **attributes)[0]

    def several(
        self, operator: str, dtypes: Sequence[DTypeLike], *others: Operand, **attributes: object
    ) -> list["Tensor"]:
        """Apply an operator that has an output for each of these types."""
        operation = Operation(operator, [self, *map(tensor, others)], attributes, len(dtypes))
        return [Tensor(operation, np.dtype(each), place) for place, each in enumerate(dtypes)]

    def astype(self, dtype: DTypeLike) -> "Tensor":
        if self.dtype == dtype:
            return self
        return self.apply("Cast", dtype=np.dtype(dtype).type, to=_element_type(dtype))

    def equals(self, other: Operand) -> "Tensor":
        return _binary("Equal", self, other, bool)

    def is_nan(self) -> "Tensor":
        return self.apply("IsNaN", dtype=bool)

    def matches(self, pattern: str) -> "Tensor":
        return self.apply("RegexFullMatch", dtype=bool, pattern=pattern)

    def at_least(self, other: Operand) -> "Tensor":
        return _binary("Max", self, other)

    def at_most(self, other: Operand) -> "Tensor":
        return _binary("Min", self, other)

    def clip(self, low: Operand, high: Operand) -> "Tensor":
        return self.at_least(low).at_most(high)

    def round(self, decimals: int) -> "Tensor":
        return (self * 10.0**decimals).apply("Round") / 10.0**decimals

    @property
    def shape(self) -> "Tensor":
        return self.apply("Shape", dtype=int)

    def size(self, axis: int = 0) -> "Tensor":
        return self.shape[axis]

    def reshape(self, *sizes: Size) -> "Tensor":
        return self.apply("Reshape", _shape(*sizes), allowzero=1)

    def ravel(self) -> "Tensor":
        return self.reshape(self.apply("Size", dtype=int))

    def broadcast(self, *sizes: Size) -> "Tensor":
        return self.apply("Expand", _shape(*sizes))

    def sum(self, axis: int, keepdims: bool = False) -> "Tensor":
        return self._counted.apply("ReduceSum", [axis], keepdims=int(keepdims))

    def cumsum(self, axis: int = 0) -> "Tensor":
        return self._counted.apply("CumSum", axis)

    def max(self, axis: int) -> "Tensor":
        """It keeps the axis, as does `any`."""
        return self.apply("ReduceMax", [axis])

    def any(self, axis: int) -> "Tensor":
        return self.sum(axis, keepdims=True) > 0

    def argmax(self, axis: int) -> "Tensor":
        """Ties go to the first."""
        return self._counted.apply("ArgMax", dtype=int, axis=axis, keepdims=0)

    def sorted(self, axis: int) -> list["Tensor"]:
        """The values in a stable, rising order, and where each was."""
        return self.several(
            "TopK", [self.dtype, int], _shape(self.size(axis)), axis=axis, largest=0
        )

    def unique(self) -> list["Tensor"]:
        """The distinct values in order, where each first is, and which of them each value is."""
        return self.several("Unique", [self.dtype, int, int])

    def nonzero(self) -> "Tensor":
        return arange(self.size())[self]

    def along_rows(self, columns: "Tensor") -> "Tensor":
        """These columns of each row."""
        return self.apply("GatherElements", columns, axis=1)

    def totals(self, groups: "Tensor", *sizes: Size) -> "Tensor":
        """An array of those sizes, in which its entries or rows are added up by their groups."""
        values = self._counted
        places = (groups[:, None] if sizes[1:] else groups).apply("Expand", values.shape)
        zeros = tensor(np.zeros((), values.dtype)).broadcast(*sizes)
        return zeros.apply("ScatterElements", places, values, reduction="add")

    def lookup(self, places: Mapping[Key, int]) -> "Tensor":
        """What each value has in `places`, or -1."""
        if not places:
            return tensor(-1).apply("Expand", self.shape)
        keys = np.array([*places], self.dtype)
        values = np.array([*places.values()], np.int64)
        tables = {"keys_tensor": keys, "values_tensor": values, "default_tensor": np.array([-1])}
        return self.apply("LabelEncoder", dtype=int, **tables)

    def unless(self, faults: "Tensor", problem: str) -> "Tensor":
        """The same numbers, but any fault stops the run.

        ONNX has no operator that raises. An index that is out of range does, and the runtime's
        error then quotes the name of the node.
        """
        inputs = [tensor(np.zeros(1, self.dtype)), faults.ravel().sum(0)]
        return self + Tensor(Operation("Gather", inputs, name=problem), self.dtype)

    def through(self, network: bytes) -> "Tensor":
        """The one output, in single precision, of a serialised model that has one input."""
        return self.apply(_NETWORK, dtype=np.float32, model=network)

    @property
    def _counted(self) -> "Tensor":
        return self.astype(int) if self.dtype == bool else self


def tensor(value: Operand) -> Tensor:
    """A constant is stored in the narrowest type that holds it, and widened on loading."""
    if isinstance(value, Tensor):
        return value
    array = stored = np.asarray(value)
    if array.dtype.kind == "U":
        array = stored = np.asarray(value, object)
    with np.errstate(over="ignore"):
        for dtype in _NARROWER.get(array.dtype.kind, ()) if array.size > 64 else ():
            stored = narrow if np.array_equal(narrow := array.astype(dtype), array) else stored
    constant = Tensor(Operation(_CONSTANT, attributes={"value": stored}), stored.dtype)
    return constant.astype(array.dtype)


def where(condition: Tensor, yes: Operand, no: Operand) -> Tensor:
    first, second = _alike(yes, no)
    return condition.apply("Where", first, second, dtype=first.dtype)


def concatenate(parts: Iterable[Operand], axis: int = 0) -> Tensor:
    first, *others = _alike(*parts)
    return first.apply("Concat", *others, axis=axis) if others else first


def arange(stop: Size) -> Tensor:
    return tensor(0).apply("Range", stop, 1)


def _shape(*sizes: Size) -> Tensor:
    return concatenate(each[None] if isinstance(each, Tensor) else [each] for each in sizes)


def _binary(operator: str, left: Operand, right: Operand, dtype: DTypeLike | None = None) -> Tensor:
    first, second = _alike(left, right)
    return first.apply(operator, second, dtype=dtype)


def _alike(*operands: Operand) -> list[Tensor]:
    """In one type, by NumPy's rules, under which a plain number takes the others' type."""
    own = [each if isinstance(each, int | float) else tensor(each) for each in operands]
    dtype = np.result_type(*(each.dtype if isinstance(each, Tensor) else each for each in own))
    return [
        each.astype(dtype) if isinstance(each, Tensor) else tensor(np.array(each, dtype))
        for each in own
    ]


def _element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@dataclass(frozen=True, eq=False)
class Port:
    """An input or an output. An input that has a `default` may be left out."""

    name: str
    dtype: np.dtype
    sizes: tuple[str | int, ...]
    about: str
    default: np.ndarray | None = None

    @property
    def type_name(self) -> str:
        return onnx.TensorProto.DataType.Name(_element_type(self.dtype)).lower()

    @property
    def value(self) -> Tensor:
        return Tensor(Operation(_INPUT, name=self.name), self.dtype)

    def declared(self) -> onnx.ValueInfoProto:
        # The runtime trusts sizes of one name to be equal, which a default's are not.
        is_fixed = self.default is None
        sizes = [each if is_fixed or isinstance(each, int) else None for each in self.sizes]
        return helper.make_tensor_value_info(
            self.name, _element_type(self.dtype), sizes, self.about
        )


def serialised(
    inputs: Sequence[Port], outputs: Mapping[Port, Tensor], metadata: Mapping[str, str]
) -> bytes:
    """The model that works out those outputs. What is written twice is worked out once."""
    writer = _GraphWriter()
    for operation in _needed_for(outputs.values()):
        writer.add(operation)
    graph = writer.graph
    for port, value in outputs.items():
        graph.node.append(helper.make_node("Identity", [writer.name_of(value)], [port.name]))
    graph.input.extend(port.declared() for port in inputs)
    graph.output.extend(port.declared() for port in outputs)
    graph.initializer.extend(
        numpy_helper.from_array(port.default, port.name)
        for port in inputs
        if port.default is not None
    )
    opsets = [helper.make_opsetid(*each) for each in OPSETS.items()]
    model = helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="reweigh"
    )
    helper.set_model_props(model, metadata)
    return model.SerializeToString()


def _needed_for(tensors: Iterable[Tensor]) -> list[Operation]:
    """Each after those that it needs."""
    found, waiting = set[Operation](), [*tensors]
    while waiting:
        if (operation := waiting.pop().operation) not in found:
            found.add(operation)
            waiting += operation.inputs
    return sorted(found, key=lambda operation: operation.serial)


class _GraphWriter:
    def __init__(self) -> None:
        self.graph = onnx.GraphProto(name="policy")
        self._outputs: dict[Operation, list[str]] = {}
        self._written: dict[bytes, list[str]] = {}

    def name_of(self, value: Tensor) -> str:
        return self._outputs[value.operation][value.output]

    def add(self, operation: Operation) -> None:
        if (operator := operation.operator) == _INPUT:
            self._outputs[operation] = [operation.name]
            return
        attributes = {
            name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            for name, value in operation.attributes.items()
        }
        inputs = [*map(self.name_of, operation.inputs)]
        domain = "ai.onnx.ml" if operator in ("LabelEncoder", "TreeEnsemble") else None
        node = helper.make_node(operator, inputs, [], operation.name, domain=domain, **attributes)
        if (key := node.SerializeToString()) not in self._written:
            stem = f"~{len(self._written)}"
            self._written[key] = [stem + "'" * place for place in range(operation.outputs)]
            node.output.extend(self._written[key])
            node.name = f"{operation.name} {stem}".lstrip()
            self._write(node)
        self._outputs[operation] = self._written[key]

    def _write(self, node: onnx.NodeProto) -> None:
        if node.op_type == _CONSTANT:
            node.attribute[0].t.name = node.output[0]
            self.graph.initializer.append(node.attribute[0].t)
        elif node.op_type == _NETWORK:
            model = onnx.ModelProto.FromString(node.attribute[0].s)
            model = onnx.version_converter.convert_version(model, OPSETS[""])
            inner = onnx.compose.add_prefix_graph(model.graph, f"{node.name}/")
            first = helper.make_node("Identity", node.input, [inner.input[0].name])
            last = helper.make_node("Identity", [inner.output[0].name], node.output)
            self.graph.node.extend([first, *inner.node, last])
            self.graph.initializer.extend(inner.initializer)
        else:
            self.graph.node.append(node)
