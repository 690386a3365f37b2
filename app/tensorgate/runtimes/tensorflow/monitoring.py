"""TF-Serving's monitoring file. It gives a setting, so it is read before NumPy may be imported."""

from pathlib import Path

from tensorgate.runtimes.pbtxt.reader import Schema, read_file
from tensorgate.util.text import quote

_MONITORING: Schema = {"prometheus_config": {"enable": bool, "path": str}}
_METRICS_PATH = "/monitoring/prometheus/metrics"


def read_metrics_path(file: Path) -> str | None:
    prometheus = read_file(file, _MONITORING).get("prometheus_config")
    if not prometheus or not prometheus["enable"]:
        return None
    path: str = prometheus["path"] or _METRICS_PATH
    if not path.startswith("/") or "{" in path:
        raise prometheus.error("path", f"path must be plain and start with /, got {quote(path)}")
    return path
