"""The current streams of PyTorch and CuPy, for the extension module. This imports neither."""

import sys
from typing import Any


def _torch() -> Any:
    """The `torch` module, if it is imported and has initialised CUDA."""
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def current(gpu: int) -> list[int]:
    """The handles of each library's current stream on `gpu`, or else that of the default stream."""
    streams = []
    if torch := _torch():
        # `current_stream` creates an object, which takes longer than a barrier.
        streams.append(torch._C._cuda_getCurrentRawStream(gpu))
    if cupy := sys.modules.get("cupy"):
        streams.append(cupy.cuda.get_current_stream(gpu).ptr)
    return streams or [0]


def capturing(gpu: int | None) -> int | None:
    """The handle of a current stream that is being captured. `gpu` is None until it is open."""
    if (torch := _torch()) and torch.cuda.is_current_stream_capturing():
        return int(torch.cuda.current_stream().cuda_stream)
    if gpu is not None and (cupy := sys.modules.get("cupy")):
        stream = cupy.cuda.get_current_stream(gpu)
        if stream.ptr and stream.is_capturing():
            return int(stream.ptr)
    return None


def handle_of(stream: Any) -> int:
    """The handle of a `torch.Stream`, which `torch.accelerator` and `torch.compile` give."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(stream, torch.Stream) and stream.device.type == "cuda"):
        raise TypeError(f"{type(stream)} is not a CUDA stream")
    same = torch.cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )
    return int(same.cuda_stream)
