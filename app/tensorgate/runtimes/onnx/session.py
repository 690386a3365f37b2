"""Opens an ONNX Runtime session on the device that the model should use."""

from collections.abc import Mapping
from typing import Any

import onnxruntime

from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.faults import cause_of
from tensorgate.runtimes.frameworks.devices import CPU, WantedGpu, how_to_replace

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_INSTALL = how_to_replace("onnxruntime onnxruntime-gpu", "onnx-gpu")


def open_session(
    source: ModelSource, given: Mapping[str, object], gpu: WantedGpu | None
) -> tuple[Any, str]:
    """Return the session and its device. `given` has attributes of `SessionOptions`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = source.threads
    # Threads that spin between calls take the CPU that the event loop needs to feed them.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for attribute, value in given.items():
        setattr(options, attribute, value)

    if gpu and _CUDA not in onnxruntime.get_available_providers():
        gpu.fall_back(f"this build of ONNX Runtime has no CUDA support; {_INSTALL}")
    elif gpu:
        # It does not find CUDA's libraries where pip puts them. Release 1.20 lacks this function.
        if hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()
        try:
            session = _open(source, options, [(_CUDA, {"device_id": gpu.index}), _CPU])
        except (RuntimeError, ValueError) as error:  # A bad graph raises other types.
            gpu.fall_back(f"ONNX Runtime cannot use {gpu.device}: {cause_of(error)}")
        else:
            if _CUDA in session.get_providers():
                return session, gpu.device
            gpu.fall_back(
                f"ONNX Runtime cannot use {gpu.device}, and printed the cause to standard error. "
                f"Check the NVIDIA driver. If a CUDA library is missing, {_INSTALL}"
            )
            return session, CPU
    return _open(source, options, [_CPU]), CPU


def _open(source: ModelSource, options: Any, providers: list[Any]) -> Any:
    """With its fallback on, a session moves to the CPU for good after one failure on the GPU."""
    session = onnxruntime.InferenceSession(str(source.file), options, providers, enable_fallback=0)
    session.disable_fallback()  # Older releases ignore the argument.
    return session
