"""The layers of flash-attention that programs import beside its attention."""
