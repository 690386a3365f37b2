"""Whose fault it is when a model fails on inputs that were made up for it."""

import re

from tensorgate.errors import DeadlineExceeded, Fault, ModelFailure

# Faults cross from the model's process as a kind and a text, so the text has to tell them apart.
_CLEARLY_ITS_OWN = re.compile(
    "|".join(
        (
            r"the process of model .* (was killed|exited)",
            r"raised (NameError|ImportError|ModuleNotFoundError|AttributeError: (?!'NoneType'))",
            r"failed: (predict must return|it returned the|output '|calling ')",
            r"failed: (execute |a decoupled model|expected an InferenceResponse|it sent \d)",
            r"was left without an input",
            r"model '.*' is not served",
            r"unknown model '(?!hello'|')",  # Unless the name is our own made-up text.
        )
    )
)


def is_the_models(fault: Fault) -> bool:
    """No input excuses a crash, a hang, a mistake in the code or a broken signature."""
    return isinstance(fault, DeadlineExceeded) or bool(_CLEARLY_ITS_OWN.search(str(fault)))


def trace_in(fault: Fault) -> str:
    return fault.trace if isinstance(fault, ModelFailure) else ""
