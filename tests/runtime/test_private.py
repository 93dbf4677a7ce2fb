"""What we assume of PyTorch's private interfaces: a test for each function of the five modules that use them."""

import collections
import inspect
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

from partitioner.runtime import internals, private, private_autograd, private_dynamo
from partitioner.runtime.spec import schemas
from partitioner.runtime.spec.flags import Flags
from partitioner.runtime.spec.tensor_layout import TensorLayout
from support import run_python

pytestmark = pytest.mark.versions
aten = torch.ops.aten
LAYOUT = TensorLayout(torch.complex64, (2, 3), (1, 2), 4, conj=True)


class Wrapper(torch.Tensor):
    __torch_function__ = private.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise NotImplementedError


class Ops(private.RecordingMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op, args, kwargs))
        return op(*args, **kwargs)


class NoFunctions(TorchFunctionMode):
    def __torch_function__(self, *_):
        raise AssertionError


@pytest.mark.parametrize("module", [private, private_autograd, private_dynamo, internals, schemas])
def test_every_function_is_tested(module):
    tests, prefix = inspect.getsource(sys.modules[__name__]), module.__name__.rpartition(".")[2]
    names = [name for name, f in vars(module).items() if inspect.isfunction(f) and f.__module__ == module.__name__]
    assert [name for name in names if not name.startswith("_") and f"{prefix}.{name}(" not in tests] == []


def test_set_python_dispatch():
    tensor = torch.ones(2)
    tensor.__class__ = Wrapper
    internals.set_python_dispatch(tensor, True)
    assert private.dispatches(Wrapper) and not private.dispatches(torch.nn.Parameter)
    with pytest.raises(NotImplementedError):
        tensor.neg()
    internals.set_python_dispatch(tensor, False)
    assert tensor.neg().tolist() == [-1, -1]


def test_pointers_are_forbidden_and_allowed_again():
    tensor = torch.ones(2)
    undo = internals.suspend_pointers(tensor)
    for use in (tensor.sum, tensor.zero_):
        with pytest.raises(RuntimeError) as error:
            use()
        assert str(error.value).startswith(private.NO_POINTER)
    undo()
    assert tensor.add_(1).sum() == 4
    internals.forbid_pointers(tensor)
    with pytest.raises(RuntimeError, match="data pointer"):
        tensor.sum()


def test_set_attribute():
    original = vars(torch.Generator)["seed"]
    internals.set_attribute(torch.Generator, "seed", lambda _: "ours")
    try:
        assert torch.Generator().seed() == "ours"
    finally:
        internals.set_attribute(torch.Generator, "seed", original)
    assert isinstance(torch.Generator().seed(), int)


def test_who_holds_a_storage(tmp_path):
    tensor = torch.ones(2)
    assert private.has_storage(tensor) and not private.has_storage(tensor.to_sparse())
    assert not private.storage_is_held(tensor)
    storage = tensor.untyped_storage()
    assert private.storage_is_held(tensor) and private.storage_address(tensor[1:]) == storage._cdata
    assert private.held_by_python({0: tensor}, 0) and not private.held_by_python({0: tensor[0]}, 0)
    torch.save(tensor, tmp_path / "file")
    assert not private.shared_between_processes(torch.load(tmp_path / "file", mmap=True))
    assert private.shared_between_processes(tensor.share_memory_())


def test_version_watcher():
    tensor = torch.ones(2)
    watcher = private.version_watcher(tensor)
    assert (private.version(tensor.add_(1)), private.version(watcher), private.aliases(tensor)) == (1, 1, 0)
    assert private.shares_version(watcher, [tensor]) and not private.shares_version(watcher, [tensor.data.add_(1)])
    assert private.version(tensor) == 1


def test_a_mode_underneath_another():
    with Ops() as outer, private.underneath(inner := Ops()):
        assert private.other_modes() and not private.being_traced()
        assert torch.utils._python_dispatch._get_current_dispatch_mode_stack() == [inner, outer]
    with private.fake_mode():
        assert private.being_traced()


