"""Tells the user's code, which counts by its contents, from installed code, which counts by its version."""

import functools
import os
import re
import site
import sys
import sysconfig
from pathlib import Path

OUR_PACKAGE = "lmprep_common"


def is_installed(path: str) -> bool:
    """Tells whether a file belongs to Python or to an installed package. An editable package's files do not."""
    real_path = os.path.realpath(path)
    return real_path.startswith(_installed_folders()) or _is_in_target_folder(real_path)


def is_library(module_name: str) -> bool:
    """Tells whether a loaded module belongs to Python, to an installed package, or to lmprep but for its scripts."""
    package = module_name.partition(".")[0]
    if package == OUR_PACKAGE:
        return not module_name.startswith(f"{OUR_PACKAGE}.scripts")
    if package == "__main__":
        return False
    files = [getattr(sys.modules.get(name), "__file__", None) for name in (package, module_name)]
    return package in sys.builtin_module_names or any(map(is_installed, filter(None, files)))


def versions_of(modules: set[str]) -> dict[str, str]:
    """Returns the versions of the distributions that provide these top-level modules."""
    if not modules:
        return {}
    from importlib import metadata  # on use, for start-up time

    versions = {}
    for module in sorted(modules):
        try:
            distribution = metadata.distribution(module)
            versions[distribution.name] = distribution.version
        except metadata.PackageNotFoundError:  # as yaml, of PyYAML. Listing all packages takes long, so it comes last.
            for name in metadata.packages_distributions().get(module, ()):
                versions[name] = metadata.version(name)
    return versions


def _is_in_target_folder(path: str) -> bool:
    """Tells whether `pip install --target` wrote this file. The user's own code may lie beside what it installs."""
    for folder in sys.path:
        relative = os.path.relpath(path, os.path.realpath(folder))
        if relative.partition(os.sep)[0] in _installed_names(folder):
            return True
    return False


@functools.cache
def _installed_names(folder: str) -> frozenset[str]:
    """Returns the files and folders that installers have recorded in a folder of `sys.path`."""
    names: set[str] = set()
    if not os.path.join(os.path.realpath(folder), "").startswith(_installed_folders()):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            names.update(re.findall(r"^[^/,.][^/,]*", record.read_text("utf-8"), re.MULTILINE))
    return frozenset(names)


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[kind] for kind in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    folders += [folder for folder in sys.path if os.path.basename(folder) in ("site-packages", "dist-packages")]
    return tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)
