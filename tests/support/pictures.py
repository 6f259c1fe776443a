"""Draws pictures, and writes a tiny random model of SmolVLM's architecture that takes them."""

import base64
import io
import random

import PIL.Image

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'image' and m.role == 'user' %}[<image>]{% endif %}"
    "{% endfor %}{% endfor %}"
)
"""As many processors' templates do, it prints nothing of content that is not a list of parts."""
_SPECIAL = ["<pad>", "<bos>", "<eos>", "<image>", "<fake_token_around_image>", "<global-img>"]
_SPECIAL += ["<end_of_utterance>", *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2))]


def noise(seed, size=(40, 20)):
    """A wide picture takes two tiles and a square one four, each beside one of the whole."""
    return PIL.Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def saved(picture, form="PNG", **options):
    file = io.BytesIO()
    picture.save(file, form, **options)
    return file.getvalue()


def data_uri(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def chat(*request, answer):
    """A string of `request` is a part of text, and anything else is a part already."""
    parts = [{"type": "text", "text": each} if isinstance(each, str) else each for each in request]
    reply = [{"type": "text", "text": answer}]
    return [{"role": "user", "content": parts}, {"role": "assistant", "content": reply}]


def write_vision_model(folder):
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(_SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<bos>", eos_token="<eos>"
    )
    tiles = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    transformers.Idefics3Processor(tiles, tokenizer, 4, TEMPLATE).save_pretrained(folder)

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    text = {"model_type": "llama", "vocab_size": 320, "num_hidden_layers": 2, "pad_token_id": 0}
    config = transformers.Idefics3Config(
        text_config=sizes | text | {"num_key_value_heads": 2, "max_position_embeddings": 4096},
        vision_config=sizes | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 8},
        image_token_id=words.index("<image>"),
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config)
    with torch.no_grad():  # With the default weights, a picture would hardly change a prediction.
        for weight in model.parameters():
            if weight.ndim == 2:
                weight.normal_(0, weight.shape[1] ** -0.5)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def processed(processor, messages, pictures, **settings):
    """The model's inputs for a chat, as transformers makes them."""
    text = processor.apply_chat_template(messages)
    return processor(
        text=[text],
        images=pictures or None,
        add_special_tokens=False,
        return_tensors="pt",
        **settings,
    )
