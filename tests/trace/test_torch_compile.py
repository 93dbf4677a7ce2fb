"""`torch.compile` around a compiled model, inside a step and on an optimizer's helpers."""

import pytest
import torch
from torch import nn

import partitioner
from partitioner.runtime.spec.ops import fused
from support import assert_same, steps_of

pytestmark = pytest.mark.versions


class Graphs(list):
    """A back end that notes what Dynamo gives it."""

    __hash__, __eq__ = object.__hash__, object.__eq__

    def __call__(self, graph, inputs):
        self.append(graph)
        return graph


def around(model, graphs):
    return torch.compile(model, backend=graphs, fullgraph=True)


def in_place(model, graphs):
    model.compile(backend=graphs, fullgraph=True)
    return model


def layer_by_layer(model, graphs):
    for layer in model:
        layer.compile(backend=graphs)
    return model


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("how", [around, in_place, layer_by_layer])
def test_dynamo_never_sees_a_compiled_model(target, how, ours_first):
    graphs = Graphs()

    @torch.compile(backend=graphs, fullgraph=True)
    def descend(weight, gradient):
        weight.sub_(0.1 * gradient)

    def run(wrap, update):
        torch.manual_seed(0)
        inner = target.model(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)))
        model = wrap(inner)
        for _ in range(2):
            model(torch.ones(4, 8, device=target.device)).square().mean().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    update(weight, weight.grad)
        return model, inner

    ours, theirs = target.compile, lambda model: how(model, graphs)
    model, inner = run(lambda model: theirs(ours(model)) if ours_first else ours(theirs(model)), descend)
    assert_same(inner.state_dict(), run(lambda model: model, descend.__wrapped__)[1].state_dict())
    assert not graphs and model.stats.peak_bytes


def test_a_function_that_has_nothing_to_do_with_us_is_still_compiled(cpu):
    graphs, other = Graphs(), nn.Linear(8, 8)
    cpu.compile(nn.Linear(8, 8))
    torch.compile(lambda x: other(x).sin(), backend=graphs, fullgraph=True)(torch.ones(8))
    assert len(graphs) == 1


def gated(x):
    return x.sigmoid() * x.tanh()


def test_only_what_was_given_to_inductor_is_fused_and_only_for_its_first_size(cpu):
    class Model(nn.Linear):
        def forward(self, x):
            return (inner(super().forward(x)) @ self.weight).sin().cos()

    step, inner = cpu.compile(Model(128, 128)), torch.compile(gated)
    regions = [one.op.args[0] for one in steps_of(step.dry_run(torch.ones(256, 128))) if one.op.target is fused]
    names = [{node.target.overloadpacket.__name__ for node in region.nodes} for region in regions]
    assert names == [{"sigmoid", "tanh", "mul"}, {"mul", "sigmoid_backward", "tanh_backward", "add"}]
    assert not any(one.op.target is fused for one in steps_of(step.dry_run(torch.ones(300, 128))))


@pytest.mark.slow
def test_a_compiled_model_inside_torch_compile_runs_fused_kernels(cpu):
    def run(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Tanh(), nn.Linear(128, 8))
        optimizer, wrapped = torch.optim.SGD(model.parameters(), 0.1), wrap(model)
        for _ in range(4):
            wrapped(torch.randn(256, 128)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    model = run(lambda model: torch.compile(partitioner.compile(model, device="virtual")))
    assert_same(model.state_dict(), run(lambda model: model).state_dict(), exact=False)
    assert sum(one.op.target is fused for one in steps_of(model.plan)) == 2
