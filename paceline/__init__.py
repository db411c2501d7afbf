"""Paceline's public names. Each loads on first use, so that a client imports neither torch nor Ray."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.errors import EngineError
    from paceline.llm import LLM
    from paceline.outputs import CompletionOutput, Logprob, RequestOutput
    from paceline.sampling_params import SamplingParams

__version__ = "0.1.0"
__all__ = ["LLM", "CompletionOutput", "EngineError", "Logprob", "RequestOutput", "SamplingParams"]

_MODULES = {
    "LLM": "llm",
    "CompletionOutput": "outputs",
    "EngineError": "errors",
    "Logprob": "outputs",
    "RequestOutput": "outputs",
    "SamplingParams": "sampling_params",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")
    return getattr(importlib.import_module(f"paceline.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
