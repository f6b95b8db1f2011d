"""The entry points that vLLM and SGLang load in each of their processes.

They lie outside the package, so that an engine that has not asked for the ops imports none of it.
`torchattn-ops run` sets the variable.
"""

import importlib
import os


def _install(engine: str) -> None:
    if os.environ.get("TORCHATTN_OPS_ENGINES", "").strip() not in ("", "0"):
        importlib.import_module(f"torchattn_ops.integrations.engines.{engine}").install()


def vllm() -> None:
    _install("vllm")


def sglang() -> None:
    _install("sglang")
