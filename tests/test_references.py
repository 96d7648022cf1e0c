"""Every supported function on random masks and patterns, against `numpy.ma` and torch on dense tensors.

Shapes have sizes of 1 and equal sizes, operands broadcast, and each result's rows are compared with those of single
samples. Elementwise values come from torch; which of them are known comes from `numpy.ma`.
"""

import operator
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from pyhybrid import InputError, MaskedTensor, SparseTensor
from pyhybrid._functions.dispatch import OPERATIONS
from pyhybrid._functions.neural.table import NEURAL_OPERATIONS
from pyhybrid._runtime import private
from tests.conftest import require
from tests.processes import run

pytestmark = pytest.mark.filterwarnings("ignore")

KINDS = ["masked", "sparse", "filled"]


class Drawn(NamedTuple):
    """One operand: the library's, the dense tensor that it stands for, and numpy.ma's with its entries unmasked."""

    ours: object
    dense: Tensor
    array: np.ma.MaskedArray

    def __getitem__(self, key):
        return Drawn(self.ours[key], self.dense[key], self.array[key])


def draw(kind, shape, dtype=torch.float64, dense_dim=None, fill=None):
    shape = tuple(shape)
    values = torch.randint(-3, 4, shape).to(dtype)
    if dtype is torch.bool:
        values = torch.rand(shape) < 0.5
    if kind == "plain":
        return Drawn(values, values, np.ma.array(values.numpy(), mask=np.zeros(shape, bool)))
    count = random.randint(1, len(shape)) if dense_dim is None else len(shape) - dense_dim
    present = torch.rand(shape[:count]) < random.choice([0.3, 0.6, 0.6, 1])
    full = present.view(present.shape + (1,) * (len(shape) - count)).expand(shape)
    array = np.ma.array(values.numpy(), mask=~full.numpy())
    if kind == "masked":
        padding = values.new_full((), torch.nan if dtype.is_floating_point else 0)
        return Drawn(MaskedTensor(values.where(full, padding), present), values, array)
    sparse = SparseTensor(present.nonzero().T, values[present], shape)
    if kind == "sparse":
        return Drawn(sparse, values.where(full, values.new_zeros(())), array)
    fill = random.choice([0, 1]) if fill is None else fill
    dense = values.where(full, values.new_full((), fill))
    return Drawn(sparse.with_fill(fill), dense, np.ma.array(dense.numpy(), mask=np.zeros(shape, bool)))


def random_shape(least=1):
    return [random.choice([1, 2, 3, 3]) for _ in range(random.randint(least, 3))]


def partner(kind, first, dtype):
    """Draw an operand that broadcasts against `first`, with sizes of 1 and perhaps fewer dims."""
    shape = [random.choice([1, size, size]) for size in first.dense.shape]
    dense_dim = first.ours.dense_dim
    if len(shape) > dense_dim + 1 and random.random() < 0.3:
        return draw(kind, shape[1:], dtype, dense_dim)
    return draw(kind, shape, dtype)


def entries(result):
    """Return where a result has a value, over its whole shape."""
    if isinstance(result, Tensor) or getattr(result, "fill_value", None) is not None:
        return torch.ones(result.shape, dtype=torch.bool)
    return torch.ones_like(result, dtype=torch.bool).to_dense()


def agree(result, expected, known=None):
    """Compare values, and that a result has exactly the entries that are `known`."""
    if isinstance(expected, np.ndarray | np.generic):
        known = ~np.ma.getmaskarray(expected) if known is None else known
        expected = torch.as_tensor(np.array(np.ma.getdata(expected)))
    known = torch.ones(expected.shape, dtype=torch.bool) if known is None else torch.as_tensor(np.array(known))
    assert result.shape == expected.shape
    if not isinstance(result, Tensor):
        assert torch.equal(entries(result), known)
    torch.testing.assert_close(result.to_dense()[known], expected[known], check_dtype=False, equal_nan=True)


def same_row(whole, sample, row):
    agree(sample, whole[row : row + 1].to_dense(), entries(whole[row : row + 1]))


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def spellings(name):
    # Once PyG is imported, `torch.select` is its wrapper, and the function itself is found only among the builtins.
    owners = [Tensor] if name.startswith("__") else [torch, private.builtins, Tensor, torch.special, F, torch.linalg]
    found = [getattr(owner, name, None) for owner in owners]
    return list(dict.fromkeys(function for function in found if callable(function) and function in OPERATIONS))


