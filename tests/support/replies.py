"""Read a written reply as the server would, with no model."""

import functools

from chat_families import SAVE, template_of, tokenizer_of
from served import END, turns

from anpd.serving.job import Delta, Job, Scored
from anpd.serving.reading import Reader


def reader_for(family, tools=(SAVE,), stops=(), withheld=(), **changes):
    template = template_of(family)
    new_reply = functools.partial(template.reply, template.render(turns("a"), tools), tools, withheld)
    job = Job([], 1, None, {}, None, list(stops), {}, 0, 0, None, new_reply=new_reply, **changes)
    return Reader(job, [], tokenizer_of(family))


def deltas(family, written, cut_short=False, **options):
    reader = reader_for(family, **options)
    for token in tokenizer_of(family).encode(written) + [END] * (not cut_short):
        if not reader.stopped:
            yield reader.read(token, Scored(token, 0, []))
    yield reader.end(cut_short)


def whole(family, written, **options):
    total = Delta()
    for delta in deltas(family, written, **options):
        total.add(delta)
    return total


def read(family, written, **options):
    found = whole(family, written, **options)
    return found.reasoning, found.text, found.calls, found.finish
