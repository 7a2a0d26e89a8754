"""Train an attention layer on a video whose frames are spread over several processes.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

It uses NCCL if every process has a GPU, and otherwise gloo on the CPU. The first step is checked against one process.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import foveal

WINDOW = foveal.Neighborhood((5, 7, 7))


class Layer(nn.Module):
    def __init__(self, heads: int, dim: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.proj = nn.Linear(heads * dim, 3 * heads * dim), nn.Linear(heads * dim, heads * dim)
        self.table = nn.Parameter(torch.zeros(heads, *(2 * size - 1 for size in WINDOW.kernel_size)))

    def forward(self, video: Tensor, attention=foveal.distributed.attention) -> Tensor:
        """`video` is `[batch, this rank's frames, height, width, channels]`."""
        query, key, value = self.qkv(video).unflatten(-1, (3, self.heads, -1)).unbind(-3)
        return self.proj(attention(query, key, value, WINDOW, bias=foveal.RelativeBias(self.table)).flatten(-2))


def train(shape: list[int], steps: int, device: torch.device) -> list[str]:
    """Returns lines to print."""
    torch.manual_seed(0)  # Every rank starts with the same weights.
    layer, video = Layer(heads=2, dim=16).to(device), torch.randn(1, *shape, 32).to(device)
    frames = video.tensor_split(dist.get_world_size(), 1)[dist.get_rank()]
    optimizer, lines = torch.optim.SGD(layer.parameters(), lr=2), []
    whole_loss = (layer(video, foveal.attention) - video).square().mean()
    wanted = torch.autograd.grad(whole_loss, list(layer.parameters()))

    for step in range(steps):
        optimizer.zero_grad()
        loss = (layer(frames) - frames).square().sum() / video.numel()
        loss.backward()
        # Each rank has its own frames' part of the loss and of every gradient, the table's included.
        loss, grads = loss.detach(), [parameter.grad for parameter in layer.parameters()]
        for part in loss, *grads:
            dist.all_reduce(part)
        if step == 0:
            error = max((grad - want).norm() / want.norm() for grad, want in zip(grads, wanted, strict=True))
            lines.append(f"gradients differ from those of one process by {error:.1e}")
        optimizer.step()
        lines.append(f"step {step}: loss {loss:.4f}")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=int, nargs=3, default=(13, 16, 16), metavar=("FRAMES", "HEIGHT", "WIDTH"))
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--init-method", default="env://", help="where the processes meet, such as file:///tmp/store")
    options = parser.parse_args()
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun")

    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # With gloo beside NCCL, the ranks compare their calls without waiting for their GPUs.
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if has_gpus else "gloo", options.init_method, world_size=ranks, rank=rank
    )
    lines = train(options.shape, options.steps, device)
    if rank == 0:
        print(*lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
