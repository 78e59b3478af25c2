"""Compile GEMM epilogues to tuned AMD GPU assembly, and prove them right with no GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wavesmith.errors import Error

if TYPE_CHECKING:
    from wavesmith.api import export
    from wavesmith.api.checking import check
    from wavesmith.api.compiling import compile
    from wavesmith.api.emulating import emulate
    from wavesmith.api.kernels import elementwise, gemm

__all__ = ["Error", "check", "compile", "elementwise", "emulate", "export", "gemm"]
__version__ = "0.1.0"

# Loaded on first use, so that `wavesmith --help` never waits for NumPy.
_HOMES = {
    "compile": "wavesmith.api.compiling",
    "check": "wavesmith.api.checking",
    "emulate": "wavesmith.api.emulating",
    "gemm": "wavesmith.api.kernels",
    "elementwise": "wavesmith.api.kernels",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name == "export":
        return import_module("wavesmith.api.export")
    if not name.startswith("_"):
        from wavesmith.language.build import FORMS
        from wavesmith.language.functions import public_functions
        from wavesmith.language.trace import traced_function

        if name in (*public_functions(), *FORMS):
            return traced_function(name)
    raise AttributeError(f"module 'wavesmith' has no attribute {name!r}")
