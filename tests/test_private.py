"""What the library assumes of torch's private names. A new torch that changes one fails here first."""

import ctypes
import re
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from pyhybrid._runtime import private


def test_no_other_file_names_them():
    name = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import _|\._version\b|\._(forward|backward)\w*_hooks")
    package = Path(private.__file__).parents[1]
    assert [path.name for path in package.rglob("*.py") if name.search(path.read_text())] == ["private.py"]


def test_extension_file():
    assert ctypes.CDLL(private.EXTENSION_FILE).PyInit__C


def test_builtins(monkeypatch):
    original = torch.add
    monkeypatch.setattr(torch, "add", None)
    assert private.builtins.add is original


def test_pytree():
    assert private.pytree.tree_leaves({"a": (1, [2])}) == [1, 2]


def test_assert_async():
    private.assert_async(torch.tensor(True), "holds")
    with pytest.raises(RuntimeError, match="fails"):
        private.assert_async(torch.tensor(False), "fails")


def test_assume():
    private.assume(True)
    with pytest.raises(RuntimeError):
        private.assume(False)


@pytest.mark.parametrize(("transform", "by_grad"), [(torch.func.grad, True), (torch.func.vmap, False)])
def test_wrappers_of_transforms(transform, by_grad):
    x, seen = torch.ones(3), []

    def look(wrapped):
        seen.extend([private.transforms_active(), private.is_transform_wrapper(wrapped)])
        seen.extend([private.is_grad_wrapper(wrapped), private.is_vmap_wrapper(wrapped), private.unwrap(wrapped) is x])
        with private.modes_disabled():
            seen.append(private.is_transform_wrapper(torch.ones(1)))
        return wrapped.sum()

    transform(look)(x)
    assert seen == [True, True, by_grad, not by_grad, True, False]
    assert not private.transforms_active()


def test_batched_gradients_have_no_storage():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda upstream: seen.append(private.has_storage(upstream)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert (seen, private.has_storage(x)) == ([False], True)


def test_operators_are_recorded():
    seen = []

    def look(x):
        seen.append(private.operators_are_recorded())
        with private.modes_disabled():
            seen.append(private.operators_are_recorded())
        return x

    make_fx(look)(torch.ones(1))
    assert seen == [True, False]


def test_forward_mode_active():
    with forward_ad.dual_level():
        assert private.forward_mode_active()
    assert not private.forward_mode_active()


def test_write_count():
    x = torch.ones(2)
    x[:1].add_(1)
    assert private.write_count(x) == 1


def test_is_symbolic_zero():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda upstream: seen.append(private.is_symbolic_zero(upstream)))
    y.sgn().sum().backward()
    assert (seen, private.is_symbolic_zero(x)) == ([True], False)


def test_untracked_view():
    class Reshape(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: private.untracked_view(x.clone(), (2, 1)))

    assert Reshape.apply(torch.ones(2, requires_grad=True)).add_(1).tolist() == [[2], [2]]


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_has_hooks(kind):
    module = torch.nn.ReLU()
    for register in (f"register_{kind}_hook", f"register_module_{kind}_hook"):
        with getattr(torch.nn.modules.module if "module" in register else module, register)(lambda *_: None):
            assert private.has_hooks(module)
        assert not private.has_hooks(module)


def test_break_graph():
    with pytest.raises(Exception, match="graph_break"):
        torch.compile(lambda x: (private.break_graph("why"), x + 1), fullgraph=True, backend="eager")(torch.ones(1))


def test_constant_when_traced():
    @private.constant_when_traced
    def untraceable():
        return Path(__file__).stat().st_size

    compiled = torch.compile(lambda x: x * untraceable(), fullgraph=True, backend="eager")
    assert compiled(torch.ones(())) == untraceable()


@pytest.mark.parametrize("view", [lambda copy: copy, lambda copy: copy.data, lambda copy: copy.numpy()])
def test_lazy_clones(view):
    original = torch.arange(4)
    copy = private.lazy_clone(original)
    assert (copy + 1).tolist() == [1, 2, 3, 4]
    assert private.shares_lazily(copy, original)
    assert not private.shares_lazily(copy, private.lazy_clone(torch.arange(4)))
    view(copy)[:] = 0
    assert not private.shares_lazily(copy, original)
    assert original.tolist() == [0, 1, 2, 3]


def test_forward_mode_enabled():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(1), torch.ones(1))

        class Look(torch.autograd.Function):
            @staticmethod
            def forward(ctx):
                hidden = forward_ad.unpack_dual(dual * 2).tangent
                with private.forward_mode_enabled():
                    return hidden, forward_ad.unpack_dual(dual * 2).tangent

        assert Look.apply() == (None, 2)


def test_autograd_setting():
    class Look(torch.autograd.Function):
        forward = staticmethod(lambda ctx: [private.autograd_setting()])

    outside = private.autograd_setting()
    with torch.no_grad():
        assert private.autograd_setting() == outside
    assert Look.apply() != [outside]
    assert checkpoint(private.autograd_setting, use_reentrant=False) != outside


def test_is_opaque_to_functions():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda upstream: seen.append(private.is_opaque_to_functions(upstream)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    for transform in (torch.func.functionalize, torch.func.vmap):
        transform(lambda x: seen.append(private.is_opaque_to_functions(x)) or x)(torch.ones(2))
    assert seen == [True, True, False]


def test_a_hollow_tensor_can_become_a_real_one():
    class Hollow(torch.Tensor):
        __torch_function__ = private.no_torch_function
        __torch_dispatch__ = classmethod(lambda *_, **__: 1 / 0)

    leaf = torch.ones(2, requires_grad=True)
    stand_in = private.hollow_tensor(Hollow, leaf.dtype, leaf.device)
    with pytest.raises(ZeroDivisionError):
        stand_in.sum()
    private.exchange_contents(stand_in, leaf * 3)
    stand_in.__class__ = torch.Tensor
    assert torch.autograd.grad(stand_in.sum(), leaf)[0].tolist() == [3, 3]


def test_unknown_sizes():
    @torch.library.custom_op("pyhybrid_tests::zeros", mutates_args=())
    def zeros(x: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(3)

    zeros.register_fake(lambda x: x.new_empty(private.new_size()))

    def look(x):
        size = zeros(x).shape[0]
        return x + 1, private.is_surely(size == 3), private.is_surely(size >= 0)

    assert torch.compile(look, backend="eager")(torch.ones(1))[1:] == (False, True)


def test_the_search_of_outputs_is_recognised():
    seen = []

    class Output(list):
        def __iter__(self):
            seen.append(private.in_search_of_outputs())
            return super().__iter__()

    list(torch.nn.parallel.distributed._find_tensors(Output()))
    list(Output())
    assert seen == [True, False]


def test_an_encoder_asks_whether_it_can_nest_a_batch():
    class Refusing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is private.can_be_nested:
                raise LookupError
            return func(*args, **(kwargs or {}))

    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(2, 2, 2, batch_first=True), 1).eval()
    with pytest.raises(LookupError), Refusing():
        encoder(torch.ones(1, 2, 2), src_key_padding_mask=torch.tensor([[False, True]]))
