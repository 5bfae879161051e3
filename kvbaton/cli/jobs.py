"""`kvbaton submit` and `kvbaton jobs`. Records and ids go to standard output, and progress to standard error."""

import argparse
import json
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

from ..client import Client
from ..client.jobs import Job, JobProgress, Watcher
from ..client.tables.items import RowId, TableItems
from ..client.tables.join import Join, Record, output_names
from ..client.tables.sources import Source, has_table_suffix, open_file
from ..client.tables.table import Table
from ..client.tables.template import Template
from ..client.upload import Item
from ..engine.errors import RequestError
from ..textfile import BAD_BYTE, json_line
from .job_files import STDIO, appending, reading, reading_items, rereadable, writing_table
from .options import Commands, add_url, connect, say

_ACTIONS = ("show", "results", "cancel", "retry", "delete")
_NUM_FAILURES_SHOWN = 3


def add_commands(commands: Commands) -> None:
    submit = commands.add_parser("submit", help="run a JSONL file or a table as a job, and write its results")
    submit.add_argument("input", help="JSONL with an item on each line, or a CSV, TSV or Parquet table; - is stdin")
    submit.add_argument("--template", metavar="TEXT", help="for a table: each row's prompt, with {column} for a cell")
    ending = submit.add_mutually_exclusive_group()
    _add_output(ending)
    ending.add_argument("--detach", action="store_true", help="print the job's id, and do not wait")
    system = submit.add_mutually_exclusive_group()
    system.add_argument("--system", metavar="TEXT", help="a system prompt for every item")
    system.add_argument("--system-file", metavar="FILE", help="the same, from a file")
    submit.add_argument("--model", metavar="NAME", help="an adapter for every item (default: none)")
    submit.add_argument("--max-tokens", type=int, help="default: until the answer ends")
    submit.add_argument("--temperature", type=float, help="default: the model's own")
    submit.add_argument("--settings", type=_json_object, default={}, metavar="JSON", help="other fields for every item")
    submit.add_argument("--idempotency-key", metavar="KEY", help="submitting again with this finds the same job")
    add_url(submit)
    submit.set_defaults(run=_submit)

    jobs = commands.add_parser("jobs", help="list jobs, or act on one")
    jobs.add_argument("action", nargs="?", default="list", choices=["list", *_ACTIONS], help="default: list")
    jobs.add_argument("id", nargs="?", help="the job, for every action but list")
    _add_output(jobs)
    jobs.add_argument("--table", metavar="FILE", help="the table that was submitted, to join the results to")
    jobs.add_argument("--json", action="store_true", help="describe each job as a line of JSON")
    add_url(jobs)
    jobs.set_defaults(run=_jobs)


