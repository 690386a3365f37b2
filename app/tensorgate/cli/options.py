"""A flag for each setting, made from the settings themselves so that the two cannot drift."""

from typing import Any, Literal, get_args, get_origin

import click
from pydantic import ByteSize
from pydantic.fields import FieldInfo

from tensorgate.config.settings import Settings

# Any user of the machine can read a command line, so keys come from a file or the environment.
_NOT_FLAGS = {"path", "api_keys", "admin_keys"}
_METAVARS = {
    "_s": "SECONDS",
    "_file": "FILE",
    "_dir": "FOLDER",
    "_port": "PORT",
    "_model": "NAME",
    "_name": "NAME",
}


def setting_options() -> list[click.Option]:
    fields = Settings.model_fields
    return [_option(name, fields[name]) for name in fields if name not in _NOT_FLAGS]


def _option(name: str, field: FieldInfo) -> click.Option:
    flag = name.replace("_", "-")
    kinds = (field.annotation, *get_args(field.annotation))
    text = field.description or ""
    if bool in kinds:
        # Never click's own default, which would override the environment.
        return click.Option([f"--{flag}/--no-{flag}", name], default=None, help=text)
    if isinstance(field.default, ByteSize):
        metavar, text = "SIZE", f"{text}  [default: {field.default.human_readable()}]"
    else:
        metavar = "N" if int in kinds else "TEXT"
        metavar = next((word for end, word in _METAVARS.items() if name.endswith(end)), metavar)
        text += "" if field.default in (None, []) else f"  [default: {field.default}]"
    if get_origin(field.annotation) is Literal:
        metavar = f"[{'|'.join(get_args(field.annotation))}]"
    is_list = get_origin(field.annotation) is list
    text += "  [repeatable]" if is_list else ""
    return click.Option([f"--{flag}", name], multiple=is_list, metavar=metavar, help=text)


def given(values: dict[str, Any]) -> dict[str, Any]:
    """The settings that were on the command line."""
    return {
        name: ",".join(value) if isinstance(value, tuple) else value
        for name, value in values.items()
        if value not in (None, ())
    }


def foreign_flag(name: str, kind: Any, help: str, multiple: bool = False) -> click.Option:
    """Another server's flag. A boolean one is `--name`, `--name=true` or `--name=false`."""
    declarations = [f"--{name}", f"their_{name.replace('-', '_')}"]
    if kind is bool:
        return click.Option(declarations, type=bool, is_flag=False, flag_value=True, help=help)
    return click.Option(declarations, type=kind, multiple=multiple, help=help)


def with_one_source(chosen: dict[str, Any]) -> dict[str, Any]:
    """PATH and --demo each override the other's variable."""
    if "path" in chosen or chosen.get("demo"):
        return {"path": None, "demo": False, **chosen}
    return chosen
