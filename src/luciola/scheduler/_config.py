"""Which queue runs the jobs, and its settings: `config.yml` in Luciola's home, overridden by variables."""

import dataclasses
import os
from pathlib import Path

from luciola.scheduler._codes import JobError, parse_priority, urgency
from luciola.scheduler._fields import Fields, plain, read_yaml

_VARIABLES = {"backend": "LUCIOLA_QUEUE", "slots": "LUCIOLA_SLOTS", "grace_seconds": "LUCIOLA_GRACE_SECONDS"}


@dataclasses.dataclass(frozen=True)
class Config:
    backend: str
    slots: int  # 0 if it was not set
    grace_seconds: float
    partitions: dict[int, str]
    sbatch_options: list[str]
    ssh_host: str
    ssh_options: list[str]
    ssh_python: str
    ssh_home: str

    def partition_for(self, priority: int) -> str | None:
        """That of the highest listed priority that the job reaches, or else that of the lowest."""
        reached = [known for known in self.partitions if known <= urgency(priority)]
        return self.partitions.get(max(reached, default=min(self.partitions, default=0)))


def read_config(home: Path) -> Config:
    path = home / "config.yml"
    overrides = {key: os.environ[name] for key, name in _VARIABLES.items() if os.environ.get(name)}
    try:
        top = Fields(plain(read_yaml(path), path.name) if path.exists() else None)
        top.unread.update(overrides)
        return _parse(top)
    except JobError as error:
        key = str(error).partition(" ")[0]
        raise JobError(f"In {_VARIABLES[key] if key in overrides else path}: {error}") from None


def _parse(top: Fields) -> Config:
    slurm, ssh = top.section("slurm"), top.section("ssh")
    partitions = slurm.section("partitions")
    config = Config(
        backend=top.choice("backend", "embedded", "slurm", "ssh"),
        slots=top.whole("slots", 0, least=1, most=4096),
        grace_seconds=top.amount("grace_seconds", 60, "seconds"),
        partitions={
            urgency(parse_priority(key, "A key of slurm.partitions")): partitions.text(key)
            for key in list(partitions.unread)
        },
        sbatch_options=slurm.texts("options"),
        ssh_host=ssh.text("host", ""),
        ssh_options=ssh.texts("options"),
        ssh_python=ssh.text("python", "python3"),
        ssh_home=ssh.text("home", ""),
    )
    for section in (top, slurm, ssh):
        section.refuse_the_rest()
    if config.backend == "ssh" and (not config.ssh_host or config.ssh_host.startswith("-")):
        raise JobError("ssh.host must name the login node, as you would give it to ssh.")
    return config