# Elementwise functions: each name has its number of tensor operands, and any further arguments.
UNARY = """
    abs absolute acos acosh angle asin asinh atan atanh bitwise_not ceil celu clone conj cos cosh deg2rad digamma elu
    erf erfc erfinv exp exp2 expit expm1 floor frac gelu hardshrink hardsigmoid hardswish hardtanh imag isfinite isinf
    isnan isneginf isposinf leaky_relu lgamma log log10 log1p log2 logical_not logit logsigmoid mish nan_to_num neg
    negative ones_like positive rad2deg real reciprocal relu relu6 round rsqrt selu sgn sigmoid sign signbit silu sin
    sinc sinh softplus softshrink softsign sqrt square tan tanh tanhshrink trunc zeros_like detach
    arccos arccosh arcsin arcsinh arctan arctanh conj_physical fix i0
    """
BINARY = """
    add sub subtract rsub __rsub__ mul multiply div divide true_divide floor_divide __floordiv__ __rdiv__ __rfloordiv__
    atan2 bitwise_and bitwise_or bitwise_xor clamp_max clamp_min copysign eq float_power fmax fmin fmod ge greater
    greater_equal gt hypot isclose le less less_equal logaddexp logical_and logical_or logical_xor lt max maximum min
    minimum ne not_equal pow remainder xlogy
    __and__ __rand__ __eq__ __mod__ __or__ __pow__ __rmod__ __ror__ __rpow__ __rxor__ __xor__
    arctan2 logaddexp2 nextafter bitwise_left_shift bitwise_right_shift __lshift__ __rlshift__ __rshift__ __rrshift__
    """
TERNARY = "addcdiv addcmul clamp clip lerp"
ELEMENTWISE = {name: (count, ()) for count, names in enumerate([UNARY, BINARY, TERNARY], 1) for name in names.split()}
ELEMENTWISE |= {"threshold": (1, (0.5, 7.0)), "full_like": (1, (7.0,))}
OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor eq ne lt le gt ge"


def dtype_for(name):
    if any(word in name for word in ("bitwise", "shift", "and", "or__", "or_", "xor")) and "floor" not in name:
        return torch.int64
    return torch.complex128 if name == "imag" else torch.float64


def invoke(function, operands, extra):
    """Call a method of Tensor as torch does when it has an argument of ours."""
    if not isinstance(operands[0], Tensor) and getattr(Tensor, function.__name__, None) is function:
        return type(operands[0]).__torch_function__(function, (type(operands[0]),), (*operands, *extra))
    return function(*operands, *extra)


def check_elementwise(function, name, kind, count, extra=()):
    dtype = dtype_for(name)
    first = draw(kind, random_shape(), dtype)
    operands = [first] + [partner(random.choice([kind, kind, "plain"]), first, dtype) for _ in range(count - 1)]
    random.shuffle(operands)
    expected = function(*[operand.dense for operand in operands], *extra)
    try:
        result = invoke(function, [operand.ours for operand in operands], extra)
    except InputError as error:
        # The one refusal, and what it advises.
        assert kind == "sparse" and "with_fill(0)" in str(error)  # noqa: PT017, PT018
        filled = [part.ours if isinstance(part.ours, Tensor) else part.ours.with_fill(0) for part in operands]
        agree(invoke(function, filled, extra), expected)
        return

    arrays = [operand.array for operand in operands]
    known = ~np.ma.getmaskarray(sum(arrays[1:], arrays[0]))
    if kind == "sparse":
        # Dense torch says what each entry is, and any entry that the result lacks is absent from some operand.
        assert not (known & ~entries(result).numpy()).any()
        known = entries(result)
        if "div" not in name or name == "addcdiv":
            absent = [np.ma.getmaskarray(part.array) for part in operands if not isinstance(part.ours, Tensor)]
            stored = torch.as_tensor(~np.all(np.broadcast_arrays(*absent, known.numpy() | True), 0))
            agree(result.to_dense(), expected, stored)
    agree(result, expected, known)

    row = random.randrange(len(expected))
    batched = [part.dense.ndim == expected.ndim and len(part.dense) > 1 for part in operands]
    sample = [(part[row : row + 1] if cut else part).ours for part, cut in zip(operands, batched, strict=True)]
    same_row(result, invoke(function, sample, extra), row)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_functions(name, kind):
    count, extra = ELEMENTWISE[name]
    random.seed(name)
    for function in spellings(name):
        for _ in range(count**2):
            check_elementwise(function, name, kind, count, extra)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", OPERATORS.split())
