"""Set up, then open the notebooks (`python run.py lab`) or run the tests (`python run.py test`).

It installs into the active virtual or conda environment if there is one, and into .venv if not.
"""

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
COMMANDS = {"lab": ("notebooks", ["jupyterlab", "notebooks/01_quick_start.ipynb"]), "test": ("dev", ["pytest"])}
WINDOWS_CUDA = "https://download.pytorch.org/whl/cu130"


def environment() -> tuple[Path, Path]:
    """The environment's folder and its Python."""
    in_conda = os.environ.get("CONDA_PREFIX") == sys.prefix and os.environ.get("CONDA_DEFAULT_ENV") != "base"
    if sys.prefix != sys.base_prefix or in_conda:
        return Path(sys.prefix), Path(sys.executable)
    folder = ROOT / ".venv"
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    return folder, python


def lab_options(given: list[str]) -> list[str]:
    """Rented containers run as root, and their Jupyter settings often listen on every address."""
    if not hasattr(os, "geteuid") or os.geteuid() != 0:
        return []
    names = {option.partition("=")[0] for option in given}
    options = [] if "--allow-root" in names else ["--allow-root"]
    return options if names & {"--ip", "--ServerApp.ip"} else [*options, "--ip=127.0.0.1"]


def main() -> int:
    if sys.version_info < (3, 15):
        sys.exit("Holdover needs Python 3.15 or later.")
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    extra, command = COMMANDS[sys.argv[1]]
    folder, python = environment()
    stamp = folder / f".holdover-{extra}"
    wanted = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if not stamp.exists() or stamp.read_text() != wanted:
        pip = [str(python), "-m", "pip", "install"]
        # The default torch uses the GPU on Linux and macOS, but not on Windows.
        first = [[*pip, "torch", "--index-url", WINDOWS_CUDA]] if os.name == "nt" and shutil.which("nvidia-smi") else []
        if any(subprocess.call(step, cwd=ROOT) for step in [*first, [*pip, "-e", f".[{extra}]"]]):
            sys.exit("The installation failed. pip's message is above.")
        stamp.write_text(wanted)
    os.environ["PATH"] = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    options = lab_options(sys.argv[2:]) if sys.argv[1] == "lab" else []
    process = subprocess.Popen([str(python), "-m", *command, *options, *sys.argv[2:]], cwd=ROOT)
    while True:
        with contextlib.suppress(KeyboardInterrupt):  # the child gets it too, and decides
            return process.wait()


if __name__ == "__main__":
    sys.exit(main())
