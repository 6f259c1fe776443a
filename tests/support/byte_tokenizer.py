"""A real tokenizer whose ids can be worked out by hand: a BOS, and a token for each byte."""

import json

from tokenizers import Tokenizer, decoders, models, processors

BOS = 256
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<tools>{{ tools | tojson }}{% endif %}"
    "{% if reasoning_effort %}<effort>{{ reasoning_effort }}{% endif %}"
    "{% if enable_thinking %}<think>{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content + '' }}"
    "{% if 'tool_calls' in m %}{% for call in m.tool_calls %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}{% endif %}"
    "{% endfor %}"
)


def ids_of(text):
    return [BOS, *text.encode()]


def write_tokenizer(folder):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<s>": BOS}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.decoder = decoders.ByteFallback()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "chat_template": TEMPLATE}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
