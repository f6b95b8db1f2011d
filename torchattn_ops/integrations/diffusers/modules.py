"""Hand each SDPA call that comes from inside an attention module to that module's *site*.

Attention processors differ from model to model, but all end in `F.scaled_dot_product_attention`.
So each attention module notes when it is running, and our SDPA function hands us the calls that
come from inside one. Every other call passes through.

That is done in the class's `__call__`, because caches and offloading swap a module's `forward` in
and out, and torch's hooks do not run after Ctrl-C.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from torchattn_ops.core._compat.libraries import with_diffusers_backend
from torchattn_ops.integrations.handle import Handle
from torchattn_ops.sdpa.call import SdpaCall

if TYPE_CHECKING:
    from torchattn_ops.integrations.diffusers.runs import Runs
    from torchattn_ops.integrations.diffusers.sites import Site
    from torchattn_ops.integrations.diffusers.structure import SequenceInfo

_SITE = "_rocmattn_site"


class _Running:
    """The model and the attention module that a thread is in."""

    def __init__(self) -> None:
        self.sequence: SequenceInfo | None = None  # None outside a call of the model
        self.site: Site | None = None
        self.entered: Any = None  # that site's module, and the args and kwargs of its call
        self.served = False  # an SDPA call has come from it


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running = _Running()  # compiled code loses what it writes to a `local` itself


thread = _Thread()


def serve(call: SdpaCall) -> Tensor | None:
    """Run an SDPA call that comes from an enabled attention module. Return None for any other."""
    running = thread.running
    if running.site is None:
        return None
    running.served, site = True, running.site
    out = site.attend(call)
    if out is not None or site.backend is None:
        return out
    running.site = None  # the module's own backend may call SDPA too
    try:
        return with_diffusers_backend(site.backend, *call)
    finally:
        running.site = site


def runs_of(model: nn.Module) -> Runs | None:
    """Return the `Runs` of the handle that has this model as a denoiser, or None if none has."""
    found = (vars(module).get(_SITE) for module in model.modules())
    return next((site.runs for site in found if site is not None and site.is_denoisers), None)


_sites_of_class: Counter[type] = Counter()
_class_changes: dict[type, Handle] = {}


def _note_calls(kind: Any) -> Handle:
    """Wrap a class's `__call__`, so that the thread records which of its modules is running."""
    own = vars(kind).get("__call__")

    def call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if own is not None:
            return own(module, *args, **kwargs)
        return super(kind, module).__call__(*args, **kwargs)

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        site, running = getattr(self, _SITE, None), thread.running
        if site is None or running.site is site:  # a base class may note its calls too
            return call(self, args, kwargs)
        outer = running.site, running.entered, running.served
        running.site, running.entered, running.served = site, (self, args, kwargs), False
        try:
            output = call(self, args, kwargs)
            if not running.served:
                site.report_bypass(self)
        finally:
            running.site, running.entered, running.served = outer
        return output

    changes = Handle()
    changes.set_attribute(kind, "__call__", __call__)
    return changes


def attach(handle: Handle, module: nn.Module, site: Site) -> None:
    """Give a module a site, until the handle is undone. Of several, a denoiser's serves."""
    kind, earlier = type(module), vars(module).get(_SITE)
    if not _sites_of_class[kind]:
        _class_changes[kind] = _note_calls(kind)
    _sites_of_class[kind] += 1
    site.rivals = [] if earlier is None else earlier.rivals
    site.rivals.insert(0 if site.is_denoisers else len(site.rivals), site)
    vars(module)[_SITE] = site.rivals[0]
    weak = weakref.ref(module), weakref.ref(site)  # a part that the pipeline drops must be freed

    def detach() -> None:
        if (module := weak[0]()) is not None and (site := weak[1]()) is not None:
            site.rivals.remove(site)
            del vars(module)[_SITE]
            if site.rivals:
                vars(module)[_SITE] = site.rivals[0]
        _sites_of_class[kind] -= 1
        if not _sites_of_class[kind]:
            _class_changes.pop(kind).undo()

    handle.on_undo(detach)
