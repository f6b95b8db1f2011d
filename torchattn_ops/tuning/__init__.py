"""The profile that `torchattn-ops tune` saves, and that routing and `patch_sdpa` follow."""

from .profile import Profile
from .store import profile_for, status

__all__ = ["Profile", "profile_for", "status"]
