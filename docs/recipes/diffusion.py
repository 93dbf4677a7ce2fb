"""Train a diffusers U-Net to draw discs, and keep a moving average of its weights."""

import argparse

import torch
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--size", type=int, default=64)
parser.add_argument("--width", type=int, default=128)
args = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = UNet2DModel(
    args.size,
    block_out_channels=(args.width, 2 * args.width),
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    layers_per_block=1,
).to(device)
scheduler, average = DDPMScheduler(), EMAModel(model.parameters())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
grid = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, args.size)] * 2, indexing="ij"))

for step in range(args.steps):
    inside = (grid - torch.rand(8, 2, 1, 1)).norm(dim=1, keepdim=True) < 0.25
    images = (inside * torch.rand(8, 3, 1, 1) * 2 - 1).to(device)
    noise, times = torch.randn_like(images), torch.randint(1000, (8,), device=device)
    loss = torch.nn.functional.mse_loss(model(scheduler.add_noise(images, noise, times), times).sample, noise)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    average.step(model.parameters())
    print(f"step {step}: loss {loss.item():.4f}")
