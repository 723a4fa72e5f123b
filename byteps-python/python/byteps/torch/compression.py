"""BytePS's compressors, which change a tensor before it is sent and undo that afterwards."""

from typing import Any

import torch


class Compressor:
    """Sends a tensor as it is. Override both methods for your own."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Returns the tensor to send, and the context that `decompress` needs."""
        return tensor, None

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor


class FP16Compressor(Compressor):
    """Sends floating-point numbers in 16 bits."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return tensor.half() if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor.to(ctx)


class Compression:
    """The choices of `compression=`, which also takes a codec's text, such as "topk:0.01"."""

    none = Compressor
    fp16 = FP16Compressor


Choice = type[Compressor] | Compressor | str


def split(compression: Choice) -> tuple[type[Compressor] | Compressor, str | None]:
    """Splits a choice into the compressor that runs in Python and the codec that the runtime runs."""
    return (Compressor, compression) if isinstance(compression, str) else (compression, None)
