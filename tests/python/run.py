#!/usr/bin/env python3
"""Installs a wheel and tests it, for `cargo xtask python` and for the GPU bundle, which has no Rust.

The wheel and the requirements go into a virtual environment. If PYTHON names an interpreter, that one is used
unchanged, with the wheel in a temporary folder. BUFFERRY_BACKEND picks the backend. Other arguments go to unittest.
"""
import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SKIPPED = 77
PIP = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]


def jax_runs(python: str, platform: str, check: str) -> bool:
    command, environment = [python, "-c", f"import jax; {check}"], {**os.environ, "JAX_PLATFORMS": platform}
    return subprocess.call(command, env=environment, stderr=subprocess.DEVNULL) == 0


def own_interpreter(optional: bool) -> str | None:
    if os.environ.get("PYTHON"):
        return os.environ["PYTHON"]
    if optional and jax_runs(sys.executable, "cpu", "assert jax.__version_info__ >= (0, 10)"):
        return sys.executable
    return None


def install(*command: str | Path, optional: bool = False) -> None:
    if subprocess.call(command, stdout=sys.stderr) != 0:
        print(f"cannot install {command[-1]}", file=sys.stderr)
        sys.exit(SKIPPED if optional else 1)


def fill(venv: Path, requirements: Path, optional: bool) -> str:
    """Gives the environment's Python. If it has all that is required, this needs no network."""
    python = venv.absolute() / "bin/python"
    if not python.exists() or not (venv / "bin/pip").exists():
        install(sys.executable, "-m", "venv", venv, optional=optional)
    install(python, *PIP, *["--retries=0"] * optional, "-r", requirements, optional=optional)
    return str(python)


def test(python: str, arguments: list[str]) -> int:
    library = subprocess.check_output([python, "-m", "bufferry", "--library"], text=True).strip()
    os.environ.update(PYTHONDONTWRITEBYTECODE="1", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    # JAX fails if it cannot start a platform that is named. The first one is its default.
    has_gpu = os.environ.get("BUFFERRY_BACKEND") != "host" and jax_runs(python, "cuda", "jax.devices()")
    os.environ.update(BUFFERRY_LIBRARY=library, PJRT_NAMES_AND_LIBRARY_PATHS=f"bufferry:{library}",
                      JAX_PLATFORMS="cuda,cpu,bufferry" if has_gpu else "cpu,bufferry",
                      BUFFERRY_HOST_DEVICES=os.environ.get("BUFFERRY_HOST_DEVICES") or "2")
    return subprocess.call([python, "-m", "unittest", "discover", "--start-directory", HERE, *arguments])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--venv", type=Path, required=True, metavar="FOLDER", help="where to install")
    parser.add_argument("--requirements", type=Path, default=HERE / "requirements.txt", metavar="FILE")
    parser.add_argument("--wheel", type=Path, metavar="FILE", help="the wheel to test")
    parser.add_argument("--where-possible", action="store_true",
                        help=f"prefer this interpreter's JAX, and exit with {SKIPPED} if none can be had")
    parser.add_argument("--print-interpreter", action="store_true", help="only install, and say which Python to use")
    arguments, rest = parser.parse_known_args()
    if not arguments.wheel and not arguments.print_interpreter:
        parser.error("name a --wheel")
    if arguments.wheel and not arguments.wheel.is_file():
        parser.error(f"no wheel at '{arguments.wheel}'")

    own = own_interpreter(arguments.where_possible)
    if not own:
        os.environ.pop("PYTHONPATH", None)
    python = own or fill(arguments.venv, arguments.requirements, arguments.where_possible)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.wheel:
            place = ["--target", folder] if own else ["--force-reinstall"]
            install(python, *PIP, "--no-index", "--no-deps", *place, arguments.wheel)
        if arguments.print_interpreter:
            print(python)
            return 0
        if own:
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        return test(python, rest)


if __name__ == "__main__":
    sys.exit(main())
