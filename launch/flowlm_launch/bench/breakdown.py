"""Where a device's busy time goes, from torch's profiler."""

from collections.abc import Iterator
from typing import Any

OPTIMIZER_LABEL = "flowlm.optimizer"
KINDS = ("matrix products", "attention", "elementwise", "head", "optimizer", "communication")

# The first kind that matches an operation, or any that encloses it, counts.
_PREFIXES = {
    "communication": ("c10d::", "nccl:", "gloo:", "record_param_comms"),
    "optimizer": (OPTIMIZER_LABEL,),
    "head": ("_CrossEntropy",),
    "attention": ("aten::_scaled_dot_product", "flash_attn::"),
    "matrix products": ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"),
}


def _names(event: Any) -> Iterator[str]:
    while event is not None:
        yield event.name
        event = event.cpu_parent


def seconds_by_kind(profile: Any, on_gpu: bool) -> dict[str, float]:
    """On a GPU, the time of the kernels that each operation launched; communication overlaps the rest."""
    seconds = dict.fromkeys(KINDS, 0.0)
    for event in profile.events():
        if event.device_type.name != "CPU":
            continue
        if on_gpu:
            # A label has a twin on the GPU that spans its kernels.
            kernels = (k for k in event.kernels if not (event.is_user_annotation and k.name == event.name))
            microseconds = sum(kernel.duration for kernel in kernels)
        else:
            microseconds = event.self_cpu_time_total
        if microseconds:
            names = list(_names(event))
            matches = (kind for kind, starts in _PREFIXES.items() if any(n.startswith(starts) for n in names))
            seconds[next(matches, "elementwise")] += microseconds / 1e6
    return seconds
