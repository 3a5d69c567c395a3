"""Open a chat job's tokenizer, with the chat template that `data.chat_template` names in place of its own."""

from pathlib import Path

from xbackend.data.tokenizer import PretrainedTokenizer, StockTokenizer, load_job_tokenizer, stock_byte_tokenizer
from xbackend.errors import InputError
from xbackend.files.documents import read_document
from xbackend.job.file import JobFile
from xbackend.job.hub import is_hub_name
from xbackend.job.model import ResolvedModel

#: ChatML. Reasoning stands between `<think>` tags, and tools, their calls and their results are JSON between tags.
_CHATML = r"""
{%- if tools %}
    {{- '<|im_start|>system\n<tools>\n' }}
    {%- for tool in tools %}
        {{- tool | tojson + '\n' }}
    {%- endfor %}
    {{- '</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {%- set function = call.function or call %}
        {%- if message.content or not loop.first %}
            {{- '\n' }}
        {%- endif %}
        {{- '<tool_call>' + {'name': function.name, 'arguments': function.arguments} | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
""".strip()

BUILT_IN_TEMPLATES = {"chatml": _CHATML}
#: In a chat job, the byte tokenizer has ChatML's tokens in place of two bytes that UTF-8 never uses.
_CHATML_TOKENS_BY_BYTE = {0xFE: "<|im_start|>", 0xFF: "<|im_end|>"}

_CHOICES = 'a .jinja file, the folder or hub name of a tokenizer that has a template, or "chatml"'


def open_chat_tokenizer(file: JobFile, model: ResolvedModel) -> StockTokenizer:
    """Return the job's tokenizer, whose `chat_template` is the one to train with. Raises InputError if it has none."""
    job_tokenizer = load_job_tokenizer(file, model)
    if isinstance(job_tokenizer, PretrainedTokenizer):
        tokenizer = job_tokenizer.stock
    else:
        tokenizer = stock_byte_tokenizer(_CHATML_TOKENS_BY_BYTE)

    name = file.job.data.chat_template
    if name:
        tokenizer.chat_template = _read_template(name, file.path(name))
    if not tokenizer.chat_template:
        raise InputError(
            f"the tokenizer has no chat template, as is usual for a base model. Set data.chat_template to {_CHOICES}."
        )
    return tokenizer


def _read_template(name: str, path: Path) -> str | dict[str, str]:
    """Return the template that `data.chat_template = name` means. A tokenizer may have several, by name."""
    if path.is_file():
        return _read_template_file(path)
    if path.is_dir():
        return _read_template_of_tokenizer(str(path))
    if name in BUILT_IN_TEMPLATES:
        return BUILT_IN_TEMPLATES[name]

    if "{{" in name or "{%" in name:
        raise InputError("data.chat_template holds a template's text. Save the text as a .jinja file, and name that.")
    if "/" in name and is_hub_name(name) and not name.endswith((".jinja", ".j2")):
        return _read_template_of_tokenizer(name)
    raise InputError(f"data.chat_template: {path} does not exist. Use {_CHOICES}.")


def _read_template_file(path: Path) -> str:
    if path.suffix == ".json":
        raise InputError(f"data.chat_template: {path} is not a .jinja file. Name the tokenizer's folder instead.")
    try:
        text = read_document(path)
    except OSError as error:
        raise InputError(f"data.chat_template: cannot read {path}: {error.strerror}.") from None
    if not text.strip():
        raise InputError(f"data.chat_template: {path} is empty. Use {_CHOICES}.")
    # transformers reads an exported template with universal newlines.
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_template_of_tokenizer(location: str) -> str | dict[str, str]:
    try:
        template: str | dict[str, str] | None = PretrainedTokenizer(location).stock.chat_template
    except InputError:
        raise InputError(f"data.chat_template: no tokenizer could be loaded from {location}. Use {_CHOICES}.") from None
    if not template:
        raise InputError(f"data.chat_template: the tokenizer of {location} has no chat template. Use {_CHOICES}.")
    return template
