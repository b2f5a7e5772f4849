"""Random graphs with symbolic sizes, written the way exporters write shape arithmetic."""

import numpy as np
import onnx
from hypothesis import strategies as st

INPUTS = {"x": ("A", "B", 4), "y": ("B", "C"), "z": ("A", 1)}
# Each size is 0 once and 1 once. The model is free to refuse any of these.
SIZES = [
    dict(zip("ABC", sizes, strict=True))
    for sizes in [
        (2, 3, 5),
        (7, 2, 3),
        (3, 9, 1),
        (1, 1, 2),
        (4, 4, 4),
        (0, 2, 3),
        (2, 0, 1),
        (3, 2, 0),
    ]
]
END = 2**63 - 1


def feeds_at(sizes):
    rng = np.random.default_rng(0)
    shapes = {name: [sizes.get(dim, dim) for dim in dims] for name, dims in INPUTS.items()}
    return {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}


@st.composite
def models(draw):
    writer = Writer(draw(st.randoms(use_true_random=True)), draw(st.sampled_from([13, 15, 18])))
    for _ in range(draw(st.integers(2, 7))):
        writer.step()
    return writer.model()


class Writer:
    """Tracks ranks only, so that a graph may fail at some sizes or at all."""

    def __init__(self, random, opset):
        self.random, self.opset = random, opset
        self.lines = []
        self.ranks = {name: len(dims) for name, dims in INPUTS.items()}

    def model(self):
        made = list(self.ranks)[len(INPUTS) :]
        outputs = [f"float[{','.join('?' * self.ranks[name])}] {name}" for name in made[-3:]]
        outputs += [f"int64[?] {self.emit('Shape', made[-1])}", f"int64[1] {self.formula()}"]
        inputs = [f"float[{','.join(map(str, dims))}] {name}" for name, dims in INPUTS.items()]
        return onnx.parser.parse_model(
            f'<ir_version: 9, opset_import: ["" : {self.opset}]>\n'
            f"generated ({', '.join(inputs)}) => ({', '.join(outputs)})\n"
            "{\n" + "\n".join(self.lines) + "\n}"
        )

    def emit(self, operator, *inputs):
        operands = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {operator}({', '.join(operands)})")
        return name

    def constant(self, numbers):
        if isinstance(numbers, int):
            return self.emit(f"Constant<value_int = {numbers}>")
        return self.emit(f"Constant<value_ints = {numbers}>")

    def tensor(self):
        names = list(self.ranks)
        return self.random.choice(names + names[-1:] * 3)

    def length(self, tensor, axis):
        """The length of an axis as a vector of one element."""
        spelling = self.random.randrange(4)
        if spelling == 0 and self.opset >= 15:
            return self.emit(f"Shape<start = {axis}, end = {axis + 1}>", tensor)
        shape = self.emit("Shape", tensor)
        if spelling == 1:
            narrow = self.emit("Slice", self.emit("Cast<to = 6>", shape), [axis], [axis + 1])
            return self.emit("Cast<to = 7>", narrow)
        index = axis - self.ranks[tensor] if spelling == 2 else axis
        return self.emit("Unsqueeze", self.emit("Gather", shape, index), [0])

    def any_length(self):
        tensor = self.tensor()
        return self.length(tensor, self.random.randrange(self.ranks[tensor]))

    def formula(self, base=None):
        size = base or self.any_length()
        for _ in range(self.random.randrange(3)):
            operator = self.random.choice(
                ["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Where"]
            )
            other = [self.random.choice([-3, -1, 1, 2, 3])]
            if operator not in ("Div", "Mod") and self.random.random() < 0.4:
                other = self.any_length()
            if operator == "Where":
                size = self.emit("Where", self.condition(size), other, size)
            else:
                size = self.emit(operator, size, other)
        return size

    def condition(self, size):
        operator = self.random.choice(["Equal", "Less", "GreaterOrEqual"])
        return self.emit(operator, size, [self.random.randrange(-1, 5)])

    def concat(self, entries):
        return self.emit("Concat<axis = 0>", *entries)

    def step(self):
        steps = [self.reshape] * 4 + [self.slice] * 2 + [self.expand, self.pad, self.transpose]
        steps += [self.join, self.add, self.select, self.branch, self.sequence, self.pick]
        tensor = self.tensor()
        rank = self.ranks[tensor]
        name, new_rank = self.random.choice(steps)(tensor, rank, self.random.randrange(rank))
        self.ranks[name] = new_rank

    def reshape(self, tensor, rank, axis):
        entries = [self.length(tensor, each) for each in range(rank)]
        change = self.random.randrange(6)
        if change == 0 and rank > 1:
            entries.insert(axis, self.emit("Mul", entries.pop(axis - 1), entries.pop(axis - 1)))
        elif change == 1:
            self.random.shuffle(entries)
        elif change == 2:
            entries.insert(axis, [1])
        elif change == 3:
            entries[axis : axis + 1] = [self.emit("Div", entries[axis], [2]), [2]]
        elif change == 4:
            entries = [self.formula(), [-1]]
        if change != 4 and self.random.random() < 0.3:
            entries[self.random.randrange(len(entries))] = [-1]
        allow_zero = self.opset >= 14 and self.random.random() < 0.3
        operator = "Reshape<allowzero = 1>" if allow_zero else "Reshape"
        return self.emit(operator, tensor, self.concat(entries)), len(entries)

    def slice(self, tensor, rank, axis):
        def bound(*constants):
            if self.random.random() < 0.5:
                return [self.random.choice(constants)]
            return self.formula(self.random.choice([None, self.length(tensor, axis)]))

        step = self.random.choice([1, 1, 1, 2, -1])
        bounds = (
            (bound(0, 0, 1, -2), bound(END, -1, 3)) if step > 0 else (bound(-1, 2), bound(-END, 0))
        )
        return self.emit("Slice", tensor, *bounds, [axis], [step]), rank

    def expand(self, tensor, rank, axis):
        entries = [self.random.choice([[-1], self.length(tensor, each)]) for each in range(rank)]
        if self.random.random() < 0.6:
            entries.insert(0, self.random.choice([[2], self.any_length()]))
        target = self.concat(entries)
        ones = self.emit("ConstantOfShape<value = int64[1] {1}>", self.emit("Shape", target))
        is_kept = self.emit("Equal", target, self.emit("Mul", ones, -1))
        return self.emit("Expand", tensor, self.emit("Where", is_kept, ones, target)), len(entries)

    def pad(self, tensor, rank, axis):
        pads = [[0]] * 2 * rank
        pads[axis] = self.emit("Max", self.formula(), [0])
        return self.emit("Pad", tensor, self.concat(pads)), rank

    def transpose(self, tensor, rank, axis):
        return self.emit(f"Transpose<perm = {self.random.sample(range(rank), rank)}>", tensor), rank

    def join(self, tensor, rank, axis):
        part, _ = self.slice(tensor, rank, axis)
        return self.emit(f"Concat<axis = {axis}>", tensor, part), rank

    def add(self, tensor, rank, axis):
        if self.random.random() < 0.3:
            other = self.tensor()
            return self.emit("Add", tensor, other), max(rank, self.ranks[other])
        length = self.length(tensor, rank - 1)
        ramp = self.emit("Cast<to = 1>", self.emit("Range", 0, self.emit("Squeeze", length), 1))
        fill = self.emit("ConstantOfShape<value = float[1] {2.5}>", length)
        return self.emit("Add", tensor, self.random.choice([ramp, fill])), rank

    def select(self, tensor, rank, axis):
        threshold = self.emit(f"Constant<value_float = {self.random.choice([0.0, 9.0])}>")
        places = self.emit("NonZero", self.emit("Greater", tensor, threshold))
        chosen = self.emit("GatherND", tensor, self.emit("Transpose", places))
        return self.emit("Unsqueeze", chosen, [1]), 2

    def pick(self, tensor, rank, axis):
        index = self.emit("Sub", self.length(tensor, axis), [self.random.choice([1, 2])])
        return self.emit(f"Gather<axis = {axis}>", tensor, index), rank

    def branch(self, tensor, rank, axis):
        condition = self.condition(self.formula())
        first, second = (f"{name}{len(self.lines)}" for name in ("doubled", "negated"))
        operator = (
            f"If<then_branch = g1 () => (float[] {first}) "
            f"{{ {first} = Concat<axis = {axis}>({tensor}, {tensor}) }}, "
            f"else_branch = g2 () => (float[] {second}) {{ {second} = Neg({tensor}) }}>"
        )
        return self.emit(operator, condition), rank

    def sequence(self, tensor, rank, axis):
        items = self.emit("SequenceConstruct", tensor, self.emit("Neg", tensor))
        items = self.emit(
            "SequenceInsert", items, self.emit("Abs", tensor), self.random.randint(-2, 2)
        )
        return self.emit(f"ConcatFromSequence<axis = {axis}>", items), rank
