"""`anpd generate`: stream the answer to one prompt."""

from argparse import Namespace

import torch

from anpd.assistants import assistant_for
from anpd.cli import dialogue, memories
from anpd.cli.files import STANDARD_INPUT, read_text
from anpd.errors import UserError
from anpd.frontend import models


def generate(args: Namespace) -> None:
    texts = dialogue.attached(args)
    texts.append(read_text(STANDARD_INPUT).removesuffix("\n") if args.prompt == "-" else args.prompt)
    if not (prompt := "\n\n".join(filter(None, texts))).strip():
        raise UserError('The prompt is empty. Give one in quotes: anpd generate MODEL "Tell me a story."')
    expected = read_text(args.prediction) if args.prediction else None
    source = models.source_of(args.model, args.bits, args.gguf_file)
    tokenizer = models.load_tokenizer(source)
    if (args.system or args.no_think) and not tokenizer.chat_template:
        raise UserError(f"{args.model} has no chat template for --system and --no-think. Choose an instruct model.")
    dialogue.check_fits(source, tokenizer, prompt)
    file = memories.open_to_update(args.memory, tokenizer) if args.memory else None
    loaded = models.load(source, args.dtype, args.device, tokenizer)
    settings = {"draft_tokens": args.draft_tokens, "prediction": expected, "memory": file and file.memory}
    assistant = assistant_for(args.draft_bits, **settings)
    torch.manual_seed(args.seed)
    with memories.saving(file):
        dialogue.Dialogue(loaded, args).answer([{"role": "user", "content": prompt}], assistant)
