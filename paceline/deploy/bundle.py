"""Gathers the files that travel with a job, and rewrites the settings to name those files as the job sees them."""

import ast
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from cluster.manifests.job import RECIPE
from cluster.manifests.options import Options
from cluster.manifests.render import MOST_BYTES, too_large
from paceline.deploy.requirements import read_requirements
from paceline.driver.shadowing import PACKAGES
from paceline.settings.config import Config
from paceline.settings.yaml_files import as_yaml
from policy.base.errors import PacelineError
from policy.base.redaction import redact
from policy.base.storage import is_remote
from rollout.config import Sources
from rollout.user_code import Kind, UserCode

REQUIREMENTS = "paceline-requirements.txt"
RUN = f'import paceline\npaceline.main(default_recipe="{RECIPE}")\n'
# This matches well-known kinds of token, a private key, Google's saved credentials, and a password in a URL.
SECRET = re.compile(
    r"\b(hf|gh[pous])_[A-Za-z0-9]{30,}|\b(github_pat_|sk-|AIza)[\w-]{30,}"
    r'|PRIVATE KEY-----|"refresh_token": "|://[^/\s:@{}$]+:[^/\s:@{}$]+@'
)
ENV_FILE = re.compile(r"\.env(\.\w+)?$")


class Bundle:
    """The job's working folder.

    A file keeps its path relative to the user's current folder. A file from elsewhere goes under `external/`.
    """

    def __init__(self, config: Config, options: Options, includes: Sequence[str], requirements: str | None) -> None:
        self._options = options
        self._sources: dict[str, Path] = {}
        """The user's files, by their paths in the job."""
        self._size = 0
        self._check_model_is_visible(config)
        for include in includes:
            if not Path(include).expanduser().exists():
                raise PacelineError(f"--include {include}: there is no such file or folder.")
            self._take(include)
        self.config = self._take_named_files(config)
        self._check_no_package_is_hidden()

        generated = {"run.py": RUN, RECIPE: as_yaml(self.config.model_dump(exclude_defaults=True))}
        self.requirements = REQUIREMENTS if requirements else None
        if requirements:
            generated[REQUIREMENTS] = read_requirements(requirements)
        self.files = {path: text.encode() for path, text in generated.items()}
        for path, file in sorted(self._sources.items()):
            if path not in generated:
                self.files[path] = file.read_bytes()
        self._check_no_secrets()

    def write(self, folder: Path) -> None:
        for path, content in self.files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)

    def _check_model_is_visible(self, config: Config) -> None:
        folders = {
            "model.name": config.model.name,
            "model.weights": config.model.weights,
            "teacher.name": config.teacher.name,
        }
        if os.path.isdir(os.path.expanduser(config.data.chat_template or "")):
            folders["data.chat_template"] = config.data.chat_template
        for setting, name in folders.items():
            if name and not self._pods_can_read(name) and Path(name).expanduser().exists():
                raise PacelineError(
                    f"{setting}={name} is a folder of this machine, which the pods cannot see. Copy it to gs://, or to "
                    "the --volume, and name it there."
                )

    def _check_no_package_is_hidden(self) -> None:
        """Refuses a module that has the name of one of paceline's packages. The job's folder is first on its path."""
        for package in ("paceline", *PACKAGES):
            for path, name in (f"{package}.py", f"{package}.py"), (f"{package}/__init__.py", f"{package}/"):
                if path in self._sources:
                    raise PacelineError(
                        f"{name} would be copied to the job's working folder, where it would hide paceline's own "
                        f"package '{package}'. Rename it, and change the settings and imports that name it."
                    )

    def _check_no_secrets(self) -> None:
        for path, content in self.files.items():
            text = content.decode(errors="replace")
            if redact(text) != text or SECRET.search(text) or ENV_FILE.search(path):
                raise PacelineError(
                    f"{path} seems to hold a secret, which the manifest would show. Put the secret in the Kubernetes "
                    "Secret that --secret names, or for a tool --environment-secret, and read it from a variable."
                )

    def _pods_can_read(self, name: str) -> bool:
        return is_remote(name) or self._options.on_volume(name)

    def _take_named_files(self, config: Config) -> Config:
        """Adds the data and the code that the settings name, and returns the settings with their paths in the job."""
        data: dict[str, object] = {
            "train": self._take_rows(config.data.train),
            "eval": self._take_rows(config.data.eval),
        }
        if transform := config.data.parsed_transform:
            data["transform"] = str(self._take_code(transform))
        if config.data.chat_template and os.path.isfile(os.path.expanduser(config.data.chat_template)):
            data["chat_template"] = self._take(config.data.chat_template)
        rewards = {"functions": [str(self._take_code(code)) for code in config.rewards.parsed_functions]}
        env: dict[str, object] = {"tools": [self._take_for_environments(tool) for tool in config.env.parsed_tools]}
        if factory := config.env.parsed_factory:
            env["factory"] = self._take_for_environments(factory)
        sections = {
            "data": config.data.model_copy(update=data),
            "rewards": config.rewards.model_copy(update=rewards),
            "env": config.env.model_copy(update=env),
        }
        return config.model_copy(update=sections)

    def _take_rows(self, sources: Sources) -> Sources:
        if isinstance(sources, list):
            return [self._take(place) for place in sources]
        return {name: [self._take(place) for place in places] for name, places in sources.items()}

    def check_environments_can_read(self, code: UserCode) -> None:
        """Refuses a file that runs in the environment role, and lies where only the run's other pods can read it."""
        if code.kind is Kind.FILE and self._pods_can_read(code.place):
            raise PacelineError(
                f"{code.setting}: {code} runs on the environments' pods, which have neither the --volume nor the "
                "run's bucket. Name a copy on this machine, and it will travel with the job."
            )

    def _take_for_environments(self, code: UserCode) -> str:
        self.check_environments_can_read(code)
        return str(self._take_code(code))

    def _take(self, name: str) -> str:
        """Adds a file, folder or glob, and returns its name in the job. Any other name, such as a hub id, is kept."""
        path = _absolute(name)
        matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]
        if self._pods_can_read(name) or not matches:
            return name
        # This is the deepest folder whose path has no wildcard.
        anchor = next(folder for folder in (*path.parents, path) if folder.is_dir())
        for match in matches:
            for file in _files(match):
                self._add(file, anchor)
        return _path_in_job(path, anchor)

    def _take_code(self, code: UserCode) -> UserCode:
        """Adds a function's file and the modules beside it that it imports. Returns the function as the job sees it."""
        path = _absolute(code.place)
        if code.kind is not Kind.FILE or self._pods_can_read(code.place) or not path.is_file():
            return code
        waiting = [path]
        while waiting:
            module = waiting.pop()
            if self._add(module, path.parent):
                waiting += _imported_siblings(module, path.parent)
        return code.moved_to(_path_in_job(path, path.parent))

    def _add(self, file: Path, anchor: Path) -> bool:
        """Adds one file, and returns whether it is new."""
        path = _path_in_job(file, anchor)
        if path in self._sources:
            if self._sources[path] != file:
                raise PacelineError(f"{file} and {self._sources[path]} would both be {path} in the job. Move one.")
            return False
        self._sources[path] = file
        # The name takes room too. Counting it also ends the walk through a folder of countless empty files.
        self._size += file.stat().st_size + len(path)
        if self._size > MOST_BYTES:
            raise PacelineError(f"{file}: {too_large()}")
        return True


