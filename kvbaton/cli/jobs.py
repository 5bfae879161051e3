"""`kvbaton submit` and `kvbaton jobs`. Records and ids go to standard output, and progress to standard error."""

import argparse
import codecs
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from tqdm import tqdm

from ..client.jobs import Job, JobProgress
from ..engine.errors import KvbatonError, RequestError
from ..textfile import decode
from .options import Commands, add_url, connect

_ACTIONS = ("show", "results", "cancel", "retry", "delete")
_STANDARD = "-"
_NUM_FAILURES_SHOWN = 3
# Real text has replacement characters in it, so bytes that do not decode become something that no text can hold.
_MARK_BAD_BYTES, _BAD_BYTE = "kvbaton.jobs", "\udcff"


def add_commands(commands: Commands) -> None:
    submit = commands.add_parser("submit", help="run a JSONL file as a job, and write its results")
    submit.add_argument("input", help="one prompt, conversation or OpenAI batch request on each line; - is stdin")
    ending = submit.add_mutually_exclusive_group()
    _add_output(ending)
    ending.add_argument("--detach", action="store_true", help="print the job's id, and do not wait")
    system = submit.add_mutually_exclusive_group()
    system.add_argument("--system", metavar="TEXT", help="a system prompt for every item")
    system.add_argument("--system-file", metavar="FILE", help="the same, from a file")
    submit.add_argument("--max-tokens", type=int, help="default: until the answer ends")
    submit.add_argument("--temperature", type=float, help="default: the model's own")
    submit.add_argument("--settings", type=_object, default={}, metavar="JSON", help="other fields for every item")
    submit.add_argument("--idempotency-key", metavar="KEY", help="submitting again with this finds the same job")
    add_url(submit)
    submit.set_defaults(run=_submit)

    jobs = commands.add_parser("jobs", help="list jobs, or act on one")
    jobs.add_argument("action", nargs="?", default="list", choices=["list", *_ACTIONS], help="default: list")
    jobs.add_argument("id", nargs="?", help="the job, for every action but list")
    _add_output(jobs)
    jobs.add_argument("--json", action="store_true", help="describe each job as a line of JSON")
    add_url(jobs)
    jobs.set_defaults(run=_jobs)


def _add_output(parser: Any) -> None:
    parser.add_argument("-o", "--output", default=_STANDARD, metavar="FILE", help="for the results (default: stdout)")


def _object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError("""should be a JSON object, such as '{"top_p": 0.9}'""") from None


def _submit(options: argparse.Namespace) -> int:
    flags = {"max_tokens": options.max_tokens, "temperature": options.temperature}
    settings = {"return_token_ids": False} | options.settings | {k: v for k, v in flags.items() if v is not None}
    settings |= {"idempotency_key": options.idempotency_key, "system": options.system or settings.get("system")}
    if options.system_file:
        with _reading(options.system_file) as file:
            settings["system"] = file.read().strip()
        if _BAD_BYTE in settings["system"]:
            raise RequestError(f"{options.system_file} is not UTF-8 or UTF-16 text: save it as UTF-8")
    with ExitStack() as stack:
        source = stack.enter_context(_reading(options.input))
        output = stack.enter_context(_writing(options.output))  # now, so that a wrong path costs no work
        if options.output != _STANDARD and Path(options.input).is_file() and Path(options.input).samefile(output.name):
            raise RequestError(f"{options.output} is the input: write the results to another file")
        client = stack.enter_context(connect(options.url))
        with tqdm(_lines(source, options.input), "uploading", unit=" lines", delay=1, disable=None) as lines:
            job = client.submit(lines, **settings)
        if options.detach:
            print(job.id)
            return 0
        print(f"submitted {job.id}", file=sys.stderr)
        return _fetch(job, output, options)


def _lines(source: TextIO, name: str) -> Iterator[bytes]:
    """Blank lines go too, so that the cluster can number the others."""
    blank = True
    for line in source:
        if blank and line.strip() in ("[", "{", "[{"):  # parts of it would pass for prompts
            raise RequestError(f"{name} is indented JSON: put each item on one line, as `jq -c '.[]'` does to a list")
        blank = blank and line.isspace()
        yield line.strip().encode(errors="surrogateescape")
    if blank:
        raise RequestError(f"{name} has no items")


