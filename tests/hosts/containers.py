"""In place of a container engine: the Dockerfile's files, variables and user, and a first process, on a host.

Nothing is built. The tests' own Python stands in for the image's venv.
"""

import json
import shlex
import signal
import sys
from dataclasses import dataclass, field

import psutil

from .machines import AS_USER
from .network import CHECKOUT, PATIENCE_S, USER_ID
from .programs import find_program


@dataclass
class Image:
    environment: dict = field(default_factory=dict)
    copies: list = field(default_factory=list)  # the words of each COPY from the checkout
    user: str = "0:0"
    folder: str = "/"
    entrypoint: list = field(default_factory=list)
    health_check: list = field(default_factory=list)


def read_image(target):
    image = Image()
    for instruction, rest in _instructions_of(target):
        match instruction:
            case "ENV":
                image.environment |= dict(word.split("=", 1) for word in shlex.split(rest))
            case "COPY" if not rest.startswith("--from"):
                image.copies.append(rest.split())
            case "USER":
                image.user = rest
            case "WORKDIR":
                image.folder = rest
            case "ENTRYPOINT":
                image.entrypoint = json.loads(rest)
            case "HEALTHCHECK":
                image.health_check = json.loads(rest.partition("CMD")[2])
    return image


def _instructions_of(target):
    """With those of the stages that it comes from."""
    stages = {}
    lines = (CHECKOUT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    for instruction, rest in (line.split(maxsplit=1) for line in lines if line and not line.startswith("#")):
        if instruction == "FROM":
            parent, _, name = rest.split()
            stages[name] = stage = list(stages.get(parent, []))
        else:
            stage.append((instruction, rest))
    return stages[target]


class Container:
    def __init__(self, host, image, environment):
        find_program("tini")
        assert image.user == f"{USER_ID}:{USER_ID}"
        self.host, self._image = host, image
        self._environment = image.environment | environment
        self._log = host.folder / "container.log"
        for *sources, destination in image.copies:
            host.run(f"mkdir -p {destination}; cd {CHECKOUT}; cp {' '.join(sources)} {destination}")
        host.run(f"ln -s {sys.prefix} /opt/kvbaton/venv")

    def start(self, command):
        """The command is the first process of a PID namespace, so that all others end with it."""
        script = f"cd {self._image.folder}; exec unshare --pid --fork --mount-proc {AS_USER} {shlex.join(command)}"
        with self._log.open("w") as log:
            self._nsenter = self.host.start(script, env=self._environment, stdout=log)

    def execute(self, command, status=0):
        return self.host.run(f"{AS_USER} {shlex.join(command)}", status, env=self._environment)

    def is_running(self):
        return self._nsenter.poll() is None

    def terminate(self):
        (unshare,) = psutil.Process(self._nsenter.pid).children()
        (first,) = unshare.children()
        first.send_signal(signal.SIGTERM)

    def wait(self):
        return self._nsenter.wait(PATIENCE_S)

    def output(self):
        return self._log.read_text()
