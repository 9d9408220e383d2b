"""The pytest plugin: `@pytest.mark.ranks(2, 4)` runs a test on 2 ranks, and again on 4.

It stands outside the package so that suites without the mark do not import torch.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Generator
from typing import Any

import pytest

_COUNT = "_rankwise_ranks"
_VERDICTS: dict[str, Any] = {"Skipped": pytest.skip, "XFailed": pytest.xfail}


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(*counts, timeout=300): run the test in that many processes, in a Gloo process group",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("ranks"):
        counts = marker.args
        if not counts or {type(n) for n in counts} != {int} or set(marker.kwargs) - {"timeout"}:
            pytest.fail(
                f"{metafunc.definition.nodeid}: the mark takes counts and a timeout, "
                "as in @pytest.mark.ranks(2, 4, timeout=60)",
                pytrace=False,
            )
        if len(counts) > 1:
            metafunc.fixturenames.append(_COUNT)
            metafunc.parametrize(_COUNT, counts, ids=[f"{n}ranks" for n in counts])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    marker = item.get_closest_marker("ranks")
    if marker is None or not isinstance(item, pytest.Function):
        return (yield)
    test = item.obj
    if inspect.iscoroutinefunction(test):
        pytest.fail("the mark `ranks` cannot run an async test", pytrace=False)
    parameters: dict[str, Any] = item.callspec.params if hasattr(item, "callspec") else {}
    if len(marker.args) != 1 and _COUNT not in parameters:
        pytest.fail("on a unittest method, the mark `ranks` takes one count", pytrace=False)
    count = parameters.get(_COUNT, marker.args[0])
    item.obj = functools.partial(_run, test, count, marker.kwargs.get("timeout", 300))
    try:
        return (yield)
    finally:
        item.obj = test


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Shows a failed test's reports whole: an assertion cuts them short."""
    outcome = yield
    recent = getattr(sys.modules.get("rankwise._verify"), "recent", [])
    if outcome.failed:
        outcome.sections += [("rankwise.verify", str(report)) for report in recent]
    if outcome.when == "teardown":
        recent.clear()
    return outcome


def _call(test: Callable[..., Any], fixtures: dict[str, Any]) -> None:
    """Runs on a rank. pytest's own exceptions cannot be pickled, so they travel by name."""
    try:
        test(**fixtures)
    except (pytest.skip.Exception, pytest.xfail.Exception) as verdict:
        raise _Verdict(type(verdict).__name__, verdict.msg) from None


class _Verdict(Exception):
    pass


def _run(test: Callable[..., Any], count: int, timeout: float, /, **fixtures: Any) -> None:
    __tracebackhide__ = True
    from rankwise._spawn import RankError, run_on_ranks

    try:
        run_on_ranks(functools.partial(_call, test, fixtures), count, timeout=timeout)
        return
    except RankError as failure:
        error, message = failure.error, str(failure)
    if isinstance(error, _Verdict):
        _VERDICTS[error.args[0]](error.args[1])
    pytest.fail(message, pytrace=False)
