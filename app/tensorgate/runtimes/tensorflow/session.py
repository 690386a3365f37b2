"""Opens a TensorFlow session. The first sessions of a process fix some options for all later ones.

Import it after `saved_model` has set TensorFlow's log level.
"""

import logging
import threading
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.frameworks.devices import CPU, WantedGpu, how_to_replace, wanted_gpu
from tensorgate.util.text import counted

log = logging.getLogger("tensorgate")

_OWN_PROCESS = 'set execution = "process" in model.toml'
_GPU = "gpu"
_lock = threading.Lock()
_fixed: dict[str, Any] = {}
"""The options that this process can no longer change. Guarded by `_lock`."""


def open_session(source: ModelSource, placed: WantedGpu | None = None) -> tuple[Any, str]:
    """Return the session and its device. `placed` is a GPU that a manifest has chosen."""
    options = source.config.saved_model
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=options.intra_op_threads or source.threads,
        allow_soft_placement=True,
    )
    # The default pool has the size that the first session asked for. Use one pool for each size.
    size = options.inter_op_threads or source.threads
    config.session_inter_op_thread_pool.add(num_threads=size, global_name=f"tensorgate-{size}")
    used: dict[str, Any] = {"intra_op_threads": config.intra_op_parallelism_threads}
    with _lock:
        if gpu := _usable_gpu(source, placed):
            if gpu.index or ":" in source.config.device:  # Otherwise the graph may use them all.
                config.gpu_options.visible_device_list = str(gpu.index)
            config.gpu_options.per_process_gpu_memory_fraction = options.gpu_memory_fraction
            config.gpu_options.allow_growth = not options.gpu_memory_fraction
            used |= {_GPU: gpu.index, "gpu_memory_fraction": options.gpu_memory_fraction}
        else:
            config.device_count["GPU"] = 0
        session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        for name, value in used.items():
            first = _fixed.setdefault(name, value)
            if first != value and getattr(options, name) and source.instance == 0:
                log.warning(
                    "%s: %s = %s has no effect, as an earlier model made it %s for this whole "
                    "process; %s",
                    *(source.file, name, value, first, _OWN_PROCESS),
                )
    return session, gpu.device if gpu else CPU


def _usable_gpu(source: ModelSource, placed: WantedGpu | None) -> WantedGpu | None:
    gpu = placed or wanted_gpu(source, usual_index=_fixed.get(_GPU, 0))
    if gpu is None:
        return None
    if source.config.saved_model.gpu_memory_fraction and not gpu.asked_by:
        gpu = replace(gpu, asked_by="a GPU memory fraction is set")
    count = len(tf.config.list_physical_devices("GPU"))
    install = how_to_replace("tensorflow-cpu tensorflow", "tensorflow-gpu")
    if not count and not tf.test.is_built_with_cuda():
        gpu.fall_back(f"this build of TensorFlow has no CUDA support; {install}")
    elif not count:
        gpu.fall_back(
            "TensorFlow finds no GPU. Check the NVIDIA driver and CUDA_VISIBLE_DEVICES. "
            f"If a CUDA library is missing, {install}"
        )
    elif gpu.index >= count:
        gpu.fall_back(f"TensorFlow finds only {counted(count, 'GPU')}")
    elif gpu.index != _fixed.get(_GPU, gpu.index):
        gpu.fall_back(f"TensorFlow uses cuda:{_fixed[_GPU]} for this whole process; {_OWN_PROCESS}")
    else:
        return gpu
    return None
