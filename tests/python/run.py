#!/usr/bin/env python3
"""Runs JAX and NumPy against the library, for `cargo xtask python` and for the GPU bundle, which has no Rust.

It installs requirements.txt in a virtual environment, or uses the interpreter in PYTHON as it is.
BUFFERRY_BACKEND picks the backend. Other arguments go to unittest.
"""
import argparse
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
SKIPPED = 77


def has_jax():
    check = [sys.executable, "-c", "import jax, sys; sys.exit(jax.__version_info__ < (0, 10))"]
    return subprocess.call(check, env={**os.environ, "JAX_PLATFORMS": "cpu"}, stderr=subprocess.DEVNULL) == 0


def interpreter(venv, optional):
    if os.environ.get("PYTHON"):
        return os.environ["PYTHON"]
    if optional and has_jax():
        return sys.executable
    python, wanted, installed = venv / "bin/python", HERE / "requirements.txt", venv / "installed"
    if not installed.exists() or installed.read_bytes() != wanted.read_bytes():
        pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-r", wanted]
        for command in [sys.executable, "-m", "venv", "--clear", venv], pip + ["--retries=0"] * optional:
            if subprocess.call(command, stdout=sys.stderr) != 0:
                print(f"cannot install {wanted}", file=sys.stderr)
                sys.exit(SKIPPED if optional else 1)
        installed.write_bytes(wanted.read_bytes())
    return python


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--venv", type=Path, required=True, metavar="FOLDER", help="where to install")
    parser.add_argument("--where-possible", action="store_true",
                        help=f"prefer this interpreter's JAX, and exit with {SKIPPED} if none can be had")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--library", type=Path, metavar="FILE", help="the library to test")
    action.add_argument("--print-interpreter", action="store_true", help="only install, and say which Python has JAX")
    arguments, rest = parser.parse_known_args()
    if arguments.library and not arguments.library.is_file():
        parser.error(f"no library at '{arguments.library}'")
    python = interpreter(arguments.venv, arguments.where_possible)
    if arguments.print_interpreter:
        return print(python)

    library = arguments.library.resolve()
    os.environ.update(BUFFERRY_LIBRARY=str(library), PJRT_NAMES_AND_LIBRARY_PATHS=f"bufferry:{library}",
                      JAX_PLATFORMS="cpu,bufferry", PYTHONDONTWRITEBYTECODE="1",
                      BUFFERRY_HOST_DEVICES=os.environ.get("BUFFERRY_HOST_DEVICES") or "2")
    os.execvp(python, [python, "-m", "unittest", "discover", "--start-directory", HERE, *rest])


if __name__ == "__main__":
    main()
