"""Tiny processors of the vision families, each with a tokenizer that has one token for a byte."""

from tests.support.families import VOCABULARY

_PLAIN_TOKENS = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
GEMMA3_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
GEMMA4_TOKENS = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "audio_token": "<|audio|>",
    "video_token": "<|video|>",
}
SPECIAL_IDS = 16
"""Every special token has a smaller id than this."""


def token_ids(special, suffix):
    """Returns the config's keys for these tokens."""
    return {key + suffix: number for number, key in enumerate(special, len(_PLAIN_TOKENS))}


def _tokenizer(special):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    if isinstance(special, list):
        special = {f"marker_{number}": token for number, token in enumerate(special)}
    newlines = ["\n" * count for count in range(1, 5)]  # vLLM looks these up for Gemma 3.
    words = [*_PLAIN_TOKENS.values(), *special.values(), *newlines]
    words += sorted(pre_tokenizers.ByteLevel.alphabet())
    words += [f"<spare{number}>" for number in range(len(words), VOCABULARY)]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_tokens(newlines)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, extra_special_tokens=special, **_PLAIN_TOKENS
    )


def _template(image):
    return (
        "{% for message in messages %}{{ message.role }}: "
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}"
        f"{{{{ part.text if part.type == 'text' else '{image}' }}}}"
        "{% endfor %}{% endif %}. {% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )


def qwen():
    from transformers import Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor

    pixels = {"patch_size": 16, "size": {"shortest_edge": 64**2, "longest_edge": 128**2}}
    return Qwen3VLProcessor(
        image_processor=Qwen2VLImageProcessor(**pixels),
        video_processor=Qwen3VLVideoProcessor(**pixels),
        tokenizer=_tokenizer(QWEN_TOKENS),
        chat_template=_template("<|vision_start|><|image_pad|><|vision_end|>"),
    )


def gemma3():
    from transformers import Gemma3ImageProcessor, Gemma3Processor

    return Gemma3Processor(
        image_processor=Gemma3ImageProcessor(size={"height": 56, "width": 56}),
        tokenizer=_tokenizer(GEMMA3_TOKENS),
        image_seq_length=4,
        chat_template=_template(GEMMA3_TOKENS["boi_token"]),
    )


def gemma4():
    import transformers

    return transformers.Gemma4Processor(
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
        image_processor=transformers.Gemma4ImageProcessor(max_soft_tokens=70),
        video_processor=transformers.Gemma4VideoProcessor(),
        tokenizer=_tokenizer(GEMMA4_TOKENS),
        chat_template=_template(GEMMA4_TOKENS["image_token"]),
    )


def llama4():
    from transformers import Llama4ImageProcessor, Llama4Processor

    names = ("image_start", "image_end", "patch", "image", "tile_x_separator", "tile_y_separator")
    return Llama4Processor(
        image_processor=Llama4ImageProcessor(size={"height": 56, "width": 56}, max_patches=4),
        tokenizer=_tokenizer([f"<|{name}|>" for name in names]),
        chat_template=_template("<|image|>"),
    )


def mistral3():
    from transformers import PixtralImageProcessor, PixtralProcessor

    return PixtralProcessor(
        image_processor=PixtralImageProcessor(size={"longest_edge": 56}, patch_size=14),
        tokenizer=_tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"]),
        patch_size=14,
        spatial_merge_size=2,
        chat_template=_template("[IMG]"),
    )


def idefics3():
    from transformers import Idefics3ImageProcessor, Idefics3Processor

    edge = {"longest_edge": 64}
    special = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
    return Idefics3Processor(
        image_processor=Idefics3ImageProcessor(size=edge, max_image_size=edge),
        tokenizer=_tokenizer(special),
        image_seq_len=4,
        chat_template=_template("<image>"),
    )
