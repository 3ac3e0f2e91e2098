"""Small chat templates, one for each way to write tool calls. Each refuses or drops what its family's templates do."""

import functools
from typing import NamedTuple

import torch
from served import END, byte_tokenizer
from transformers import LlamaConfig, LlamaForCausalLM

from anpd.chat.template import Template

ARGUMENTS = {"text": '    x = "1" </tool_call> }]\n', "count": 2}
_JSON = '{"text": "    x = \\"1\\" </tool_call> }]\\n", "count": 2}'
SAVE = {
    "type": "function",
    "function": {
        "name": "save",
        "parameters": {"type": "object", "properties": {"text": {"type": "string"}, "count": {"type": "integer"}}},
    },
}
_LISTED = (
    "{% for t in tools or [] %}{{ t.function.name }}({{ t.function.parameters.properties | join(',') }}){% endfor %}"
)
_TEXT = "{{ m.role }}:{{ m.content }}"
_THIS_TURN = "{% if m.KEY and not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}"


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('This conversation is not allowed.') }}{% endif %}"


def _calls(each):
    return "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + each + "{% endfor %}"


def _template(message, tools=_LISTED, prompt="assistant:"):
    turns = "{% for m in messages %}" + message + ";{% endfor %}"
    return tools + turns + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


def _thinking(key, opening, closing):
    return "{{ m.role }}:" + _THIS_TURN.replace("KEY", key) + opening + "{{ m." + key + " }}" + closing + "{% endif %}"


class Family(NamedTuple):
    template: str
    call: str  # how the model calls `save` with ARGUMENTS
    specials: tuple[str, ...] = ()
    reasoning: str = "{}"  # how the model reasons, from where the prompt ends
    answer: str = "{}"

    @property
    def reasons(self):
        return self.reasoning != "{}"

    def says(self, reasoning, rest):
        return self.reasoning.format(reasoning) + rest if self.reasons else rest


_THINK, _TAGGED = "<think>\n{}\n</think>\n\n", f'<tool_call>\n{{"name": "save", "arguments": {_JSON}}}\n</tool_call>'
_NO_THINKING = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
_BAR = "\uff5c"
_DEEPSEEK = tuple(
    f"<{_BAR}tool {word}{_BAR}>".replace(" ", "\u2581")
    for word in ("calls begin", "call begin", "sep", "call end", "calls end")
)

