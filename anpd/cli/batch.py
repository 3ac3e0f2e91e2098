"""`anpd batch`: answer a file of requests together, and write each result as it ends."""

import json
import os
from argparse import Namespace
from typing import Any

from anpd.cli import serve
from anpd.cli.batch_files import open_results, read_requests
from anpd.cli.files import read_text
from anpd.cli.terminal import say
from anpd.errors import UserError, explained


def batch(args: Namespace) -> None:
    serve.check_extra()
    from anpd.cli.batch_run import Run
    from anpd.serving import endpoints

    if os.path.realpath(args.output) in map(os.path.realpath, filter(None, (args.requests, args.schema))):
        raise UserError(f"-o would overwrite {args.output}. Name another file.")
    lines, schema = read_requests(args.requests, endpoints.PATHS), _schema(args)
    are_prompts = lines[0].path is None and not lines[0].fault
    if not are_prompts and (args.system is not None or schema is not None):
        raise UserError("--system and --schema are for a file of prompts. Put them in each request's body instead.")
    name = os.path.realpath(args.model) if os.path.exists(args.model) else args.model
    settings = (
        name,
        args.gguf_file,
        args.bits,
        args.dtype,
        args.system,
        schema,
        args.max_new_tokens,
        args.temperature,
        args.seed,
    )
    requests = {line.id(settings): line for line in lines}
    with open_results(args.output, set(requests)) as results:
        left = {key: line for key, line in requests.items() if key not in results.done}
        form = "prompts, one on each line" if are_prompts else "requests in OpenAI's batch format"
        say(f"{args.requests} has {len(requests):,} {form}; {len(results.done):,} are done.", stderr=True)
        if left:
            try:
                failed = Run(args, schema, results).answer(left)
            except KeyboardInterrupt:
                say("\nRun the same command again to go on.", stderr=True, end="")
                raise
            errors = f", and {failed:,} failed; their results say why" if failed else ""
            say(f"{len(requests) - failed:,} are answered in {args.output}{errors}.", stderr=True)


def _schema(args: Namespace) -> Any:
    with explained(f"{args.schema} is not JSON", "Give a file with a JSON schema."):
        return json.loads(read_text(args.schema)) if args.schema else None
