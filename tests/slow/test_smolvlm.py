"""A real vision-language model is calibrated on pictures, passes the default gate, and can see."""

import random

import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from transformers import AutoProcessor

from tests.support import reference, serving
from tests.support.jobs import report_in, run_here, write_spec
from tests.support.pictures import chat, saved
from tests.support.saving import parquet

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}
"""By default the processor makes 17 tiles of a picture, and each takes seconds on a CPU."""
CALIBRATED, HELD_OUT = 16, 8

COLORS = ["red", "green", "blue", "yellow", "orange", "purple", "black", "pink", "brown"]
SHAPES = {"circle": "no", "triangle": "three", "square": "four", "hexagon": "six"}
PLACES = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}
LIKENESSES = {
    "circle": ["a coin lying on a table", "the full moon", "a ball", "a dinner plate from above"],
    "triangle": ["a road sign", "the roof of a house", "a slice of pizza", "a distant mountain"],
    "square": ["a floor tile", "a window", "a box seen from the front", "a sticky note"],
    "hexagon": [
        "a cell of a honeycomb",
        "the head of a bolt",
        "a paving stone",
        "a board game tile",
    ],
}


def drawn(things):
    """Each thing is a color, a shape, its center and its radius."""
    picture = Image.new("RGB", (256, 256), "white")
    draw = ImageDraw.Draw(picture)
    for color, shape, center, radius in things:
        if shape == "circle":
            draw.circle(center, radius, color)
        else:
            sides = {"triangle": 3, "square": 4, "hexagon": 6}[shape]
            draw.regular_polygon((center, radius), sides, fill=color)
    return picture


def row(seed):
    """A picture of a few shapes and a talk about it, in the form of The Cauldron."""
    draw = random.Random(seed)
    count = draw.choice([2, 3])
    choices = (draw.sample(list(each), count) for each in (COLORS, SHAPES, PLACES))
    things = list(zip(*choices, strict=True))
    picture = drawn(
        (color, shape, [64 + 128 * at for at in PLACES[place]], draw.randint(40, 60))
        for color, shape, place in things
    )
    listing = " ".join(f"There is a {c} {s} in the {p} corner." for c, s, p in things)
    exchanges = [
        ("Describe this picture.", f"It is a simple drawing on a white background. {listing}"),
        ("How many shapes can you see?", f"I can see {count} shapes, and none of them overlap."),
    ]
    for color, shape, place in things:
        likeness = draw.choice(LIKENESSES[shape])
        exchanges += [
            (f"What color is the {shape}?", f"The {shape} is {color}."),
            (f"What is in the {place}?", f"A {color} {shape}, which has {SHAPES[shape]} corners."),
            (f"What does the {color} shape remind you of?", f"It looks a little like {likeness}."),
        ]
    texts = [{"user": ask, "assistant": answer} for ask, answer in draw.sample(exchanges, 8)]
    return {"images": [{"bytes": saved(picture), "path": None}], "texts": texts}


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    (folder / "rows.parquet").write_bytes(parquet(list(map(row, range(CALIBRATED + HELD_OUT)))))
    spec = {
        "model": {"uri": snapshot_download(MODEL, ignore_patterns="onnx/*")},
        "dataset": {"uri": "rows.parquet", "samples": CALIBRATED},
        "engine": {"device": "cpu", "args": {"mm_processor_kwargs": ONE_TILE}},
        "quantization": {"scheme": "w4a16"},
        "output": {"uri": "out"},
    }
    return run_here(write_spec(folder / "job.yaml", spec))


@pytest.fixture(scope="module")
def question(output):
    """No row has a picture of one shape, nor one in the middle."""
    processor = AutoProcessor.from_pretrained(output / "model")
    messages = chat({"type": "image"}, "What is in this picture?", answer="")[:1]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor, text, drawn([("red", "circle", (128, 128), 90)])


def assert_describes_the_picture(answer):
    assert "red" in answer.lower(), answer
    assert "circ" in answer.lower(), answer


def test_the_checkpoint_passes_the_default_gate_on_rows_with_images(output):
    report = report_in(output)
    assert report["passed"]
    assert report["served"]
    assert (report["method"]["rows"], report["method"]["samples"]) == ("unused", HELD_OUT)
    assert 0 < report["kl"] < 0.35


def test_stock_vllm_describes_a_picture(output, question):
    _, text, picture = question
    arguments = {"skip_tokenizer_init": False, "dtype": "float32", "mm_processor_kwargs": ONE_TILE}
    with serving.serve(output / "model", "cpu", **arguments) as llm:
        from vllm import SamplingParams

        prompt = {"prompt": text, "multi_modal_data": {"image": picture}}
        (result,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=20))
    assert_describes_the_picture(result.outputs[0].text)


def test_transformers_describes_a_picture(output, question):
    processor, text, picture = question
    inputs = processor(text=text, images=[picture], return_tensors="pt", **ONE_TILE)
    with torch.no_grad():
        ids = reference.load(output / "model").generate(
            **inputs, max_new_tokens=20, do_sample=False
        )
    assert_describes_the_picture(processor.decode(ids[0, inputs["input_ids"].shape[1] :]))