def test_hidden_from_dynamo():
    graphs = []

    def inner(x):
        return x.cos()

    hidden = private.hidden_from_dynamo(lambda x: inner(x.sin()))
    torch.compile(lambda x: hidden(x) + 1, backend=lambda graph, _: graphs.append(graph.code) or graph)(torch.ones(2))
    assert graphs and not any("sin" in code or "cos" in code for code in graphs)


def test_saved_tensors_hooks():
    assert private.saved_tensors_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(abs, repr):
        assert private.saved_tensors_hooks() == (abs, repr)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_modules_hooks(kind):
    module = torch.nn.ReLU()
    with getattr(module, f"register_{kind}_hook")(print):
        assert private.has_module_hooks(module)
    assert not private.has_module_hooks(module)


def test_modules():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    assert set(map(id, private.script_tensors(torch.jit.script(module)._c))) == set(
        map(id, module.state_dict(keep_vars=True).values())
    )
    assert (torch.ScriptModule, "save") in private.script_module_savers()
    assert getattr(*private.conversion_entry())(module, torch.Tensor.double)[0].weight.dtype is torch.float64
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert private.unsaved_buffers(module) == {"cache"}


def test_scaler_state():
    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight])
    scaler.scale(weight.sum()).backward()
    restore = private.scaler_state(scaler)
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)
    restore()
    scaler.unscale_(optimizer)


def test_make_wrapper():
    wrapper = private.make_wrapper(Wrapper, LAYOUT, torch.device("cpu"))
    assert TensorLayout.of(wrapper) == LAYOUT
    with pytest.raises(RuntimeError, match="data pointer"):
        wrapper.data_ptr()


def test_set_view_bits():
    assert private.set_view_bits(torch.tensor([1j]), LAYOUT._replace(neg=True)).item() == 1j


def test_set_data():
    wrapper, other = (
        private.make_wrapper(Wrapper, layout, torch.device("cpu")) for layout in (LAYOUT, LAYOUT._replace(shape=(1, 3)))
    )
    private.set_data(wrapper, other)
    assert wrapper.shape == (1, 3) and private.can_set_data(wrapper, torch.ones(1))
    assert not private.can_set_data(wrapper, torch.ones(1, device="meta"))


def test_swap():
    param, calls = torch.nn.Parameter(torch.ones(1)), []
    param.register_hook(lambda grad: grad * 3)
    param.register_post_accumulate_grad_hook(calls.append)
    assert private.has_hooks(param)
    private.swap(param, torch.zeros(2, requires_grad=True))
    param.sum().backward()
    assert (type(param), param.grad.tolist(), len(calls)) == (torch.Tensor, [3, 3], 1)


def test_mark_parameter():
    wrapper = private.make_wrapper(Wrapper, LAYOUT, torch.device("cpu"))
    private.mark_parameter(wrapper)
    assert isinstance(wrapper, torch.nn.Parameter)


def test_holders_and_aliases():
    tensor = torch.ones(2)
    assert (private.holders(tensor), private.aliases(tensor), private.has_hooks(tensor)) == (0, 0, False)
    view, detached = tensor[0], tensor.data
    assert private.view_base(view) is tensor
    assert (private.holders(tensor), private.aliases(tensor)) == (1, 2)
    assert private.storage(detached) is private.storage(tensor)


def test_storages():
    tensor = torch.arange(4, dtype=torch.uint8)
    assert private.views_of(tensor.untyped_storage()) == 1
    assert private.storage_at(tensor.data_ptr() + 1, tensor.device, 2).tolist() == [1, 2]


@pytest.mark.gpu
def test_cuda():
    before = private.allocator_settings()
    private.set_allocator_settings(f"max_split_size_mb:512,{before}".strip(","))
    assert private.allocator_settings().startswith("max_split_size_mb:512")
    private.set_allocator_settings(before)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert private.current_raw_stream(0) == side.cuda_stream


