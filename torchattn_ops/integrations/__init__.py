"""Use the ops from other libraries. Importing this package imports none of them."""

from torchattn_ops.integrations.diffusers import (
    DiffusersHandle,
    enable_diffusers,
    register_diffusers_model,
)
from torchattn_ops.integrations.handle import Handle
from torchattn_ops.integrations.stand_ins.install import install_stand_ins
from torchattn_ops.integrations.transformers import register_transformers

__all__ = [
    "DiffusersHandle",
    "Handle",
    "enable_diffusers",
    "install_stand_ins",
    "register_diffusers_model",
    "register_transformers",
]
