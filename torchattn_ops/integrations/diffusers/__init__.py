"""Sage, or Sol with its schedule, in a diffusers pipeline or model."""

from torchattn_ops.integrations.diffusers.enable import DiffusersHandle, enable_diffusers
from torchattn_ops.integrations.diffusers.models import register_diffusers_model

__all__ = ["DiffusersHandle", "enable_diffusers", "register_diffusers_model"]
