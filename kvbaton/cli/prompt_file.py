"""A file of real prompts as a workload: a job's JSONL, or plain text with a prompt on each line."""

import json

from ..engine.config import Limits
from ..engine.errors import RequestError
from ..planner.workloads.workload import Arrival, Workload
from ..server.dialects.batch import JobDefaults, build_request
from ..textfile import BAD_BYTE

_BYTE_ORDER_MARK = "\ufeff"  # files that were joined have one each


def is_prompt_file(name: str, text: str) -> bool:
    return _is_plain(name, text) or text.lstrip().startswith(("{", "[", '"'))


def read_prompts(name: str, text: str, max_tokens: int) -> Workload:
    """All are due at once. `max_tokens` is for those that give none."""
    is_plain = _is_plain(name, text)
    defaults, limits = JobDefaults(system=None, settings={"max_tokens": max_tokens}), Limits()
    arrivals = []
    for number, written in enumerate(text.split("\n"), start=1):
        line = written.removeprefix(_BYTE_ORDER_MARK).strip()
        if not line:
            continue
        if BAD_BYTE in line:
            raise RequestError(f"line {number} is not UTF-8 or UTF-16 text: save the file as UTF-8")
        item = json.dumps(line) if is_plain else line
        try:
            body = build_request(item.encode(), defaults, seed=0, limits=limits).body
        except RequestError as error:
            raise RequestError(f"line {number}: {error}") from None
        if body.get("n", 1) != 1:
            raise RequestError(f"line {number}: only one choice can be timed, so leave out `n`")
        body.pop("model", None)  # that is for --model to say
        arrivals.append(Arrival(at_s=0, num_prompt_tokens=0, num_output_tokens=0, body=body))
    if not arrivals:
        raise RequestError("the file has no prompts")
    return Workload(tuple(arrivals))


def _is_plain(name: str, text: str) -> bool:
    return name.lower().endswith(".txt") and not text.lstrip().startswith('{"')
