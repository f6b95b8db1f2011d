"""Nodes for ComfyUI. `torchattn-ops comfyui install` makes it load them."""

from torchattn_ops.integrations.comfyui.nodes import AttentionNode, ProbeNode

NODE_CLASS_MAPPINGS = {"TorchAttnOps": AttentionNode, "TorchAttnOpsProbe": ProbeNode}
NODE_DISPLAY_NAME_MAPPINGS = {
    "TorchAttnOps": "Fast Attention (torchattn-ops)",
    "TorchAttnOpsProbe": "Probe Attention (torchattn-ops)",
}

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
