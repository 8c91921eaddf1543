"""One recorded pass or training step, as plain immutable values. Every figure is a function of this.

A trace is a dataflow graph in static single assignment form. Each `Node` is one call of an operator, and each `Value`
is one tensor, made by at most one node. They refer to each other by their positions in the trace's tuples.
"""

from collections.abc import Mapping
from enum import Enum, IntEnum
from typing import Any, NamedTuple

from dl_depth.engine.graph.attention import AttentionCall
from dl_depth.engine.graph.constants import Constant
from dl_depth.engine.graph.faults import Failure
from dl_depth.engine.graph.module_paths import is_within
from dl_depth.engine.graph.settings import Settings
from dl_depth.engine.graph.shapes import Input, Shape
from dl_depth.support.records import Record

Options = tuple[tuple[str, Any], ...]  # names, with numbers, text or tuples of numbers
UNREGISTERED = "(unregistered)"  # the owner of parameters that no module has registered


class Kind(Enum):
    """What an operator does, as far as any figure cares."""

    CONVOLUTION = "convolution"
    PRODUCT = "matmul"
    ATTENTION = "attention"
    RECURRENT = "recurrent"
    GATHER = "gather"
    SUM = "sum"
    MULTIPLY = "multiply"
    CONCAT = "concatenation"
    ACTIVATION = "activation"
    NORM = "norm"
    POOL = "pool"
    RESIZE = "resize"
    REDUCE = "reduce"
    VIEW = "view"  # the same numbers in the same memory, rearranged or cut
    COPY = "copy"  # the same numbers in other memory, perhaps rearranged or cast
    OTHER = "other"
    UNKNOWN = "unknown"  # may hold MACs that nobody counted

    __hash__ = object.__hash__  # Enum's own is written in Python, and kinds are part of many keys


MULTIPLYING = (Kind.CONVOLUTION, Kind.PRODUCT, Kind.ATTENTION, Kind.RECURRENT)
REARRANGING = (Kind.VIEW, Kind.COPY)
UNIFORM_DRAWS = ("rand", "rand_like", "uniform")  # the names of operators
NORMAL_DRAWS = ("randn", "randn_like", "normal")
_WITH_WEIGHTS = (Kind.CONVOLUTION, Kind.PRODUCT, Kind.NORM)


class Flow(IntEnum):
    """How a value descends from the inputs. The two middle ones carry paths only where they are used as numbers."""

    NONE = 0
    MASK = 1  # a comparison of inputs, a sparse adjacency, or constants that indices pick
    CHOICE = 2  # a comparison of a layer's output, a computed index, or the learned rows that such an index picks
    DATA = 3


class Phase(Enum):
    """Where in a training step an operator runs. Inference and decoding have only the first."""

    FORWARD = "forward"
    LOSS = "loss"
    RECOMPUTED = "recomputed"  # by checkpointing, during the backward pass
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"


class Allocation(NamedTuple):
    """One storage. It exists while the nodes from `born` to `died` run, both included."""

    nbytes: int  # negative for memory from before the pass, which is given back from `born` on
    born: int  # -1 if it was there before the pass
    died: int | None = None  # None if it outlives the pass


class Lineage(Record, frozen=True, gc=False):
    """What a value descends from."""

    flow: Flow = Flow.NONE
    learned: bool = False  # data flows here from a parameter
    origins: int = 0  # a bit for each input that it depends on in any way
    products_before: int = 0  # the most convolutions and products that data crosses on its way here
    chosen_by: int = -1  # the latest node that computed indices on which it depends


class Value(Record, frozen=True, gc=False):
    """One tensor at one moment: a write in place makes a new value in the same allocation."""

    shape: Shape
    dtype: str
    lineage: Lineage = Lineage()
    producer: int | None = None  # the node that made it
    allocation: int | None = None  # None for weights and constants that outlive the pass
    parameter: int | None = None  # the one that it is, if it is one
    strides: Shape | None = None  # None if it is contiguous

    @property
    def carries(self) -> bool:
        """Whether paths from an input reach it."""
        return self.lineage.flow > 0

    @property
    def varies(self) -> bool:
        """Whether it depends on an input in any way."""
        return self.lineage.origins > 0

    @property
    def learned(self) -> bool:
        """Whether data flows here from a parameter."""
        return self.lineage.learned

    @property
    def products_before(self) -> int:
        """The most convolutions and products that data crosses on its way here."""
        return self.lineage.products_before

    @property
    def is_weight(self) -> bool:
        """Whether it is a parameter, or is computed from parameters with no data from an input."""
        return self.lineage.learned and self.lineage.flow is not Flow.DATA