def test_callers_of():
    assert private.callers_of(*private.backward_entry()) == [torch.autograd.backward, torch.autograd.grad]


def test_version():
    assert private.version(torch.ones(1).add_(1).detach().mul_(2)) == 2


def test_foreach():
    from torch.utils._foreach_utils import _has_foreach_support

    wrapper = private.make_wrapper(Wrapper, LAYOUT, torch.device("cpu"))
    assert not _has_foreach_support([wrapper], wrapper.device)
    private.register_foreach_type(Wrapper)
    assert _has_foreach_support([wrapper], wrapper.device)
    assert not private.defaults_to_foreach([torch.ones(1)])
    assert private.fused_optimizer("adamw") is torch._fused_adamw_
    assert private.foreach("neg")([torch.ones(1)])[0].item() == -1


def test_switching_modes_off():
    weight = torch.ones(2, 2, requires_grad=True)
    with Ops() as ops, torch.autocast("cpu"), torch.inference_mode(), NoFunctions():
        assert private.recording()
        with private.unrecorded():
            result = weight @ weight
        with private.no_modes():
            assert not private.recording()
        assert not ops.seen
        with private.no_function_modes():
            torch.ones(1)
    assert len(ops.seen) == 1
    assert (result.dtype, result.requires_grad, result.is_inference()) == (torch.float32, False, False)


def test_below_autograd():
    with private.below_autograd():
        assert not (torch.ones(1, requires_grad=True) * 2).requires_grad


def test_ops():
    assert schemas.schema(aten.add_.Tensor).arguments[0].alias_info.is_write
    assert schemas.composite_on(aten.linear.default) == {"cpu", "cuda"}
    assert not schemas.composite_on(aten.mm.default)
    assert schemas.overloads_of(aten.mm.default) == [aten.mm.default] and aten.mm.out in schemas.overloads_of(aten.mm)
    x = torch.ones(2, 2)
    with Ops() as ops:
        private.decompose(aten.linear.default, (x, x), {})
    assert [op for op, *_ in ops.seen] == [aten.t.default, aten.mm.default]


def test_fake_tensors():
    mode = private.fake_mode()
    fake = private.fake_tensor(mode, torch.empty(2, 3, device="meta"), torch.device("cpu"))
    with mode:
        assert ((fake @ fake.t()).shape, fake.device.type) == ((2, 2), "cpu")


def test_autograd_state():
    seen = []
    y = torch.ones(1, requires_grad=True) * 2
    number = private.autograd_number()
    y.grad_fn.register_prehook(lambda _: seen.append((private.in_backward(), private.autograd_number())))
    (y + 1).backward()
    assert seen == [(True, number)]
    assert not private.in_backward() and private.backward_number() == -1


def test_trees():
    x = torch.ones(1)
    assert private.tree_leaves({"a": [1, (2,)]}) == [1, 2]
    assert private.tree_tensors({"a": [1, (x,)]}) == [x]
    assert private.tree_map_tensors(len, {"a": [5, (x,)]}) == {"a": [5, (1,)]}


def test_checkpoint_generator(monkeypatch):
    calls = []
    monkeypatch.setattr(*private.checkpoint_generator(), lambda *args, **kwargs: iter([calls.append(1)]))
    assert torch.utils.checkpoint.checkpoint(torch.neg, torch.ones(1), use_reentrant=False).item() == -1
    assert calls == [1]


def test_flags():
    before = Flags(*private.current_flags())
    changed = Flags(torch.float64, False, False, True, True, (True, True), "tf32", "ieee", "bf16", True)
    try:
        private.set_flags(changed)
        assert private.current_flags() == changed
        assert torch.backends.cuda.matmul.allow_tf32
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        private.set_flags(before)
    assert private.current_flags() == before


