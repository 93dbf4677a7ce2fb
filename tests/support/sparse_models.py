"""A small mixture of experts, and its step."""

from torch import nn

from partitioner.nn import MoE


class Sparse(nn.Module):
    def __init__(self, width=32, experts=4, **options):
        super().__init__()
        self.inlet = nn.Linear(width, width)
        self.layers = nn.ModuleList(MoE(width, experts, **options) for _ in range(2))

    def forward(self, x):
        x, loss = self.inlet(x), 0
        for layer in self.layers:
            y, routing = layer(x)
            x, loss = x + y, loss + routing.loss
        return loss + (x.float().sin() - 0.5).square().mean()


def step_of(model, optimizer):
    def step(x):
        loss = model(x)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), norm

    return step
