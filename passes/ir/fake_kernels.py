"""Shape functions for the ops that PyTorch picks only on CUDA, and has no fake kernel for."""

from __future__ import annotations

from torch import Tensor

GRU_GATES, GRU_SAVED = 3, 5  # hidden states' worth of each


def gru_cell(input_gates: Tensor, hidden_gates: Tensor, hx: Tensor, *biases: Tensor | None) -> tuple[Tensor, Tensor]:
    return hx.new_empty(hx.shape), hx.new_empty(len(hx), GRU_SAVED * hx.shape[1])


def gru_cell_backward(grad: Tensor, saved: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    batch, width = grad.shape
    gates = [saved.new_empty(batch, GRU_GATES * width) for _ in range(2)]
    biases = [saved.new_empty(GRU_GATES * width) if has_bias else None for _ in range(2)]
    return *gates, grad.new_empty(grad.shape), *biases


def grid_sampler(image: Tensor, grid: Tensor) -> Tensor:
    return image.new_empty(*image.shape[:2], *grid.shape[1:3])


def grid_sampler_backward(image: Tensor, grid: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return image.new_empty(image.shape), grid.new_empty(grid.shape)


def affine_grid(theta: Tensor, batch: int, channels: int, height: int, width: int) -> Tensor:
    return theta.new_empty(batch, height, width, 2)


def affine_grid_backward(grad: Tensor, batch: int, *image: int) -> Tensor:
    return grad.new_empty(batch, 2, 3)
