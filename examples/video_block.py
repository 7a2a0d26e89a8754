"""Run a text-conditioned video transformer block, forward and backward.

    python examples/video_block.py

Each video token attends to a strided window of the video and to its prompt, in one softmax. Prompts differ in length
and are padded to the longest.
"""

import argparse

import torch
from torch import Tensor, nn

import foveal

# Every 2×8×8 box of queries shares one window, so that a GPU wastes no work on masks.
WINDOW = foveal.Neighborhood((4, 16, 16), stride=(2, 8, 8))


class VideoBlock(nn.Module):
    def __init__(self, dim: int, text_dim: int, num_heads: int, window: foveal.Neighborhood = WINDOW) -> None:
        super().__init__()
        self.num_heads, self.window = num_heads, window
        self.video_qkv = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.text_kv = nn.Sequential(nn.LayerNorm(text_dim), nn.Linear(text_dim, 2 * dim))
        self.proj = nn.Linear(dim, dim)
        self.mlp = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))

    def forward(self, video: Tensor, text: Tensor, text_mask: Tensor) -> Tensor:
        """`video` is `[batch, frames, height, width, dim]` and `text` is `[batch, words, text_dim]`.

        `text_mask` is `[batch, words]`, and false for padding.
        """
        query, key, value = self.video_qkv(video).unflatten(-1, (3, self.num_heads, -1)).unbind(-3)
        text_key, text_value = self.text_kv(text).unflatten(-1, (2, self.num_heads, -1)).unbind(-3)
        out = foveal.attention(
            query, key, value, self.window, extra_key=text_key, extra_value=text_value, extra_mask=text_mask
        )
        video = video + self.proj(out.flatten(-2))
        return video + self.mlp(video)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=int, nargs=3, default=(8, 32, 32), metavar=("FRAMES", "HEIGHT", "WIDTH"))
    parser.add_argument("--heads", type=int, default=2, help="of 64 channels each")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if any(size < least for size, least in zip(options.shape, WINDOW.kernel_size, strict=True)):
        parser.error(f"--shape must hold a window of {WINDOW.kernel_size}, got {tuple(options.shape)}")

    dim, text_dim = 64 * options.heads, 96
    with options.device:
        block = VideoBlock(dim, text_dim, options.heads)
        video, text = torch.randn(2, *options.shape, dim), torch.randn(2, 32, text_dim, requires_grad=True)
        text_mask = torch.arange(32) < torch.tensor([[32], [9]])
    with torch.autocast(options.device.type, torch.bfloat16, enabled=options.device.type == "cuda"):
        out = block(video, text, text_mask)
    out.square().mean().backward()

    print(f"video {tuple(video.shape)} and prompts of {text_mask.sum(1).tolist()} words give {tuple(out.shape)}")
    print(f"largest gradient of a word: {text.grad[text_mask].abs().max():.2g}")
    print(f"largest gradient of padding: {text.grad[~text_mask].abs().max():.2g}")


if __name__ == "__main__":
    main()
