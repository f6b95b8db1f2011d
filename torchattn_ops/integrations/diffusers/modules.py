"""Hand each SDPA call that comes from inside an attention module to that module's *site*.

Attention processors differ from model to model, but all end in `F.scaled_dot_product_attention`.
So each attention module notes when it is running, and our SDPA function hands us the calls that
come from inside one. Every other call passes through.

That is done in the class's `__call__`, because caches and offloading swap a module's `forward` in
and out, and torch's hooks do not run after Ctrl-C.
"""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from torchattn_ops.core import cache
from torchattn_ops.core._compat.libraries import with_diffusers_backend
from torchattn_ops.integrations.gain import outline
from torchattn_ops.integrations.handle import Handle
from torchattn_ops.integrations.tally import NATIVE
from torchattn_ops.sdpa.call import SdpaCall

if TYPE_CHECKING:
    from torchattn_ops.integrations.diffusers.idle import Idle
    from torchattn_ops.integrations.diffusers.runs import Runs
    from torchattn_ops.integrations.diffusers.sites import Site
    from torchattn_ops.integrations.diffusers.structure import SequenceInfo

_SITE = "_rocmattn_site"


class _Running:
    """The model and the attention module that a thread is in."""

    def __init__(self) -> None:
        self.sequence: SequenceInfo | None = None  # None outside a call of the model
        self.is_training = False  # that call is, even if its first layers need no gradient
        self.site: Site | None = None
        self.entered: Any = None  # that site's module, and the args and kwargs of its call
        self.served = False  # an SDPA call has come from it
        self.idle: Idle | None = None  # set if the model's attention is all left to torch
        # While that is unknown: its key, and why each call was left, or None if one was not.
        self.trial: tuple[Hashable, list[str | None]] | None = None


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
    key = outline(site.kind, call.query, call.key, call.attn_mask)
    out = None if key is None else cache.find(key)
    if out is None:
        out = site.serve(call)
        if key is not None and isinstance(out, str):
            cache.keep(key, out)
    if key is not None and running.trial is not None:
        running.trial[1].append(out if isinstance(out, str) and site.backend is None else None)
    if isinstance(out, Tensor):
        return out
    if out:
        site.runs.tally.add(NATIVE, out)
    if site.backend is None:
        return None
    running.site = None  # the module's own backend may call SDPA too
    try:
        return with_diffusers_backend(site.backend, *call)
    finally:
        running.site = site


vars(serve)["caller"] = functools.partial(operator.attrgetter("running.site"), thread)


def runs_of(model: nn.Module) -> Runs | None:
    """Return the `Runs` of the handle that has this model as a denoiser, or None if none has."""
    found = (vars(module).get(_SITE) for module in model.modules())
    return next((site.runs for site in found if site is not None and site.in_denoiser), None)


_sites_of_class: Counter[type] = Counter()
_class_changes: dict[type, Handle] = {}


def _note_calls(kind: Any) -> Handle:
    """Wrap a class's `__call__`, so that the thread records which of its modules is running."""
    own = vars(kind).get("__call__")

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        site, running = getattr(self, _SITE, None), thread.running
        # A base class may note its calls too.
        if site is None or site.idle is running.idle or running.site is site:
            if own is None:
                return super(kind, self).__call__(*args, **kwargs)
            return own(self, *args, **kwargs)
        outer = running.site, running.entered, running.served
        running.site, running.entered, running.served = site, (self, args, kwargs), False
        try:
            if own is None:
                output = super(kind, self).__call__(*args, **kwargs)
            else:
                output = own(self, *args, **kwargs)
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
    site.of_module = [] if earlier is None else earlier.of_module
    site.of_module.insert(0 if site.in_denoiser else len(site.of_module), site)
    vars(module)[_SITE] = site.of_module[0]
    weak = weakref.ref(module), weakref.ref(site)  # a part that the pipeline drops must be freed

    def detach() -> None:
        if (module := weak[0]()) is not None and (site := weak[1]()) is not None:
            site.of_module.remove(site)
            del vars(module)[_SITE]
            if site.of_module:
                vars(module)[_SITE] = site.of_module[0]
        _sites_of_class[kind] -= 1
        if not _sites_of_class[kind]:
            _class_changes.pop(kind).undo()

    handle.on_undo(detach)
