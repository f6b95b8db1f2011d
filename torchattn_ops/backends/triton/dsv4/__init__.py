"""DeepSeek-V4 sparse attention: each query attends to rows gathered from two pools."""