FAMILIES = {
    "tagged": Family(
        _template(
            _thinking("reasoning_content", "<think>\n", "\n</think>\n\n")
            + "{{ m.content }}"
            + _calls("<tool_call>\n{{ f | tojson }}\n</tool_call>"),
            prompt=f"assistant:{_NO_THINKING}",
        ),
        _TAGGED,
        reasoning=_THINK,
    ),
    # Only the instructions show the form. Calls are dropped, later instructions too, and results look like questions.
    "tagged, no calls": Family(
        _template(
            "{% if m.role != 'system' or loop.first %}"
            "{{ m.role | replace('tool', 'user') }}:{{ m.content }}{% endif %}",
            tools=_LISTED + "{% if tools %}Use <tool_call>.{% endif %}",
            prompt=f"assistant:{_NO_THINKING}",
        ),
        _TAGGED,
        reasoning=_THINK,
    ),
    "other tags": Family(
        _template(
            _TEXT + "{% if m.tool_calls %}<|act|>"
            "{{ m.tool_calls | map(attribute='function') | list | tojson }}</act>{% endif %}"
        ),
        f'<|act|>[{{"name": "save", "arguments": {_JSON}}}]</act>',
        ("<|act|>",),
    ),
    "bare": Family(
        _template(
            _refuse("m.tool_calls and m.tool_calls | length > 1")
            + "{{ m.role }}:{% if not m.tool_calls %}{{ m.content }}{% endif %}"
            + _calls('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
        ),
        f'<|python_tag|>{{"name": "save", "parameters": {_JSON}}}<|eom_id|>',
        ("<|python_tag|>", "<|eom_id|>"),
    ),
    "mistral": Family(
        _template(
            _refuse("m.role == 'system' and not loop.first")
            + _refuse("m.role == 'user' and not loop.first and loop.previtem.role in ('user', 'tool')")
            + _TEXT
            + _calls("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
        ),
        f"[TOOL_CALLS]save[ARGS]{_JSON}",
        ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        "[THINK]{}[/THINK]",
    ),
    "older mistral": Family(
        _template(_TEXT + _calls(_refuse("c.id | length != 9") + "[TOOL_CALLS] {{ [dict(f, id=c.id)] | tojson }}")),
        f'[TOOL_CALLS] [{{"name": "save", "arguments": {_JSON}}}]',
        ("[TOOL_CALLS]",),
    ),
    # The prompt opens the reasoning.
    "xml": Family(
        _template(
            _refuse("m.role == 'system' and not loop.first")
            + _thinking("reasoning_content", "<think>\n", "\n</think>\n\n")
            + "{{ m.content }}"
            + _calls(
                "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
                "{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
            ),
            prompt="assistant:<think>\n",
        ),
        f"<tool_call>\n<function=save>\n<parameter=text>\n{ARGUMENTS['text']}\n</parameter>\n"
        "<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>",
        reasoning="{}\n</think>\n\n",
    ),
    "pairs": Family(
        _template(
            _TEXT
            + _calls(
                "<tool_call>{{ f.name }}{% for k, v in f.arguments.items() %}<arg_key>{{ k }}</arg_key>"
                "<arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>"
            )
        ),
        f"<tool_call>save\n<arg_key>text</arg_key>\n<arg_value>{ARGUMENTS['text']}</arg_value>\n"
        "<arg_key>count</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
    ),
    # Only a message's first call is printed, and a tool needs a description.
    "channels": Family(
        _template(
            "{% if m.role not in ('system', 'developer') or loop.first %}"
            + _thinking("thinking", "<|channel|>analysis<|message|>", "<|end|>")
            + "{{ m.content }}"
            + _calls(
                "{% if loop.first %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
                "{{ f.arguments | tojson }}<|call|>{% endif %}"
            )
            + "{% endif %}",
            tools="{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
            "{{ reasoning_effort }}",
            prompt="<|start|>assistant",
        ),
        f"<|channel|>commentary to=functions.save <|constrain|>json<|message|>{_JSON}<|call|>",
        ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "<|call|>"),
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}",
    ),
    "gemma": Family(
        _template(
            _thinking("reasoning", "<|channel>thought\n", "\n<channel|>")
            + _calls(
                "<|tool_call>call:{{ f.name }}{{ '{' }}{% for k, v in f.arguments.items() %}"
                '{{ k }}:<|"|>{{ v }}<|"|>{% endfor %}}<tool_call|>'
            )
            + "{{ m.content }}"
        ),
        f'<|tool_call>call:save{{text:<|"|>{ARGUMENTS["text"]}<|"|>,count:2}}<tool_call|><|tool_response>',
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"),
        "<|channel>thought\n{}<channel|>",
    ),
    # Only the vocabulary shows the form.
    "python": Family(
        _template(_TEXT),
        """<|tool_call_start|>[save(text='    x = "1" </tool_call> }]\\n', count=2)]<|tool_call_end|>""",
        ("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    # Tools are not listed, earlier reasoning is cut out of the text, and the prompt opens the reasoning.
    "deepseek": Family(
        _template("{{ m.role }}:{{ m.content.split('</think>')[-1] }}", tools="", prompt="assistant:<think>\n"),
        "{}{}function{}save\n```json\n{JSON}\n```{}{}".format(*_DEEPSEEK, JSON=_JSON),
        _DEEPSEEK,
        "{}\n</think>\n\n",
    ),
    # There are no tools and no system role, and the turns must alternate.
    "none": Family(
        _template(_refuse("m.role != ('user', 'assistant')[loop.index0 % 2]") + _TEXT, tools=""),
        f'{{"name": "save", "arguments": {_JSON}}}',
    ),
}


@functools.cache
def tokenizer_of(name):
    tokenizer = byte_tokenizer(FAMILIES[name].template)
    tokenizer.add_tokens([*FAMILIES[name].specials, "<|other|>"], special_tokens=True)
    return tokenizer


@functools.cache
def template_of(name):
    return Template(tokenizer_of(name))


def overfitted(name, exchanges):
    """A tiny model that has learnt by heart the reply to each prompt of `exchanges`."""
    tokenizer = tokenizer_of(name)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=END, bos_token_id=None, **sizes)
    model, rows = LlamaForCausalLM(config), []
    for prompt, reply in exchanges:
        rows.append((tokenizer.encode(prompt), torch.tensor([*tokenizer.encode(reply), END])))
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(1000):
        optimizer.zero_grad()
        worst = 0.0
        for prompt, reply in rows:
            logits = model(torch.tensor([prompt + reply[:-1].tolist()]), logits_to_keep=len(reply)).logits[0]
            losses = torch.nn.functional.cross_entropy(logits, reply, reduction="none")
            losses.mean().backward()
            worst = max(worst, losses.max().item())
        if worst < 0.6:  # Each token then has more than half of the probability.
            return model.eval()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    raise AssertionError("The model has not learnt its replies.")