def test_same_generator():
    own = torch.Generator()
    with Ops() as ops:
        torch.rand(1, generator=own)
    assert private.same_generator(ops.seen[0][2]["generator"], own)
    assert not private.same_generator(own, torch.default_generator)


def test_sparse_parts():
    indices, values = private.sparse_parts(torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], check_invariants=True))
    assert (indices.tolist(), values.tolist()) == ([[0, 0]], [1, 2])


def test_cpu_has_bfloat16():
    assert not private.cpu_has_bfloat16() or torch.backends.cpu.get_cpu_capability() == "AVX512"


def test_tree_map():
    assert private.tree_map(str, {"a": (1, [2])}) == {"a": ("1", ["2"])}


def test_backward_entry(monkeypatch):
    x, calls = torch.ones((), requires_grad=True), []
    monkeypatch.setattr(*private.backward_entry(), lambda roots, *args, **kwargs: calls.append(roots) or (x,))
    x.backward()
    torch.autograd.grad(x, x)
    assert calls == [(x,), (x,)]


def test_state_dict_entry(monkeypatch):
    monkeypatch.setattr(*private.state_dict_entry(), lambda module, into, prefix, keep_vars: into.update({prefix: 1}))
    assert torch.nn.Sequential(torch.nn.Tanh()).state_dict() == {"": 1, "0.": 1}


def test_compiler_entry(monkeypatch):
    def refuse(graph, inputs):
        raise AssertionError

    compiled = torch.compile(lambda x: x + 1, backend=refuse)
    monkeypatch.setattr(".".join(private_dynamo.COMPILER_ENTRY), lambda callback: None)
    assert compiled(torch.ones(())).item() == 2


@pytest.mark.parametrize("backend", ["inductor", "eager"])
def test_a_compiled_call_can_be_run_as_it_is(monkeypatch, backend):
    compiled, seen = (
        torch.compile(function := lambda x: seen.append("body") or x + 1, backend=backend, fullgraph=True),
        [],
    )

    def entry(callback):
        if callback and (call := private_dynamo.CompiledCall.in_progress()):
            call.allow_no_graph()
            call.at_end(lambda: seen.append("end"))
            seen.append((call.function, call.arguments, call.wants_inductor))

    monkeypatch.setattr(".".join(private_dynamo.COMPILER_ENTRY), entry)
    assert private_dynamo.uncompiled(compiled) is private_dynamo.uncompiled(function) is function
    assert private_dynamo.compiled_like(compiled, function)(1) == 2
    assert seen == [(function, ((1,), {}), backend == "inductor"), "body", "end"]


def test_with_modes_of_its_own():
    def kernel(x):
        with torch.device("meta"):
            return torch.vmap(torch.sum)(x).tolist(), torch.ones(1).is_meta

    x = torch.ones(2, 3)
    with NoFunctions(), private.unrecorded():
        assert private.with_modes_of_its_own(kernel, x) == ([3, 3], True)


def test_seen_as():
    replacement = private_dynamo.seen_as(lambda x: x + 1, lambda x: x + 2)
    assert torch.compile(lambda x: replacement(x), backend="eager", fullgraph=True)(torch.zeros(())).item() == 2


def test_flex_attentions_helpers():
    from torch.nn.attention import flex_attention

    indices, table = [torch.arange(count) for count in (1, 2, 3, 4)], torch.arange(4.0)
    scores = private_dynamo.over_positions(
        lambda s, b, h, m, n: s + table[n] * m, True, torch.ones(1, 2, 3, 4), *indices
    )
    assert scores[0, 1, 2].tolist() == [1, 3, 5, 7]
    assert private_dynamo.leaves_scores(flex_attention._identity) and not private_dynamo.leaves_scores(abs)
    assert private_dynamo.safe_softmax(torch.tensor([[0, 0], [-torch.inf] * 2])).tolist() == [[0.5, 0.5], [0, 0]]