def _absolute(name: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(name)))


def _path_in_job(path: Path, anchor: Path) -> str:
    """Returns a file's path in the job. Outside the current folder, it keeps the part from the folder `anchor` on."""
    if path.is_relative_to(Path.cwd()):
        return path.relative_to(Path.cwd()).as_posix()
    return Path("external", anchor.name, path.relative_to(anchor)).as_posix()


def _files(path: Path) -> Iterator[Path]:
    """Yields a file itself, or all files in a folder but the hidden ones and Python's caches."""
    if path.is_file():
        yield path
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__pycache__"))]
        for name in names:
            file = Path(folder, name)
            if not name.startswith(".") and file.is_file():
                yield file


def _imported_siblings(module: Path, folder: Path) -> Iterator[Path]:
    """Yields the files of the modules and packages in `folder` that `module` imports."""
    in_image = {"paceline"}
    if (folder / "paceline" / "recipe.py").is_file():
        # The folder is a checkout of paceline, so the packages of these names are not the user's.
        in_image.update(PACKAGES)
    for name in _imported_names(module) - in_image:
        yield from _files(folder / f"{name}.py")
        yield from (file for file in _files(folder / name) if file.suffix == ".py")


def _imported_names(module: Path) -> set[str]:
    """Returns the top-level names of a file's absolute imports, including those inside functions."""
    try:
        tree = ast.parse(module.read_bytes())
    except (SyntaxError, ValueError):
        # The checks import the file later, and report the error better.
        return set()
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}
