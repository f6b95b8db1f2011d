"""Measure, on a program's own attention calls, what each precision and Sol setting would lose."""

from torchattn_ops.measure.probe.watcher import Probe, probe

__all__ = ["Probe", "probe"]