class Node(Record, frozen=True, gc=False):
    """One operator call. For convolutions and products, `inputs` are the factors."""

    op: str
    kind: Kind
    inputs: tuple[int, ...]
    selectors: tuple[int, ...]  # indices and conditions
    extras: tuple[int, ...]  # biases and attention masks: read, but never carrying a path
    carriers: tuple[int, ...]  # the inputs, or else the selectors, whose paths go on through it
    outputs: tuple[int, ...]
    macs: int
    settings: Settings
    call: int  # the module call that was running
    source: str | None  # the user's file and line
    called_as: str = ""  # the operator and overload that the model called, which may have been split into several
    options: Options = ()
    phase: Phase = Phase.FORWARD
    skipped: float = 0  # the share of its MACs that are masked, and that its kernel leaves out
    attention: AttentionCall | None = None  # where it is still open whether CUDA would fuse it
    write_offset: int = 0  # of a "write" into part of a storage: the element at which that part starts

    @property
    def operands(self) -> tuple[int, ...]:
        """Every value that it reads."""
        return self.inputs + self.selectors + self.extras

    @property
    def called(self) -> str:
        """The operator that the model called, without its overload."""
        return self.called_as.partition(".")[0]


class Parameter(NamedTuple):
    """One of the model's parameters, with its size as it is stored."""

    name: str
    elements: int  # those not shared with an earlier parameter
    element_bytes: float
    trainable: bool
    unpacking_bytes: float = 0  # what each element takes beyond that in a real run, if only its checkpoint is quantized
    is_size_known: bool = True
    packed_from: float = 0  # a card below this compute capability holds it unpacked

    @property
    def owner(self) -> str:
        """The path of the module that holds it."""
        return self.name.rpartition(".")[0]


class Call(NamedTuple):
    """One call of a module. The root's path is empty."""

    module: str
    is_leaf: bool
    output_shape: Shape | None
    parent: int = 0  # the call that made it


class Mask(NamedTuple):
    """What a mask of constants leaves of attention."""

    share: float = 0  # of the pairs that it rules out; NaN if that is unknown
    # For a square one that may keep attention local: the number of queries, and a bit for each pair that it allows.
    size: int = 0
    allowed: bytes = b""


class Dropout(NamedTuple):
    """A value that training would drop."""

    value: int
    module: str
    rate: str


class Trace(NamedTuple):
    """The graph of one pass, with its nodes in the order they ran.

    The operands and results of nodes, and `inputs` and `outputs` here, are indices into `values`.
    """

    values: tuple[Value, ...]
    nodes: tuple[Node, ...]
    inputs: tuple[int, ...]
    input_specs: tuple[Input, ...]
    outputs: tuple[int, ...]
    allocations: tuple[Allocation, ...]
    parameters: tuple[Parameter, ...]
    buffer_bytes: int  # with the tensors that modules hold as plain attributes
    calls: tuple[Call, ...]
    module_types: Mapping[str, str]  # the class of each module, by its path
    value_reads: tuple[str, ...]  # places where a value computed from the input steered the pass
    inputs_read: int = 0  # a bit for each input that steered it without crossing a layer, as lengths do
    is_frozen: bool = False  # TorchScript has made constants of its parameters and buffers alike
    failure: str | None = None  # why the pass stopped early, after a mismatch
    output_keys: tuple[str, ...] = ()  # where each output stands in what the model returns
    dropouts: tuple[Dropout, ...] = ()
    failures: tuple[Failure, ...] = ()  # of shapes, each with its possible explanations
    gradients: tuple[tuple[int, int], ...] = ()  # after a backward pass, each parameter's value and its gradient's
    masks: Mapping[int, Mask] = {}  # by node
    zeros: frozenset[int] = frozenset()  # values that are zero whatever the inputs and the weights
    read: frozenset[int] = frozenset()  # values of data or weights that Python saw
    waits: tuple[int, ...] = ()  # the nodes before which Python reads data, and so waits for a GPU to catch up
    attribute_bytes: int = 0  # the part of a forward pass's `buffer_bytes` that is not registered
    # These are noted only for a pass that is to be compared with another.
    constants: Mapping[int, Constant] = {}  # by value
    unsteady: frozenset[int] = frozenset()  # values that are drawn at random, left unwritten, or running statistics
    custom_backward: tuple[tuple[int, str], ...] = ()  # each gradient that the model's own code changes, and how

    @property
    def macs(self) -> int:
        return sum(node.macs for node in self.nodes)

    @property
    def uncounted(self) -> list[str]:
        """The operators that have no rule, and so may hold MACs that are missing from the total."""
        return sorted({node.op for node in self.nodes if node.kind is Kind.UNKNOWN})

    def reaching_reads(self) -> set[int]:
        """Returns the values that Python has read, and those that they depend on."""
        return self._replace(outputs=tuple(self.read)).reaching() if self.read else set()

    def reaching(self, *, as_data: bool = False) -> set[int]:
        """Returns the values that an output depends on. `as_data` leaves out biases, masks and indices."""
        found = set(self.outputs)
        for node in reversed(self.nodes):
            if not found.isdisjoint(node.outputs):
                found.update(node.inputs if as_data else node.inputs + node.selectors + node.extras)
        return found

    def module_of(self, node: Node) -> str:
        """Returns the module that a node belongs to, which is usually the one that was running.

        If it reads the weight of a descendant that was never called itself, it belongs to that descendant.
        """
        running = self.calls[node.call].module
        if node.kind not in _WITH_WEIGHTS:
            return running
        for operand in node.inputs:
            parameter = self.values[operand].parameter
            if parameter is not None:
                owner = self.parameters[parameter].owner
                is_container = self.module_types.get(owner, "Parameter").startswith("Parameter")
                return owner if is_within(owner, running) and not is_container else running
        return running
