"""A queue on a login node, reached over OpenSSH. Each call is one command, with JSON in and out."""

import copy
import functools
import json
import os
import shlex
import socket
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

from luciola.scheduler._codes import JobError
from luciola.scheduler._config import Config
from luciola.scheduler._launch import check_program
from luciola.scheduler._queue import Queue, open_queue
from luciola.scheduler._records import Record
from luciola.scheduler._spec import Spec

_PROTOCOL = 1
_MARK = "luciola-answer:"  # a login script may print too
_NOT_COPIED = (".git", ".venv", "__pycache__")


def _run(command: list[str], request: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, input=request, capture_output=True, text=True, errors="replace", check=False)
    except FileNotFoundError:
        raise JobError(f"The ssh back end needs the program {command[0]}. Install it.") from None


class RemoteQueue:
    def __init__(self, config: Config) -> None:
        self._config = config

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        return functools.partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        config = self._config
        python = config.ssh_python.removeprefix("~/")  # ssh starts in the home folder
        command = shlex.join([python, "-m", "luciola.scheduler._ssh"])
        request = {"protocol": _PROTOCOL, "home": config.ssh_home, "method": method, "arguments": arguments}
        done = _run(["ssh", *config.ssh_options, "-T", "--", config.ssh_host, command], json.dumps(request))
        if _MARK not in done.stdout:
            advice = "Check ssh.host and ssh.options" if done.returncode == 255 else "ssh.python must have Luciola"
            raise JobError(f"No answer from {config.ssh_host}: {done.stderr.strip()[-2000:]}\n{advice} (config.yml).")
        answer = json.JSONDecoder().raw_decode(done.stdout.partition(_MARK)[2])[0]
        for message in answer["warnings"]:
            warnings.warn(message, stacklevel=2)
        if "error" in answer:
            raise JobError(f"On {config.ssh_host}: {answer['error']}")
        return answer["result"]

    def submit(self, spec: Spec, chain_id: str | None = None) -> Record:
        spec = copy.deepcopy(spec)
        here = Path(spec["spec"]["workspace"])
        if not spec["spec"]["git_remote_repo"] and (there := self._copy_of(here)) != str(here):
            check_program(spec, here)
            entrypoint = os.path.relpath(here / spec["spec"]["entrypoint"], here)
            if Path(entrypoint).parts[0] == "..":
                raise JobError(f"spec.entrypoint must lie in the workspace {here}, since only that is copied.")
            spec["spec"] |= {"workspace": self.push(here, there), "entrypoint": entrypoint}
        record: Record = self._call("submit", spec, chain_id)
        return record

    def _copy_of(self, here: Path) -> str:
        return str(self._call("workspace_for", f"{socket.gethostname()}:{here}"))

    def push(self, here: Path, there: str | None = None) -> str:
        there = there or self._copy_of(here)
        ignored = [f"--exclude-from={here / '.hfignore'}"] if (here / ".hfignore").is_file() else []
        self._rsync(ignored, f"{here}/", f"{self._config.ssh_host}:{there}/")
        return there

    def pull(self, here: Path, path: str = "") -> str:
        there = self._copy_of(here)
        self._rsync(["--relative", "--safe-links"], f"{self._config.ssh_host}:{there}/./{path}", f"{here}/")
        return there

    def _rsync(self, options: list[str], source: str, target: str) -> None:
        """Nothing is deleted, nor replaced by an older file, since jobs keep their checkpoints in the workspace."""
        # rsync splits this option itself, and takes a doubled quote for a literal one.
        shell = " ".join("'" + word.replace("'", "''") + "'" for word in ("ssh", *self._config.ssh_options))
        command = ["rsync", "-rlpt", "--update", "--modify-window=-1", "--protect-args", "--rsh", shell]
        done = _run([*command, *(f"--exclude={name}" for name in _NOT_COPIED), *options, "--", source, target])
        if done.returncode:
            raise JobError(f"rsync could not copy {source} to {target}: {done.stderr.strip()[-2000:]}")


def _answer(request: dict[str, Any]) -> Any:
    if request["protocol"] != _PROTOCOL:
        raise JobError("Luciola's version here differs from yours. Install the same one on both machines.")
    if request["home"]:
        os.environ["LUCIOLA_HOME"] = request["home"]
    if not isinstance(queue := open_queue(), Queue):
        raise JobError("config.yml here must choose the back end slurm or embedded, not ssh.")
    return getattr(queue, request["method"])(*request["arguments"])


def _serve() -> None:
    with warnings.catch_warnings(record=True) as caught:
        try:
            answer = {"result": _answer(json.load(sys.stdin))}
        except (JobError, OSError) as error:
            answer = {"error": str(error)}
    print(_MARK + json.dumps(answer | {"warnings": [str(warning.message) for warning in caught]}))


if __name__ == "__main__":
    _serve()