def test_flattening():
    from torch.testing._internal.two_tensor import TwoTensor

    plain = torch.ones(2)
    nested = TwoTensor(TwoTensor(plain, plain), TwoTensor(plain, plain))
    assert private.is_flattenable(nested) and private.is_flattenable(TwoTensor) and not private.is_flattenable(plain)
    assert list(map(id, private.flattened(nested))) == [id(plain)] * 4


def test_moving_modules():
    assert private.parse_to("meta", torch.half) == (torch.device("meta"), torch.half, None)
    outer = torch.nn.Linear(2, 2)
    outer.inner = torch.nn.Linear(2, 2)
    private.convert_own(outer, torch.Tensor.double)
    assert (outer.weight.dtype, outer.inner.weight.dtype) == (torch.float64, torch.float32)


def test_prepared_models():
    accelerator, model = pytest.importorskip("accelerate").Accelerator(cpu=True), torch.nn.Linear(2, 2)
    accelerator.prepare(model)
    assert private.prepared_models(accelerator) == [model]
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters()))
    assert private.prepared_optimizers(accelerator) == [optimizer]


def test_ignored_by_ddp():
    model = torch.nn.Linear(2, 2)
    assert not private.ignored_by_ddp(model)
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["bias"])
    assert private.ignored_by_ddp(model) == ["bias"]


def test_parameters_of():
    model, bias = torch.nn.Linear(2, 2), torch.ones(2)
    private.parameters_of(model)["bias"] = bias
    assert model.bias is bias


@pytest.mark.gpu
def test_once_cuda_starts():
    started = []
    private.once_cuda_starts(lambda: started.append(torch.cuda.current_device()))
    torch.cuda.init()
    assert started == [0]


@pytest.mark.gpu
def test_nccl_error(tmp_path):
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        torch.distributed.all_reduce(torch.ones(2, device="cuda"))
        assert private.nccl_error(torch.distributed.group.WORLD, torch.device("cuda", 0)) is None
    finally:
        torch.distributed.destroy_process_group()


def test_is_transformed():
    seen = [private_autograd.is_transformed()]
    torch.vmap(lambda x: seen.append(private_autograd.is_transformed()) or x)(torch.ones(2))
    assert seen == [False, True]


def test_wrap_optimizer_steps():
    class Mine(torch.optim.Optimizer):
        def step(self):
            return 1

    optimizer = Mine([torch.ones(1)], {"lr": 1})
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_pre_hook(lambda *_: private.wrap_optimizer_steps(Mine, lambda body: lambda o: body(o) + 1))
    assert optimizer.step() == 2


def test_call_module():
    module = torch.nn.Identity()
    private.override_call(module, lambda x: private.call_module(module, x) + 1)
    assert module(1) == 2 and torch.jit.script(module).forward(torch.ones(())) == 1


def test_takes_loss_scale():
    class Mine(torch.optim.Optimizer):
        takes = private.takes_loss_scale(lambda _: True)

        def step(self):
            return self.grad_scale.item(), self.found_inf.item()

    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(weight.sum()).backward()
    assert scaler.step(Mine([weight], {})) == (8, 0)
    assert weight.grad.item() == 8


def test_autocast_ops():
    assert aten.softmax.int in private.autocast_ops("CUDA") - private.autocast_ops("CPU")


def test_intercept_and_interception():
    seen = []
    library = private.intercept({aten.hardswish.default: lambda proceed, x: seen.append(1) or proceed(x) + 1})
    x = torch.zeros(1)
    with private.interception():
        assert torch.nn.functional.hardswish(x).neg().item() == -1
    assert (torch.nn.functional.hardswish(x).item(), seen) == (0, [1])
    library._destroy()


def test_widening_softmax():
    with private.fake_mode():
        assert private.widening_softmax(torch.ones(2, dtype=torch.float16), 0, log=True).dtype == torch.float32