def _fetch(job: Job, output: BinaryIO, options: argparse.Namespace) -> int:
    """Write the records in input order, as they come. The status is 1 only if every item failed."""
    failures: list[str] = []
    if output is not sys.stdout.buffer and Path(output.name).is_file():
        output.truncate(0)
    try:
        with tqdm(unit=" items", mininterval=0.1 if sys.stderr.isatty() else 10) as bar:

            def show(progress: JobProgress) -> None:
                output.flush()
                bar.total = progress.total
                bar.set_postfix_str(f"{progress.failed} failed" if progress.failed else "", refresh=False)
                bar.update(progress.finished - bar.n)

            for result in job.results(on_progress=show):
                output.write(_json_line(result.record))
                if result.error and len(failures) < _NUM_FAILURES_SHOWN:
                    failures.append(f"line {result.record['line']}: {result.error}")
    except BaseException:
        print(f"the job is kept: `kvbaton jobs results {job.id} --url {options.url}` fetches it", file=sys.stderr)
        raise
    progress = job.progress()
    print(*failures, f"{progress.state}: {_counts(progress)}", sep="\n", file=sys.stderr)
    return int(bool(failures) and not progress.succeeded)


def _json_line(record: dict[str, Any]) -> bytes:
    """Text stays readable, but for the characters that `str.splitlines` and some editors take for line breaks."""
    breaks = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
    return json.dumps(record, ensure_ascii=False).translate(breaks).encode() + b"\n"


def _jobs(options: argparse.Namespace) -> int:
    if (options.id is None) != (options.action == "list"):
        raise RequestError(f"`kvbaton jobs {options.action}` " + ("takes no id" if options.id else "needs a job's id"))
    if options.output != _STANDARD and options.action != "results":
        raise RequestError("--output is for `kvbaton jobs results`")
    with connect(options.url) as client:
        if not (jobs := client.jobs() if options.id is None else [client.job(options.id)]):
            print("there are no jobs", file=sys.stderr)
        for job in jobs:
            if options.action == "results":
                with _writing(options.output) as output:
                    return _fetch(job, output, options)
            if options.action == "delete":
                job.delete()
                print(f"deleted {job.id}", file=sys.stderr)
            else:
                progress = {"cancel": job.cancel, "retry": job.retry}.get(options.action, job.progress)()
                print(json.dumps({"id": job.id} | asdict(progress)) if options.json else _summary(job.id, progress))
    return 0


def _summary(job_id: str, progress: JobProgress) -> str:
    known = f"  {datetime.fromtimestamp(progress.created):%Y-%m-%d %H:%M}  {_counts(progress)}  {progress.model}"
    reason = f"\n  {progress.reason}" if progress.reason else ""
    return f"{job_id}  {progress.state:9}{known if progress.created else ''}{reason}"


def _counts(progress: JobProgress) -> str:
    return f"{progress.succeeded} of {progress.total} succeeded, {progress.failed} failed"


@contextmanager
def _reading(name: str) -> Iterator[TextIO]:
    codecs.register_error(_MARK_BAD_BYTES, lambda error: (_BAD_BYTE, error.end))
    with _explained("read", name):
        file = sys.stdin.buffer if name == _STANDARD else Path(name).open("rb")  # noqa: SIM115 (closed with `text`)
    with decode(file) as text:
        text.reconfigure(errors=_MARK_BAD_BYTES)  # type: ignore[attr-defined]
        yield text


@contextmanager
def _writing(name: str) -> Iterator[BinaryIO]:
    """What the file holds is left alone until there is a job whose results can replace it."""
    with _explained("write", name), ExitStack() as stack:
        yield sys.stdout.buffer if name == _STANDARD else stack.enter_context(Path(name).open("ab"))


@contextmanager
def _explained(verb: str, name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise KvbatonError(f"cannot {verb} {name}: {error.strerror}") from None
