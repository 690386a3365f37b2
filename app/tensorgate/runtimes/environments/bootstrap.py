"""A script that starts a model's process in the model's own environment.

It makes our two packages importable, and nothing else of the folder that they are installed in.
The arguments are the module to run, the connection's descriptor and the parent's process id.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


class _OurPackages:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in ("tensorgate", "triton_python_backend_utils"):
            return None
        return PathFinder.find_spec(name, [str(Path(__file__).parents[3])])


def main() -> None:
    sys.meta_path.insert(0, _OurPackages)
    sys.modules["tensorgate.config.model_toml"] = import_module("tensorgate.config.plain_tables")
    import_module("tensorgate.util.text").in_own_environment.set()
    module, descriptor, parent = sys.argv[1:]
    del sys.argv[1:]
    connection = import_module("tensorgate.ipc.spawn").attach(int(descriptor), int(parent))
    import_module(module).main(connection)


if __name__ == "__main__":
    main()