def test_model_from_config():
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)
    assert private.model_from_config(transformers.GPT2LMHeadModel, config, torch.bfloat16).dtype == torch.bfloat16


def test_inductor():
    asked = []

    def empty(shape, stride, dtype):
        asked.append(shape)
        return torch.empty_strided(shape, stride, dtype=dtype)

    assert private.has_cpp_compiler()
    x = torch.randn(3, 5)
    kernel, source = private.inductor(lambda x: [x.sin() + 1], [(TensorLayout.of(x), x.device)], 1, empty)
    torch.testing.assert_close(kernel(x), [x.sin() + 1])
    assert asked == [(3, 5)] and "empty_strided_cpu((3, 5), (5, 1), torch.float32)" in source


def test_wait_for(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with Ops() as ops:
            torch.distributed.all_gather([torch.zeros(2)], torch.ones(2))
        op, args, _ = next(seen for seen in ops.seen if seen[0].namespace == "c10d")
        private.wait_for(op([[result := torch.zeros(2)]], *args[1:])[-1])
        private.wait_for(None)
        assert result.tolist() == [1, 1]
        # These hold the group. Freed last, they would join its threads while holding the GIL, which can deadlock.
        del ops, args
    finally:
        torch.distributed.destroy_process_group()


def test_will_accumulate():
    leaf, seen = torch.ones(2, requires_grad=True), []
    result = leaf * 2
    result.register_hook(lambda _: seen.append(private.will_accumulate(result.grad_fn.next_functions[0][0])))
    result.sum().backward(retain_graph=True)
    torch.autograd.grad(result.sum(), leaf)
    assert seen == [True, False]


def test_wrap_value_clipping():
    clip, seen = torch.nn.utils.clip_grad_value_, []
    body = clip.__closure__[clip.__code__.co_freevars.index("func")]
    before = body.cell_contents
    try:
        private.wrap_value_clipping(lambda _, *args: seen.append(args))
        clip([], 2.0)
    finally:
        body.cell_contents = before
    assert seen == [([], 2.0)]


def test_the_net_catches_an_op_before_autograd_does():
    run_python("""
        from partitioner.runtime import internals, private_autograd

        net = private_autograd.catch_in_the_net(lambda op, *args: op(other, *args[1:]))
        caught, other = torch.ones(2, requires_grad=True), torch.zeros(2, requires_grad=True)
        internals.add_dispatch_keys(caught, private_autograd.NET_BITS)
        caught.square().sum().backward()
        assert caught.grad is None and other.grad is not None
        with private_autograd.past_the_net():
            assert caught.sum() == 2
    """)


@pytest.mark.parametrize(
    ("mode", "ordinary"),
    [
        (torch.no_grad, True),
        (torch.inference_mode, True),
        (lambda: torch.autocast("cpu"), True),
        (lambda: torch.backends.mkldnn.flags(enabled=False), True),
        (private.below_autograd, True),
        (lambda: torch.autograd.set_detect_anomaly(True), False),
        (torch.autograd.forward_ad.dual_level, False),
        (Ops, False),
    ],
)
def test_settings_tell_modes_apart(mode, ordinary):
    assert not private_autograd.is_ordinary()
    with Ops():
        before = private_autograd.settings("cpu")
        with mode():
            assert private_autograd.settings("cpu") != before and private_autograd.is_ordinary() == ordinary
        assert private_autograd.settings("cpu") == before


def test_attention_settings():
    before = private_autograd.attention_settings()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert private_autograd.attention_settings() != before


def test_function_modes_and_autocast_blocks():
    with torch.device("meta"), NoFunctions() as mode:
        assert private_autograd.function_modes() == [mode]
        with private.no_function_modes():
            assert private_autograd.function_modes() == []
    with torch.autocast("cpu", enabled=False):
        assert private_autograd.inside_autocast()
    assert not private_autograd.inside_autocast()


def test_building_a_graph_in_any_state():
    leaf, packed = torch.ones(2, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(packed.append, print):
        with torch.inference_mode(), Ops() as ops, private_autograd.building_a_graph():
            view = leaf.exp()[0]
        assert view.grad_fn and private_autograd.is_view(view) and not (packed or ops.seen)
        leaf.exp()
    assert len(packed) == 1


def test_only_recorded():
    with Ops():
        assert private_autograd.only_recorded()
        torch.vmap(lambda x: x * (not private_autograd.only_recorded() or pytest.fail("in a transform")))(torch.ones(2))
        with Ops():
            assert not private_autograd.only_recorded()


def test_the_engine_takes_roots_by_their_numbers():
    order = []

    class Noted(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, name: setattr(ctx, "label", name) or x * 1)
        backward = staticmethod(lambda ctx, grad: (order.append(ctx.label), None))

    roots = [Noted.apply(torch.ones((), requires_grad=True), name) for name in "abc"]
    private_autograd.renumber(roots[2].grad_fn, 0)
    torch.autograd.backward(roots)
    assert order == list("bac")
    assert private_autograd.function_of(roots[0].grad_fn) is Noted
    assert private_autograd.function_of(roots[0].sin().grad_fn) is None


def test_as_the_mode():
    with Ops() as ops:
        private_autograd.as_the_mode(torch.ones, 2)
        torch.zeros(2)
    assert [op for op, *_ in ops.seen] == [aten.zeros.default]


def test_hooks_versions_and_the_engine():
    leaf = torch.ones(2, requires_grad=True)
    leaf.register_hook(torch.neg), leaf.register_post_accumulate_grad_hook(print)
    assert [list(hooks.values()) for hooks in private_autograd.hooks_of(leaf)] == [[torch.neg], [print]]
    result = leaf * 1
    private_autograd.give_hooks(result, collections.OrderedDict({0: lambda grad: grad * 3}))
    private_autograd.run_backward([result], [torch.ones(2)])
    private_autograd.set_version(leaf, 7)
    assert leaf.grad.tolist() == [-3, -3] and private.version(leaf) == 7


def test_name_nodes():
    function = type("Some", (torch.autograd.Function,), {"forward": staticmethod(lambda ctx, x: x * 2)})
    private_autograd.name_nodes(function, "Other")
    assert "grad_fn=<Other>" in repr(function.apply(torch.ones(1, requires_grad=True)))


def test_can_save_and_has_accumulator():
    leaf = torch.ones(2, requires_grad=True)
    assert private_autograd.can_save(type((leaf * 2).grad_fn)) and not private_autograd.can_save(type(leaf.t().grad_fn))
    with torch.no_grad():
        view = leaf[:1]
    assert private.holders(leaf) and not private_autograd.has_accumulator(leaf)
    view = leaf[:1]
    assert view.grad_fn and private_autograd.has_accumulator(leaf)


def test_hooks_are_diverted_from_a_functions_node_and_its_result():
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, given: given)

    taken, seen, before = [], [], torch.ones(2, requires_grad=True) * 2
    private_autograd.divert_hooks(Same, lambda node, hooks: not taken.append(hooks), lambda node: before.grad_fn)
    after = Same.apply(before)
    after.register_hook(seen.append)
    after.grad_fn.register_prehook(lambda grads: seen.append(grads[0].tolist()))
    (after + before).sum().backward()
    assert [list(hooks.values()) for hooks in taken] == [[seen.append]] and seen == [[2, 2]]


def test_a_tensor_over_a_storage_shares_all_of_it():
    values = torch.zeros(3)
    private.tensor_over(values.untyped_storage(), torch.int32).fill_(0x3F800000)
    assert values.tolist() == [1, 1, 1]


def test_flushes_denormals():
    try:
        assert torch.set_flush_denormal(True) == private.flushes_denormals()
    finally:
        torch.set_flush_denormal(False)
    assert not private.flushes_denormals()
