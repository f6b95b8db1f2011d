"""Set up .venv in this checkout, then run the quickstart, the tests or the linters in it.

The environment sees the packages of the Python that runs this script, so a ROCm or CUDA torch
and its Triton are used as they are. Nothing outside .venv is installed or replaced.
"""

import argparse
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH = "torch==2.13.0"  # only where there is none
TRITON = "triton==3.6.0"  # only beside a CPU torch, to interpret and compile the kernels


def python(*args: str) -> None:
    if code := subprocess.call([str(PYTHON), *args], cwd=ROOT):
        sys.exit(code)


def ask(code: str) -> str:
    return subprocess.check_output([str(PYTHON), "-c", code], text=True, cwd=ROOT).strip()


def has(module: str) -> bool:
    return ask(f"import importlib.util as u; print(u.find_spec({module!r}) is not None)") == "True"


def install(*args: str) -> None:
    print("installing", *args, flush=True)
    python("-m", "pip", "install", "--quiet", "--disable-pip-version-check", *args)


def set_up(extras: str, wants_triton: bool) -> None:
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    if Path(sys.prefix).resolve() != ENVIRONMENT:
        outer = site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
        packages = Path(ask("import sysconfig; print(sysconfig.get_path('purelib'))"))
        lines = (f"import site; site.addsitedir({folder!r})\n" for folder in outer)
        (packages / "outer.pth").write_text("".join(lines), encoding="utf-8")
    if not has("torch"):
        if Path("/dev/kfd").exists():
            sys.exit("This machine has an AMD GPU. Install a ROCm torch first: see docs/amd.md.")
        install(TORCH)
    python("-c", "import torchattn_ops")  # it says so if torch is too old
    version, gpu_build = ask(
        "import importlib.metadata as m, torch; v = torch.version\n"
        "print(m.version('torch'), bool(v.cuda or v.hip))"
    ).split()
    if wants_triton and gpu_build == "False" and sys.platform == "linux" and not has("triton"):
        install(TRITON)
    install("--editable", f".{extras}", f"torch==={version}")  # an error, sooner than another torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["quickstart", "test", "lint"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the quickstart or pytest")
    args = parser.parse_args()
    if args.task == "quickstart":
        set_up("", wants_triton=False)
        python("examples/quickstart.py", *args.arguments)
    elif args.task == "test":
        set_up("[test]", wants_triton=True)
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # each worker has a core of its own
        workers = ["--numprocesses", "logical", "--maxprocesses", "4", "--dist", "worksteal"]
        python("-m", "pytest", "-q", *workers, *args.arguments)
    else:
        set_up("[lint]", wants_triton=False)
        python("-m", "ruff", "check")
        python("-m", "ruff", "format", "--check")
        python("-m", "mypy")


if __name__ == "__main__":
    main()
