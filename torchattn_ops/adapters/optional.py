"""Import a package that may be absent, broken, or replaced by our own stand-in."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from torchattn_ops.core.errors import Broken, describe, is_fatal
from torchattn_ops.core.target import Target

# The attribute in which a real module keeps the names that we replaced; None for one that we added.
ORIGINALS = "__torchattn_ops_originals__"
_NOT_IMPORTED = object()
# Searching the path again on every call would cost more than a small op does.
_unavailable: dict[tuple[str, Target], str] = {}


def load(name: str, target: Target) -> ModuleType | str:
    """Return the real package, or the reason why not, which is `Broken` if its import failed."""
    present = sys.modules.get(name, _NOT_IMPORTED) is not _NOT_IMPORTED
    if not present and (reason := _unavailable.get((name, target))):
        return reason
    try:
        module = importlib.import_module(name)  # waits if another thread is importing it
    except (Exception, SystemExit) as error:
        if is_fatal(error):
            raise
        absent = isinstance(error, ModuleNotFoundError) and error.name == name
        reason = f"{name} is not installed" if absent else Broken(f"import {describe(error)}")
        if not present:
            _unavailable[name, target] = reason
        return reason
    if getattr(module, "__torchattn_ops_stand_in__", False) is True:
        return f"the module {name} is torchattn-ops' own stand-in"
    if originals := getattr(module, "__dict__", {}).get(ORIGINALS):
        replaced, module = module, ModuleType(name)
        vars(module).update({**vars(replaced), **originals})
    return module