def _add_output(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("-o", "--output", default=STDIO, metavar="FILE", help="for the results (default: stdout)")


def _json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError("""should be a JSON object, such as '{"top_p": 0.9}'""") from None


def _submit(options: argparse.Namespace) -> int:
    submit = _submit_lines if options.template is None else _submit_table
    return submit(options, _job_settings(options))


def _submit_lines(options: argparse.Namespace, settings: dict[str, Any]) -> int:
    # The output is opened now, so that a wrong path costs no work.
    with reading_items(options.input) as lines, appending(options.output) as output:
        if options.output != STDIO and Path(options.input).is_file() and Path(options.input).samefile(output.name):
            raise RequestError(f"{options.output} is the input: write the results to another file")
        with connect(options.url) as client:
            job = _upload(client, lines, settings, detach=options.detach)
            return 0 if options.detach else _write_records(job, output, options.url)


def _submit_table(options: argparse.Namespace, settings: dict[str, Any]) -> int:
    with rereadable(options.input) as path, writing_table(options.output, path) as write:
        table = open_file(path, Template(options.template).names, options.input)
        items = TableItems(table, options.template)
        _say_what_changes(table)
        with connect(options.url) as client:
            job = _upload(client, items, settings, detach=options.detach)
            if items.num_blank_rows:
                say(f"kvbaton: every cell that the template names is empty in {items.num_blank_rows} of the rows")
            return 0 if options.detach else _write_table(job, table, write, options.input, options)


def _say_what_changes(table: Table) -> None:
    for note in table.notes:
        say(f"kvbaton: {note}")
    for name, new_name in zip(table.names, output_names(table.names), strict=True):
        if new_name != name:
            say(f"kvbaton: the output has another {name!r}, so the input's column is {new_name!r} there")


def _upload(client: Client, items: Iterable[Item], settings: dict[str, Any], *, detach: bool) -> Job:
    with tqdm(items, "uploading", unit=" items", delay=1, disable=None) as counted:
        job = client.submit(counted, **settings)
    if detach:
        print(job.id)
    else:
        say(f"submitted {job.id}")
    return job


def _job_settings(options: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `Client.submit`. A flag wins over the same field in `--settings`."""
    settings = {"return_token_ids": False, **options.settings, "idempotency_key": options.idempotency_key}
    if options.model is not None:
        settings["model"] = options.model
    if options.max_tokens is not None:
        settings["max_tokens"] = options.max_tokens
    if options.temperature is not None:
        settings["temperature"] = options.temperature
    if options.system:
        settings["system"] = options.system
    if options.system_file:
        with reading(options.system_file) as file:
            system = file.read().strip()
        if BAD_BYTE in system:
            raise RequestError(f"{options.system_file} is not UTF-8 or UTF-16 text: save it as UTF-8")
        if not system:
            say(f"kvbaton: {options.system_file} is empty, so every item gets an empty system prompt")
        settings["system"] = system
    return settings


def _write_records(job: Job, output: BinaryIO, url: str) -> int:
    """Write the records in input order, as they come."""
    if output is not sys.stdout.buffer and Path(output.name).is_file():
        output.truncate(0)
        if has_table_suffix(output.name):
            say(f"kvbaton: {output.name} gets JSONL, as only a table job's results are a table")

    def write(records: Iterator[Record]) -> None:
        for record in records:
            output.write(json_line(json.dumps(record, ensure_ascii=False)))
            output.flush()

    return _follow(job, write, "line", ["--url", url])


def _write_table(
    job: Job, source: Source, write: Callable[[Join], None], name: str, options: argparse.Namespace
) -> int:
    flags = [f"--table={name}", f"--output={options.output}", "--url", options.url]
    return _follow(job, lambda records: write(Join(source, records)), "row", flags)


def _follow(job: Job, write: Callable[[Iterator[Record]], None], unit: str, fetch_flags: list[str]) -> int:
    """Hand the job's records to `write`, under a progress bar. The exit status is 1 only if every item failed."""
    failures: list[str] = []

    def records(on_progress: Watcher) -> Iterator[Record]:
        for result in job.results(on_progress=on_progress):
            if result.error and len(failures) < _NUM_FAILURES_SHOWN:
                failures.append(f"{unit} {result.record['line']}: {result.error}")
            yield result.record

    try:
        with tqdm(unit=" items", mininterval=0.1 if sys.stderr.isatty() else 10) as bar:

            def show(progress: JobProgress) -> None:
                bar.total = progress.total
                bar.set_postfix_str(f"{progress.failed} failed" if progress.failed else "", refresh=False)
                bar.update(progress.finished - bar.n)

            write(records(show))
    except BaseException:
        say(f"the job is kept: `kvbaton jobs results {job.id} {shlex.join(fetch_flags)}` fetches it")
        raise
    progress = job.progress()
    for failure in failures:
        say(failure)
    say(f"{progress.state}: {_counts(progress)}")
    return 1 if failures and not progress.succeeded else 0


def _jobs(options: argparse.Namespace) -> int:
    if options.action == "list" and options.id is not None:
        raise RequestError("`kvbaton jobs list` takes no id")
    if options.action != "list" and options.id is None:
        raise RequestError(f"`kvbaton jobs {options.action}` needs a job's id")
    if options.output != STDIO and options.action != "results":
        raise RequestError("--output is for `kvbaton jobs results`")
    if options.table is not None and options.action != "results":
        raise RequestError("--table is for `kvbaton jobs results`")
    with connect(options.url) as client:
        if options.action != "list":
            return _act_on(client.job(options.id), options)
        jobs = client.jobs()
        if not jobs:
            say("there are no jobs")
        for job in jobs:
            print(_describe(job.id, job.progress(), as_json=options.json))
    return 0


def _act_on(job: Job, options: argparse.Namespace) -> int:
    if options.action == "results":
        return _fetch(job, options)
    if options.action == "delete":
        job.delete()
        say(f"deleted {job.id}")
        return 0
    actions = {"show": job.progress, "cancel": job.cancel, "retry": job.retry}
    progress = actions[options.action]()
    print(_describe(job.id, progress, as_json=options.json))
    return 0


def _fetch(job: Job, options: argparse.Namespace) -> int:
    if options.table is not None:
        with rereadable(options.table) as path, writing_table(options.output, path) as write:
            return _write_table(job, path, write, options.table, options)
    if has_table_suffix(options.output):
        first = next(job.results(ordered=False), None)
        if first and RowId.parse(first.id):
            raise RequestError(f"{job.id} was made from a table: name that file with --table, to join the results to")
    with appending(options.output) as output:
        return _write_records(job, output, options.url)


def _describe(job_id: str, progress: JobProgress, *, as_json: bool) -> str:
    if as_json:
        return json.dumps({"id": job_id} | asdict(progress))
    text = f"{job_id}  {progress.state:9}"
    if progress.created:  # an unreadable job has no time, counts or model
        text += f"  {datetime.fromtimestamp(progress.created):%Y-%m-%d %H:%M}  {_counts(progress)}  {progress.model}"
    if progress.reason:
        text += f"\n  {progress.reason}"
    return text


def _counts(progress: JobProgress) -> str:
    return f"{progress.succeeded} of {progress.total} succeeded, {progress.failed} failed"
