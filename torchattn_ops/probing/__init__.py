"""Measure, on a program's own attention calls, what each precision and Sol setting would lose."""

from torchattn_ops.probing.probe import Probe, probe

__all__ = ["Probe", "probe"]
