"""The program that asks for a job: what is known of it, and what the manifest keeps."""

import dataclasses
import importlib.util
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from lmprep_common import SCRIPTS_DIR
from lmprep_common.identity.imports import Imports, imports_of_modules, imports_of_script, module_name
from lmprep_common.identity.loaded_data import data_in
from lmprep_common.identity.values import describe_values
from lmprep_common.keys import texts_of
from lmprep_common.storage.manifest import ScriptText
from lmprep_common.urls import without_secrets

# A command does not need its values, and so takes no noticeable time to describe them.
_MOST_VALUE_BYTES_OF_COMMAND = 200_000


@dataclass(frozen=True, kw_only=True)
class Script:
    """A script with its helpers, as they were when the command was given."""

    name: str
    text: str
    path: Path | None = None  # None for code that is in no file, as in a notebook.
    imports: Imports = field(default_factory=Imports)
    values: str | None = None  # See `ScriptText`, also for `obstacle` and `data`.
    obstacle: str | None = None
    data: dict[str, str] = field(default_factory=dict)
    command: str = ""  # It runs this job alone. It is empty if Python called the job.
    arguments: tuple[str, ...] = ()  # The key=value words that the command stands for.

    @classmethod
    def from_file(cls, path: Path) -> Self:
        text = importlib.util.decode_source(path.read_bytes())
        return cls(name=path.stem, text=text, path=path.resolve(), imports=imports_of_script(path, text))

    @classmethod
    def from_python(cls, settings_class: type, build_job: Callable[[Any], Any]) -> Self:
        """A script's own `build_job` brings its file along, so that Python and the command line can share one job."""
        described = describe_values(settings_class, build_job)
        values = described.digest or secrets.token_hex(32)  # Random text equals that of no stored job.
        path = Path(getattr(build_job, "__globals__", {}).get("__file__") or "")
        if path.is_file() and getattr(build_job, "__qualname__", "") == "build_job":
            script = cls.from_file(path)
        else:
            script = cls(name=path.stem or "python", text=values, imports=imports_of_modules(sorted(described.modules)))
        return dataclasses.replace(script, values=values, obstacle=described.obstacle)

    def as_started(self, variables: dict[str, Any], settings_class: type, build_job: Callable[[Any], Any]) -> Self:
        """Adds the data that a command starts with, and the values by which a call from Python can share its job."""
        data = data_in(variables)
        for name in map(module_name, self.imports.helpers):
            if name in sys.modules:
                data |= {f"{name}.{variable}": digest for variable, digest in data_in(vars(sys.modules[name])).items()}
        described = describe_values(settings_class, build_job, most_bytes=_MOST_VALUE_BYTES_OF_COMMAND)
        return dataclasses.replace(self, values=described.digest, data=data)

    def record(self, settings: Any) -> ScriptText:
        """Returns what the manifest keeps. A key's default may be a URL with secrets, which are left out."""
        secret_urls = [text for text in texts_of(settings) if without_secrets(text) != text]

        def public(code: str) -> str:
            for url in secret_urls:
                code = code.replace(url, without_secrets(url))
            return code

        is_shipped = self.path is not None and self.path.parent == SCRIPTS_DIR
        return ScriptText(
            name=self.name,
            text=public(self.text),
            helpers={name: public(text) for name, text in sorted(self.imports.helpers.items())},
            compiled=self.imports.compiled,
            packages=self.imports.packages,
            is_file=self.path is not None,
            values=self.values,
            obstacle=self.obstacle,
            data=self.data,
            shipped_as=self.name if is_shipped else None,
        )
