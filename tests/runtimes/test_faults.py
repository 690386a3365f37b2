"""What a model raises becomes a fault with a reason and a bounded trace."""

import errno
import pickle
from pathlib import Path

import pytest

import triton_python_backend_utils as pb_utils
from tensorgate.engine.instances.child_main import pack_outcome, unpack_outcome
from tensorgate.errors import Code, InvalidInput, Origin, Reason
from tensorgate.runtimes.faults import as_call_fault, as_load_failure
from tensorgate.runtimes.triton.pb_utils.messages import to_outcome, to_response


def raised(code):
    try:
        exec(code)
    except Exception as error:
        return error


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("absent", Reason.CODE_ERROR),
        ("import absent", Reason.CODE_ERROR),
        ("(1).absent", Reason.CODE_ERROR),
        ("None.absent", Reason.OTHER),
        ("1 / 0", Reason.OTHER),
    ],
)
def test_an_error_that_no_input_excuses_says_so(code, reason):
    assert pickle.loads(pickle.dumps(as_call_fault(raised(code), "m"))).reason is reason


def test_a_fault_keeps_its_structure():
    fault = as_call_fault(InvalidInput("no", origin=Origin.FRAMEWORK, trace="here"), "m")
    assert (str(fault), fault.origin, fault.trace) == ("no", Origin.FRAMEWORK, "here")


def test_a_trace_is_bounded_and_keeps_its_last_cause():
    error = None
    for number in range(50):
        cause, error = error, ValueError(f"number {number} " + "z" * 100_000)
        error.__cause__ = cause
    trace = as_call_fault(error, "m").trace
    assert len(trace) < 17_000
    assert "ValueError: number 49" in trace


@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        (OSError(errno.EMFILE, "none left"), Reason.OUT_OF_RESOURCES),
        (RuntimeError("can't start new thread"), Reason.OUT_OF_RESOURCES),
        (OSError(errno.ENOENT, "no file"), Reason.OTHER),
    ],
)
def test_a_shortage_is_found_among_a_load_s_causes(cause, reason):
    error = ImportError("wrapped")
    error.__cause__ = cause
    assert as_load_failure(error, Path("model.py")).reason is reason


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("UNKNOWN", Code.UNKNOWN),
        ("INTERNAL", Code.INTERNAL),
        ("INVALID_ARG", Code.INVALID_ARGUMENT),
        ("ALREADY_EXISTS", Code.ALREADY_EXISTS),
        ("CANCELLED", Code.CANCELLED),
    ],
)
def test_a_triton_error_keeps_its_code_on_the_way_to_a_calling_model(name, code):
    error = pb_utils.TritonError("no", getattr(pb_utils.TritonError, name))
    fault = as_call_fault(to_outcome(pb_utils.InferenceResponse(error=error), ()), "m")
    fault = pickle.loads(pickle.dumps(fault))
    assert fault.code is code
    assert to_response(fault).error().code() == error.code()


def test_a_triton_response_s_parameters_reach_a_calling_model():
    outcome = to_outcome(pb_utils.InferenceResponse(parameters={"tokens": 3}), ())
    outcome = unpack_outcome(pickle.loads(pickle.dumps(pack_outcome(outcome))))
    assert to_response(outcome).parameters() == '{"tokens": 3}'
