"""Runs stock ONNX Runtime's sessions on Kiln, as a plug-in execution provider.

Importing this wraps two of ONNX Runtime's methods, since it has no hooks for these:

- It ignores the providers in a session's options if the session is also given a list of them, and
  much code gives `providers=["CPUExecutionProvider"]`. So the method that creates a session drops
  such a list, but only if `add_to` has seen the options.
- It warns of the nodes that Kiln leaves, unless its own provider is added after Kiln. Adding that
  twice is an error, and options do not tell what they hold. So the method that adds keeps count.
"""

import functools
import pathlib
import re
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from . import _arguments, _kiln

__all__ = ["PROVIDER", "add_to"]

PROVIDER = "KilnExecutionProvider"

_LIBRARY = pathlib.Path(_kiln.__file__).with_name("libkiln_onnxruntime.so")
if not _LIBRARY.exists():
    raise ImportError(
        "This Kiln has no provider for ONNX Runtime, because it was built without ONNX Runtime's "
        "headers. They are in conda-forge's package onnxruntime-cpp, 1.24 or later. In Kiln's "
        "source, run `./dev onnxruntime`, which fetches them, or set the environment variable "
        "KILN_ONNXRUNTIME_INCLUDE_DIR to the folder of onnxruntime_c_api.h. Then build or install "
        "Kiln again. The wheel that `./dev wheel` makes always has the provider."
    )

import onnxruntime  # noqa: E402 (Installing it would not help a Kiln that has no provider.)

if tuple(map(int, re.findall(r"\d+", onnxruntime.__version__))) < (1, 24):
    raise ImportError(
        f"Kiln needs ONNX Runtime 1.24 or later, but this is {onnxruntime.__version__}. "
        "Run: pip install --upgrade onnxruntime"
    )

_CPU = "CPUExecutionProvider"
# It runs no node, but get_available_providers() lists it, and programs pass that list on.
_AZURE = "AzureExecutionProvider"
# Where ONNX Runtime keeps the provider's option. It also marks the options that ask for Kiln.
_FAST_MATH_KEY = f"ep.{PROVIDER.lower()}.fast_math"

_lock = threading.RLock()
_options_with_cpu: weakref.WeakSet[Any] = weakref.WeakSet()


def add_to(session_options: onnxruntime.SessionOptions, fast_math: bool = False) -> None:
    """Makes the sessions that are created with `session_options` run on Kiln.

    `fast_math` allows Winograd's convolution, which rounds differently. A later call on the same
    options replaces it. A session that cannot have Kiln gives a RuntimeWarning with the reason.
    """
    if not isinstance(session_options, onnxruntime.SessionOptions):
        wanted = "an onnxruntime.SessionOptions"
        raise TypeError(_arguments.complaint("session_options", session_options, wanted))
    setting = "1" if _arguments.flag("fast_math", fast_math) else "0"
    with _lock:
        earlier = _entry(session_options, _FAST_MATH_KEY)
        if earlier is None:
            session_options.add_provider_for_devices([_kiln_device()], {"fast_math": setting})
        elif earlier != setting:
            session_options.add_session_config_entry(_FAST_MATH_KEY, setting)


def _device(provider: str) -> Any:
    return next((one for one in onnxruntime.get_ep_devices() if one.ep_name == provider), None)


def _kiln_device() -> Any:
    if _device(PROVIDER) is None:
        onnxruntime.register_execution_provider_library(PROVIDER, str(_LIBRARY))
    return _device(PROVIDER)


def _entry(options: onnxruntime.SessionOptions, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return None


def _wrap(owner: type, name: str, wrapper: Callable[..., None]) -> None:
    """The wrapper is passed the method, and then the method's arguments."""
    method = getattr(owner, name, None)
    # If a later release renames the private one, its own warning still reports a lost provider.
    if method is None or hasattr(method, "wrapped_by_kiln"):
        return

    @functools.wraps(method)
    def wrapped(*arguments: Any, **keywords: Any) -> None:
        wrapper(method, *arguments, **keywords)

    wrapped.wrapped_by_kiln = True  # type: ignore[attr-defined]
    setattr(owner, name, wrapped)


def _add_provider(add: Callable[..., None], options: Any, devices: Any, *arguments: Any) -> None:
    is_cpu = any(getattr(device, "ep_name", None) == _CPU for device in devices)
    if not (is_cpu and options in _options_with_cpu):
        add(options, devices, *arguments)
    if is_cpu:
        _options_with_cpu.add(options)


def _create_session(
    create: Callable[..., None],
    session: Any,
    providers: Any,
    provider_options: Any,
    *arguments: Any,
    **keywords: Any,
) -> None:
    options = session._sess_options

    def create_on(names: Any, their_options: Any = None) -> None:
        session._sess_options = options  # Creating a session replaces them with a copy.
        create(session, names, their_options, *arguments, **keywords)

    is_options = isinstance(options, onnxruntime.SessionOptions)
    if not is_options or _entry(options, _FAST_MATH_KEY) is None:
        return create_on(providers, provider_options)

    if providers is not None and providers is getattr(session, "_fallback_providers", None):
        _warn_of_loss("ONNX Runtime fell back after an error")
        return create_on(providers)

    available = onnxruntime.get_available_providers()
    # This checks the list, and warns of names that are not available, as without Kiln.
    normalize = onnxruntime.capi.onnxruntime_inference_collection.check_and_normalize_provider_args
    names, their_options = normalize(providers, provider_options, [*available, PROVIDER])
    if others := sorted(set(names) & set(available) - {PROVIDER, _CPU, _AZURE}):
        create_on(names, their_options)
        reason = (
            f"`providers` names {', '.join(others)}, and so replaces the providers in the "
            "session's options. To have both, add them all to the options and give no list"
        )
    else:
        _create_from_options(create_on, options)
        reason = f"its options have {_CPU} first, which takes every node. Call add_to earlier"
    if next(name for name in session.get_providers() if name in (PROVIDER, _CPU)) != PROVIDER:
        _warn_of_loss(reason)


def _create_from_options(create_on: Callable[[Any], None], options: Any) -> None:
    with _lock:
        # A session's get_session_options() has the settings, but not the providers.
        if not options.has_providers():
            options.add_provider_for_devices([_kiln_device()], {})
        if _entry(options, "session.disable_cpu_ep_fallback") != "1":
            options.add_provider_for_devices([_device(_CPU)], {})
        # ONNX Runtime cannot save the nodes that a provider has compiled, so a session without Kiln
        # writes the file. The lock keeps other threads from the options while they have no path.
        if path := options.optimized_model_filepath:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*already been configured with providers")
                create_on([_CPU])
            options.optimized_model_filepath = ""
            try:
                return create_on(None)
            finally:
                options.optimized_model_filepath = path
    create_on(None)


def _warn_of_loss(reason: str) -> None:
    warnings.warn(f"This session does not run on Kiln: {reason}.", RuntimeWarning, stacklevel=5)


_wrap(onnxruntime.InferenceSession, "_create_inference_session", _create_session)
_wrap(onnxruntime.SessionOptions, "add_provider_for_devices", _add_provider)
