"""Sage, or Sol with its schedule, in a diffusers pipeline or model."""

from .enable import enable_diffusers
from .handle import DiffusersHandle
from .models import register_diffusers_model

__all__ = ["DiffusersHandle", "enable_diffusers", "register_diffusers_model"]
