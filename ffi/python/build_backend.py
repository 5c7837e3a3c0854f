"""maturin's build backend, which first puts the C library and its header into the package."""

import argparse
import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

Settings = Mapping[str, Any] | None
LIBRARY = "libbufferry_ffi.so"

# Or else maturin would download a toolchain, which the cargo command below cannot find.
os.environ["MATURIN_NO_INSTALL_RUST"] = "1"
os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def _add_c_api(settings: Settings) -> None:
    if not shutil.which("cargo"):
        raise SystemExit("building bufferry needs Rust 1.91 or later, and there is no cargo on the PATH")
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--profile", default="release")
    parser.add_argument("--target")
    options = vars(parser.parse_known_args(maturin.get_maturin_pep517_args(settings))[0])
    # In an sdist, this file is at the workspace's root.
    options["manifest-path"] = maturin.get_config().get("manifest-path")
    # The library is one of the extension's dependencies, so it is compiled once, for this command and for maturin's.
    command = ["cargo", "build", "--locked", "--message-format=json-render-diagnostics"]
    command += [f"--{name}={value}" for name, value in options.items() if value]
    cargo = subprocess.run(command, check=False, stdout=subprocess.PIPE)
    if cargo.returncode:
        raise SystemExit(cargo.returncode)
    messages = map(json.loads, cargo.stdout.splitlines())
    library, manifest = next(
        (Path(file), Path(message["manifest_path"]))
        for message in messages
        for file in message.get("filenames", [])
        if Path(file).name == LIBRARY
    )
    for file, folder in (library, "bufferry/lib"), (manifest.parent / "include/bufferry.h", "bufferry/include"):
        Path(folder).mkdir(exist_ok=True)
        # A process may have the old file mapped.
        Path(folder, file.name).unlink(missing_ok=True)
        shutil.copy(file, folder)


def build_wheel(directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    _add_c_api(config_settings)
    return str(maturin.build_wheel(directory, config_settings, metadata_directory))


def build_editable(directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    _add_c_api(config_settings)
    return str(maturin.build_editable(directory, config_settings, metadata_directory))