def test_operators(name, kind):
    random.seed(name)
    for _ in range(12):
        check_elementwise(getattr(operator, name), name, kind, 2)


@pytest.mark.parametrize("function", [operator.add, operator.sub, torch.add])
@pytest.mark.parametrize("kind", ["sparse", "filled"])
def test_masked_with_sparse(function, kind):
    for _ in range(20):
        masked = draw("masked", random_shape())
        sparse = partner(kind, masked, torch.float64)
        zeros = sparse._replace(array=sparse.dense.numpy())
        a, b = random.sample([masked, zeros], 2)
        agree(function(a.ours, b.ours), a.array - b.array if function is operator.sub else a.array + b.array)


CHOICES = {
    torch.where: lambda condition, a, b: torch.where(condition, a, b),
    Tensor.where: lambda condition, a, b: a.where(condition, b),
    torch.masked_fill: lambda condition, a, b: torch.masked_fill(b, condition, a),
    Tensor.masked_fill: lambda condition, a, b: b.masked_fill(condition, a),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("function", CHOICES)
def test_choices(function, kind):
    for _ in range(40):
        first = draw(kind, random_shape())
        condition = partner(random.choice([kind, "plain"]), first, torch.bool)
        a, b = random.sample([first, partner(random.choice([kind, "plain"]), first, torch.float64)], 2)
        if function.__name__ == "masked_fill":
            number = random.choice([0.0, 5.0])
            a, b = Drawn(number, number, number), first
        expected = CHOICES[function](condition.dense, a.dense, b.dense)
        try:
            result = CHOICES[function](condition.ours, a.ours, b.ours)
        except InputError as error:
            assert kind == "sparse" and "with_fill(0)" in str(error)  # noqa: PT017, PT018
            continue
        if kind == "masked":
            agree(result, np.ma.where(condition.array, a.array, b.array))
        else:
            agree(result, expected, entries(result))


def along(function, keeps_dim):
    """Return a function of a masked array that applies one of torch's to the known values of each row."""

    def apply(array, axis, keepdims):
        rows = np.moveaxis(array, axis, -1)
        out = np.ma.masked_all(rows.shape if keeps_dim else (*rows.shape[:-1], 1))
        for row in np.ndindex(rows.shape[:-1]):
            known = ~np.ma.getmaskarray(rows[row])
            if known.any():
                out[(*row, known if keeps_dim else 0)] = function(torch.as_tensor(rows[row].compressed()), 0).numpy()
        out = np.moveaxis(out, -1, axis)
        return out if keeps_dim or keepdims else out.squeeze(axis)

    return apply


def position(function):
    def find(array, axis, keepdims):
        unknown = np.ma.getmaskarray(array).all(axis, keepdims=keepdims)
        return np.ma.array(function(array, axis=axis, keepdims=keepdims), mask=unknown)

    return find


#: numpy.ma's function for each reduction, and the keywords that make torch's the same.
REDUCTIONS = {
    "sum": (np.ma.sum, {}),
    "mean": (np.ma.mean, {}),
    "prod": (np.ma.prod, {}),
    "amax": (np.ma.max, {}),
    "amin": (np.ma.min, {}),
    "max": (np.ma.max, {}),
    "min": (np.ma.min, {}),
    "any": (np.ma.any, {}),
    "all": (np.ma.all, {}),
    "var": (np.ma.var, {"correction": 0}),
    "std": (np.ma.std, {"correction": 0}),
    "argmax": (position(np.ma.argmax), {}),
    "argmin": (position(np.ma.argmin), {}),
    "logsumexp": (along(torch.logsumexp, False), {}),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(name, kind):
    reference, options = REDUCTIONS[name]
    functions = [function for function in spellings(name) if function is not getattr(Tensor, name)]
    functions.append(lambda x, **keywords: getattr(x, name)(**keywords))

    def reduce(function, x, **keywords):
        result = function(x, **keywords, **options)
        return result.values if isinstance(result, tuple) else result

    for _ in range(15):
        x, function = draw(kind, random_shape()), random.choice(functions)
        dim, keep = random.randrange(x.dense.ndim), random.random() < 0.5
        keywords = random.choice([{"dim": dim, "keepdim": keep}, {"axis": dim - x.dense.ndim, "keepdims": keep}])
        result = reduce(function, x.ours, **keywords)
        agree(result, np.ma.asarray(reference(x.array, axis=dim, keepdims=keep)))
        if kind == "filled":
            agree(result, reduce(function, x.dense, **keywords))
        if dim:
            row = random.randrange(len(x.dense))
            same_row(result, reduce(function, x.ours[row : row + 1], **keywords), row)
        if name != "logsumexp":
            total = reduce(function, x.ours)
            assert type(total) is Tensor
            agree(total, np.ma.asarray(reference(x.array, axis=None, keepdims=False)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax(name, kind):
    for function in spellings(name) * 5:
        x = draw(kind, random_shape())
        dim = random.randrange(x.dense.ndim)
        result = function(x.ours, dim)
        agree(result, along(function, True)(x.array, dim, True))
        if dim:
            same_row(result, function(x.ours[:1], dim), 0)


PRODUCTS = {"matmul": None, "__matmul__": None, "mm": (2, 2), "bmm": (3, 3), "mv": (2, 1)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, kind):
    for function in spellings(name) * 12:
        batch, rows, inner, columns = [random.choice([1, 2, 2]) for _ in range(4)]
        left, right = PRODUCTS[name] or (random.randint(1, 3), random.randint(1, 3))
        batches = [batch, batch] if PRODUCTS[name] else random.sample([batch, random.choice([1, batch])], 2)
        kinds = random.sample([kind, random.choice([kind, "plain"])], 2)
        a = draw(kinds[0], (batches[0], rows, inner)[-left:], fill=0)
        b = draw(kinds[1], (batches[1], inner, columns)[-right:] if right > 1 else (inner,), fill=0)
        result = invoke(function, [a.ours, b.ours], ())
        # As in numpy.ma.dot, unknown factors are skipped, and an output is unknown if all its terms are.
        expected = function(*[torch.as_tensor(part.array.filled(0)) for part in (a, b)])
        agree(result.to_dense(), expected)
        if kind == "masked":
            agree(result, expected, np.matmul(~a.array.mask, ~b.array.mask))
        if kind == "masked" and left == right == 2:
            agree(result, np.ma.dot(a.array, b.array))
        if left == 3 > right:
            same_row(result, invoke(function, [a.ours[:1], b.ours], ()), 0)


def random_einsum(kind):
    """Draw an equation and its operands, with repeated labels, ellipses anywhere, and sizes of 1 that broadcast."""
    sizes = {label: random.choice([1, 2, 3, 3]) for label in "aBcd01"}
    kinds = [kind] + [random.choice([kind, "plain", "plain", "sparse"]) for _ in range(random.randint(0, 2))]
    parts, operands = [], []
    for own in random.sample(kinds, len(kinds)):
        labels = "".join(random.choice([random.sample] * 3 + [random.choices])("aBcd", k=random.randint(1, 3)))
        place = random.randint(0, len(labels))
        dots, batch = random.choice([("", "")] * 5 + [("...", ""), ("...", "1"), ("...", "01")])
        shrunk = {label: random.choice([1] + [size] * 5) for label, size in sizes.items()}
        operands.append(draw(own, [shrunk[label] for label in labels[:place] + batch + labels[place:]]))
        parts.append(labels[:place] + dots + labels[place:])
    equation = ", ".join(parts)
    known = [label for label in ["a", "B", "c", "d", "..."] if label in equation]
    if random.random() < 0.8:
        equation += "->" + "".join(random.sample(known, random.randint(0, len(known))))
    return equation, operands


@pytest.mark.parametrize("kind", KINDS)
def test_einsum(kind):
    for _ in range(60):
        equation, operands = random_einsum(kind)
        ours = [part.ours for part in operands]
        result = torch.einsum(equation, *random.choice([ours, [ours]]))
        # As in numpy.ma.dot, unknown factors are skipped, and an output is unknown if all its terms are.
        expected = torch.einsum(equation, *[torch.as_tensor(part.array.filled(0)) for part in operands])
        agree(result.to_dense(), expected)
        if kind == "masked" and expected.ndim:
            terms = torch.einsum(equation, *[torch.as_tensor(~part.array.mask).double() for part in operands])
            agree(result, expected, terms > 0)


WEIGHT = torch.arange(6.0, dtype=torch.float64).view(2, 3)
LAYERS = {
    "linear": lambda function, x: function(x, WEIGHT, WEIGHT[:, 0]),
    "layer_norm": lambda function, x: function(x, (3,)),
    "embedding": lambda function, x: function(x.long().abs(), WEIGHT.view(6, 1)),
    "dropout": lambda function, x: function(x, 0.5, False),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, kind):
    for function in spellings(name) * 4:
        x = draw(kind, [*random_shape(), 3], dense_dim=1)
        expected = LAYERS[name](function, x.dense)
        known = torch.as_tensor(~x.array.mask[..., 0])
        known = known.view(known.shape + (1,) * (expected.ndim - known.ndim)).expand(expected.shape)
        agree(LAYERS[name](function, x.ours), expected, known)


#: The arguments after the tensor, for a tensor of `shape` and a random dim.
MOVES = {
    "reshape": lambda shape, dim: (shape[::-1],),
    "flatten": lambda shape, dim: (dim,),
    "unflatten": lambda shape, dim: (dim, (1, shape[dim])),
    "permute": lambda shape, dim: (random.sample(range(len(shape)), len(shape)),),
    "transpose": lambda shape, dim: (0, dim),
    "t": lambda shape, dim: (),
    "movedim": lambda shape, dim: (dim, -1),
    "squeeze": lambda shape, dim: (dim,),
    "unsqueeze": lambda shape, dim: (dim,),
    "select": lambda shape, dim: (dim, -1),
    "index_select": lambda shape, dim: (dim, torch.randint(shape[dim], (6,))[::2]),
    "unbind": lambda shape, dim: (dim,),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", MOVES)
def test_moves(name, kind):
    function = getattr(torch, name)
    for _ in range(8):
        x = draw(kind, random_shape()[: 2 if name == "t" else 3])
        arguments = MOVES[name](x.dense.shape, random.randrange(x.dense.ndim))
        results = [function(part, *arguments) for part in (x.ours, x.dense, torch.as_tensor(~x.array.mask))]
        for parts in zip(*results, strict=True) if name == "unbind" else [results]:
            agree(*parts)
        assert torch.numel(x.ours) == x.dense.numel()


JOINS = ["stack", "cat", "concat", "concatenate"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", JOINS)
def test_joins(name, kind):
    for _ in range(12):
        shape = random_shape()
        parts = [draw(kind, shape) for _ in range(random.randint(1, 3))]
        dim = random.randrange(len(shape) + (name == "stack"))
        result = getattr(torch, name)([part.ours for part in parts], dim)
        if kind == "masked":
            agree(result, (np.ma.stack if name == "stack" else np.ma.concatenate)([part.array for part in parts], dim))
        else:
            agree(result.to_dense(), getattr(torch, name)([part.dense for part in parts], dim))


def test_selecting_works_if_pyg_was_imported_first():
    require("torch_geometric")
    script = """
        from examples import torchscript
        torchscript.restore()
        import torch, torch_geometric, pyhybrid
        t = pyhybrid.MaskedTensor([[1, 2], [3, 4]], [True, True])
        assert torch.equal(t.select(0, 1).data, t.index_select(0, torch.tensor([1])).data[0])
        print(torch.select(t, 0, 1).data.tolist(), torch.index_select(t, 1, torch.tensor([1])).data.tolist())
        """
    assert run(script) == "[3, 4] [[2], [4]]"


#: The functions that other files compare with their references.
ELSEWHERE = {
    "test_matrices.py": "addmm block_diag diagonal kron tril triu",
    "test_methods.py": "allclose count_nonzero equal one_hot softmin",
    "test_order.py": "argsort cumprod cumsum median quantile sort topk",
    "test_parts.py": "broadcast_to chunk flip fold gather narrow split unfold",
}


def test_no_supported_function_is_left_out():
    names = [*ELEMENTWISE, *REDUCTIONS, *PRODUCTS, *LAYERS, *MOVES, *JOINS, "softmax", "log_softmax", "numel", "einsum"]
    for file, listed in ELSEWHERE.items():
        text = Path(__file__).with_name(file).read_text(encoding="utf-8")
        names += [name for name in listed.split() if name in text]
    tested = {function for name in names for function in spellings(name)} | {
        *CHOICES,
        torch.sparse.mm,
        torch.sparse.addmm,
    }
    # Losses, norms and attention have test files of their own.
    assert tested | set(NEURAL_OPERATIONS) == set(OPERATIONS)
