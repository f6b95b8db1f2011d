"""Use the ops from other libraries. Importing this package imports none of them."""

from .diffusers import DiffusersHandle, enable_diffusers, register_diffusers_model
from .handle import Handle
from .stand_ins import install_stand_ins
from .transformers import register_transformers

__all__ = [
    "DiffusersHandle",
    "Handle",
    "enable_diffusers",
    "install_stand_ins",
    "register_diffusers_model",
    "register_transformers",
]
