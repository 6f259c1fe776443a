"""Rows with images give the tokens that transformers gives, however they are stored."""

import base64
import hashlib
import json
import os
import shutil
import struct
import tracemalloc
import zlib

import PIL.Image
import pytest
from transformers import AutoProcessor, AutoTokenizer

from quantcal_api.spec import Dataset, Spec
from quantcal_worker.common.errors import StageError
from quantcal_worker.dataset import limits
from quantcal_worker.dataset.images import decode
from quantcal_worker.dataset.processor import Processor
from quantcal_worker.dataset.samples import samples_after
from quantcal_worker.dataset.tokens import Encoder
from quantcal_worker.model.source import SourceModel
from tests.support.pictures import chat, data_uri, noise, processed, saved, write_vision_model
from tests.support.saving import array, jsonl, parquet, table
from tests.unit.worker.dataset.test_hub import URI, hub  # noqa: F401 - a fixture

WIDE, SQUARE = noise(0), noise(1, (30, 30))
A, B = saved(WIDE), saved(SQUARE)
BASE64 = base64.b64encode(A).decode()
BARE = {"type": "image"}
ASKED = chat(BARE, "What?", answer="Noise.")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def processor(model):
    return AutoProcessor.from_pretrained(model)


@pytest.fixture
def samples(model, processor, monkeypatch):
    monkeypatch.setattr(Encoder, "_tokenizer", processor.tokenizer)
    monkeypatch.setattr(Processor, "_loaded", processor)

    def samples(uri, *, length=1000, args=None, **options):
        dataset, engine = Dataset(uri=str(uri), **options), {"args": args or {}}
        spec = Spec(model={"uri": str(model)}, dataset=dataset, engine=engine, output={"uri": "-"})
        samples.found = samples_after(
            0, spec, SourceModel(spec.model, spec.storage), dataset, length
        )
        return samples.found.encoded

    return samples


@pytest.fixture
def problem(samples):
    def problem(uri, **options):
        with pytest.raises(StageError) as caught:
            samples(uri, **options)
        assert caught.value.cause == "InvalidDataset", caught.value
        return str(caught.value)

    return problem


def expected(processor, messages, pictures, **settings):
    return processed(processor, messages, pictures, **settings)["input_ids"][0].tolist()


def contents(sample):
    return [span.image.read() for span in sample.spans]


def with_part(part):
    return {"messages": chat(part, "What?", answer="Noise.")}


def with_text(request, **columns):
    turns = [{"from": "human", "value": request}, {"from": "gpt", "value": "Noise."}]
    return {"conversations": turns, **columns}


IN_JSON = [
    with_part({"type": "image_url", "image_url": {"url": data_uri(A), "detail": "low"}}),
    with_part({"type": "image_url", "image_url": "pictures/a.png"}),
    with_part({"type": "input_image", "image_url": data_uri(A)}),
    *(with_part(BARE | {key: "pictures/a.png"}) for key in ("path", "url", "image")),
    with_part(BARE | {"base64": BASE64}),
    with_part(BARE | {"base64": data_uri(A)}),
    with_part(BARE | {"source": {"type": "base64", "media_type": "image/png", "data": BASE64}}),
    with_part({"image": "file://pictures/%61.png"}),
    with_part(BARE | {"text": None, "index": 0}) | {"images": ["pictures\\a.png"]},
    with_part(BARE | {"path": "pictures/a.png"}) | {"image": "pictures/a.png"},
    with_text("<image>\nWhat?", image="pictures/a.png"),
    with_text("<image>What?", images=["./pictures/../pictures/a.png"]),
    with_text("What?", Image=BASE64),
    {"messages": [{"role": "user", "content": "What?", "images": [BASE64]}], "answer": "Noise."},
    {"prompt": ASKED[:1], "completion": ASKED[1:], "images": ["pictures/a.png"]},
    {"question": "What?", "answer": "Noise.", "image": {"path": "pictures/a.png", "bytes": None}},
]
IN_PARQUET = [
    {"texts": [{"user": "What?", "assistant": "Noise."}], "images": [{"bytes": A, "path": "x"}]},
    with_part(BARE) | {"images": [{"bytes": A, "path": None}]},
    with_part(BARE | {"image": {"bytes": A}}),
    with_text("<image>\nWhat?", image={"bytes": None, "path": "pictures/a.png"}),
    {"question": "What?", "answer": "Noise.", "image": A},
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("rows.jsonl", jsonl([row])) for row in IN_JSON),
        *(("rows.parquet", parquet([row])) for row in IN_PARQUET),
        ("rows.json", array([with_text("<image>\nWhat?", image="pictures/a.png")])),
        ("rows.csv", table([with_part(BARE) | {"images": ["pictures/a.png"]}], cell=repr)),
        ("rows.csv", table([{"question": "What?", "answer": "Noise.", "image": "pictures/a.png"}])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_style_gives_the_processors_tokens(samples, processor, save, name, content):
    (sample,) = samples(save({name: content, "pictures/a.png": A}))
    assert sample.ids.tolist() == expected(processor, ASKED, [WIDE])
    assert contents(sample) == [A]
    assert sample.spans[0].image.digest == hashlib.sha256(A).hexdigest()
    assert processor.decode(sample.text_ids) == "<bos><user>[]What?<assistant>Noise."
    assert processor.decode(sample.unexpanded) == processor.apply_chat_template(ASKED)
    assert not samples.found.notes


def test_several_images_keep_their_order_beside_rows_of_text(samples, processor, save):
    messages = chat("Is ", BARE, " like ", BARE, "?", answer="Noise.")
    plain = [{"role": "user", "content": "Is <b> bold?"}, {"role": "assistant", "content": "Yes."}]
    rows = [
        with_text("Is <image> like <image>?", images=[data_uri(B), data_uri(A)]),
        {"messages": plain, "images": []},
    ]
    both, text = samples(save({"rows.jsonl": jsonl(rows)}))
    assert both.ids.tolist() == expected(processor, messages, [SQUARE, WIDE])
    assert contents(both) == [B, A]
    assert (processor.decode(text.ids), text.spans) == (
        "<bos><user>Is <b> bold?<assistant>Yes.",
        (),
    )


@pytest.mark.parametrize(
    ("row", "column", "prompt"),
    [
        ({"text": "A cat."}, None, "[<image>]A cat."),
        ({"caption": "A cat."}, "caption", "[<image>]A cat."),
        ({"text": "See <image> here."}, None, "See <image> here."),
        ({"applied_message": "<bos><user>[<image>]Hi"}, None, "<bos><user>[<image>]Hi"),
    ],
)
def test_a_row_of_text_takes_its_image_too(samples, processor, save, row, column, prompt):
    (sample,) = samples(save({"rows.parquet": parquet([row | {"image": A}])}), column=column)
    assert sample.ids.tolist() == processor(text=prompt, images=[WIDE])["input_ids"][0]


def test_the_engines_processor_settings_apply(samples, processor, save):
    file, settings = save({"a.jsonl": jsonl(IN_JSON[:1])}), {"do_image_splitting": False}
    (sample,) = samples(file, args={"mm-processor-kwargs": settings})
    assert sample.ids.tolist() == expected(processor, ASKED, [WIDE], **settings)
    assert sample.image_tokens == 4 + 3  # One tile, and the tokens around it.


def test_a_cut_never_falls_within_an_image(samples, problem, processor, save):
    row = with_text("<image>and<image>differ", images=[data_uri(A), data_uri(B)])
    file = save({"rows.jsonl": jsonl([row])})
    (whole,) = samples(file)
    first, second = whole.spans
    for length in range(first.stop, len(whole) + 1):
        (cut,) = samples(file, length=length)
        kept = second.start if second.start < length < second.stop else length
        assert cut.ids.tolist() == whole.ids[:kept].tolist()
        pictures = [WIDE, SQUARE][: len(cut.spans)]
        again = processor(text=processor.decode(cut.unexpanded), images=pictures)
        assert again["input_ids"] == [cut.ids.tolist()]
    said = problem(file, length=first.stop - 1)
    assert f"rows.jsonl, line 1: image 1: it ends at token {first.stop}, and rows are cut" in said


def claiming(width, height):
    """A tiny PNG file whose header claims that size."""
    header = b"IHDR" + struct.pack(">II", width, height) + A[24:29]
    return A[:12] + header + struct.pack(">I", zlib.crc32(header)) + A[33:]


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (A[: len(A) // 2], "it is damaged or cut short"),
        (saved(WIDE, "JPEG")[:-200], "it is damaged or cut short"),
        (b"", "it is in none of the formats"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "it is in none of the formats"),
        (b"version https://git-lfs.github.com/spec/v1\n", "it is a Git LFS pointer"),
        (claiming(9000, 9000), "it has more than 67,108,864 pixels"),
        (claiming(100_000, 100_000), "it has more than 67,108,864 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named_and_can_be_skipped(samples, problem, save, content, fault):
    rows = [with_text("What?", images=["a.png"]), with_text("Which?", images=["a.png", "b.png"])]
    folder = save({"rows.jsonl": jsonl(rows), "a.png": A, "b.png": content})
    assert f"{folder}/rows.jsonl, line 2: image 2 (b.png): {fault}" in problem(folder)
    assert len(samples(folder, skip_bad_rows=True)) == 1


def test_an_image_of_too_many_bytes_is_refused(problem, save, monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_SIZE", len(A) - 1)
    for image in ("a.png", data_uri(A)):
        folder = save({"rows.jsonl": jsonl([with_text("What?", image=image)]), "a.png": A})
        assert "line 1: image 1: it is larger than" in problem(folder)


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        (with_part(BARE), "marks 1 place for an image, and has 0 images"),
        (with_text("<image>", images=[BASE64] * 2), "marks 1 place for an image, and has 2 images"),
        (with_text("What?", images=[BASE64] * 65), "more than 64 images"),
        (with_text("What?", image="b.png"), "image 1: there is no file b.png in"),
        (with_text("What?", image=7), "image 1: it must be a path, a data URI"),
        (with_text("What?", image="data:image/png;base64,A"), "its Base64 is damaged"),
        (with_text("What?", image="a\0.png"), "it is neither a path nor a data URI"),
        (with_part({"type": "input_image", "file_id": "file-1"}), "give a path or a data URI"),
        (with_part({"type": "video", "path": "a.mp4"}), "a part is 'video'"),
        (
            {"messages": chat(BARE, "<image>", answer="No."), "image": BASE64},
            "its prompt has 2 of <image>: remove it from the text",
        ),
        (
            {"question": "Draw.", "answer": "<image>", "image": BASE64},
            "its prompt has 0 of <image>: the model's chat template leaves some out",
        ),
    ],
)
def test_a_row_whose_images_do_not_fit_it_is_bad(problem, save, row, fault):
    said = problem(save({"rows.jsonl": jsonl([row])}))
    assert "rows.jsonl, line 1: " in said
    assert fault in said


def test_no_url_is_fetched(problem, save, hub):  # noqa: F811
    hub.files["a.png"] = A
    from huggingface_hub import constants

    for url in (f"{constants.ENDPOINT}/cdn/0?signature=secret", f"{URI}/a.png"):
        said = problem(save({"rows.jsonl": jsonl([with_part(BARE | {"url": url})])}))
        assert "line 1: image 1: it is a URL, and none is fetched" in said
        assert "secret" not in said
    assert hub.sent == 0


def test_no_path_leaves_the_datasets_folder(samples, problem, save, tmp_path):
    folder, outside = save({"a.png": A, "inner/b.png": B}), tmp_path / "outside.png"
    outside.write_bytes(A)
    (folder / "link.png").symlink_to(outside)
    (folder / "inner/.up").symlink_to(tmp_path)
    (folder / "inner/near.png").symlink_to("../a.png")
    os.mkfifo(folder / "pipe.png")

    def naming(path):
        (folder / "inner/rows.jsonl").write_bytes(jsonl([with_text("What?", image=str(path))]))
        return folder

    for path in ("../../outside.png", "..\\..\\outside.png", outside, outside.as_uri()):
        assert "is outside the dataset's folder" in problem(naming(path))
    for path in ("link.png", ".up/outside.png"):
        assert "is a link that leads outside the dataset's folder" in problem(naming(path))
    assert "there is no file pipe.png" in problem(naming("pipe.png"))
    for path in ("a.png", "../a.png", "near.png", folder / "a.png", (folder / "a.png").as_uri()):
        assert contents(*samples(naming(path))) == [A]
    assert contents(*samples(naming("b.png"))) == contents(*samples(naming("inner/b.png"))) == [B]
    assert "outside the dataset's folder" in problem(naming("../a.png") / "inner/rows.jsonl")


def test_a_name_is_found_however_its_accents_are_written(samples, save):
    names = [" cafe\u0301.png ", "th\xe9 at 4\u202fPM.png"]
    rows = jsonl([with_text("Hm?", images=names)])
    folder = save({"rows.jsonl": rows, "caf\xe9.png": A, "the\u0301 at 4\u202fPM.png": B})
    assert contents(*samples(folder)) == [A, B]


def test_a_snapshot_in_the_hubs_cache_may_link_to_its_blobs_alone(samples, problem, tmp_path):
    repository = tmp_path / "hub/datasets--org--name"
    snapshot, rows = (
        repository / "snapshots/abc",
        [with_text("Hm?", image=f"{n}.png") for n in "abc"],
    )
    for folder in (snapshot, repository / "blobs", tmp_path / "hub/blobs/12"):
        folder.mkdir(parents=True)
    (repository / "blobs/1").write_bytes(jsonl(rows))
    (repository / "blobs/2").write_bytes(A)
    (tmp_path / "hub/blobs/12/123").write_bytes(B)
    (repository / "blobs/3").symlink_to("../../blobs/12/123")
    (tmp_path / "hub/private.png").write_bytes(A)
    (snapshot / "c.png").symlink_to("../../../private.png")
    for blob, name in enumerate(("rows.jsonl", "a.png", "b.png"), 1):
        (snapshot / name).symlink_to(f"../../blobs/{blob}")

    assert list(map(contents, samples(snapshot / "rows.jsonl", samples=2))) == [[A], [B]]
    assert "line 3: image 1: c.png is a link that leads outside" in problem(snapshot)


def test_a_hub_dataset_has_its_images_anywhere_in_its_repository(samples, problem, hub):  # noqa: F811
    rows = [with_text("Hm?", image=path) for path in ("a.png", "images/b.png", "../../x/a.png")]
    hub.files |= {"data/train.jsonl": jsonl(rows), "data/a.png": A, "images/b.png": B}
    for uri in (URI, f"{URI}/data", f"{URI}/data/train.jsonl"):
        assert list(map(contents, samples(uri, samples=2))) == [[A], [B]]
    assert "line 3: image 1: ../../x/a.png is outside the dataset's folder" in problem(URI)


def test_a_model_without_images_says_what_it_leaves_out(read, refused, samples, save):
    row = {"question": "What?", "answer": "Noise."}
    plain = read(save({"rows.jsonl": jsonl([row])}))
    for file in (
        {"a.parquet": parquet([row | {"image": A}])},
        {"a.json": array([row | {"image": "x"}])},
    ):
        assert read(save(file)) == plain
        assert read.notes == ["the model takes no images, so `image` is left out (1 of 1 sample)"]
    said = refused(save({"rows.jsonl": jsonl(IN_JSON[:1])}))
    assert "line 1: a message holds an image, but the model takes no images" in said


@pytest.mark.parametrize(
    ("row", "args", "reason"),
    [
        ({"text": "Hi"}, {"language_model_only": True}, "language_model_only turns images off"),
        ({"text": "Hi"}, {"limit_mm_per_prompt": {"image": 0}}, "prompt turns images off"),
        ({"input_ids": [20, 21]}, {}, "a row of token ids has no place for images"),
    ],
)
def test_a_column_that_cannot_be_used_is_warned_of(samples, save, row, args, reason):
    (sample,) = samples(save({"rows.jsonl": jsonl([row | {"image": "a.png"}])}), args=args)
    assert (len(sample), sample.spans) == (2, ())
    assert f"{reason}, so `image` is left out" in samples.found.notes[0]


def test_a_marker_whose_image_is_in_an_unknown_column_is_warned_of(samples, save):
    (sample,) = samples(save({"rows.jsonl": jsonl([with_text("<image>What?", picture="a.png")])}))
    assert not sample.spans
    assert samples.found.notes[0].startswith("<image> is taken as text")


def test_a_processors_own_template_is_used(model, processor, save, tmp_path):
    for file in model.iterdir():
        if file.name != "chat_template.jinja":
            (tmp_path / file.name).symlink_to(file)
    (tmp_path / "chat_template.json").write_text(
        json.dumps({"chat_template": processor.chat_template})
    )
    dataset = Dataset(uri=str(save({"rows.jsonl": jsonl(IN_JSON[:1])})))
    spec = Spec(model={"uri": str(tmp_path)}, dataset=dataset, output={"uri": "-"})
    (ids,) = samples_after(0, spec, SourceModel(spec.model, spec.storage), dataset, 1000).ids
    assert ids.tolist() == expected(processor, ASKED, [WIDE])


@pytest.mark.parametrize("arguments", [{}, {"language_model_only": True}])
def test_a_chat_with_tools_takes_the_tokenizers_template(model, save, tmp_path, arguments):
    folder = shutil.copytree(model, tmp_path / "two-templates")
    (folder / "chat_template.jinja").write_text("{{ tools | length }}{{ messages[0].content }}")
    (folder / "chat_template.json").write_text('{"chat_template": "P{{ messages[0].content }}"}')
    plain = {"messages": [{"role": "user", "content": "Hi"}]}
    rows = [plain, plain | {"tools": [{"type": "function", "function": {"name": "f"}}]}]
    dataset = Dataset(uri=str(save({"rows.jsonl": jsonl(rows)})))
    spec = Spec(
        model={"uri": str(folder)}, dataset=dataset, engine={"args": arguments}, output={"uri": "-"}
    )
    found = samples_after(0, spec, SourceModel(spec.model, spec.storage), dataset, 1000).ids
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert list(map(tokenizer.decode, found)) == ["PHi", "1Hi"]


@pytest.mark.parametrize(
    "beside",
    [{"image_path": "a.png"}, {"img": "a.png"}, {"file_name": "a.png"}, {"Image URL": data_uri(A)}],
)
def test_a_column_of_images_may_have_other_names(samples, save, beside):
    (sample,) = samples(save({"rows.jsonl": jsonl([{"text": "A cat."} | beside]), "a.png": A}))
    assert contents(sample) == [A]


def test_the_name_of_a_file_of_code_is_no_image(samples, save):
    (sample,) = samples(save({"rows.jsonl": jsonl([{"text": "pass", "file_name": "a.py"}])}))
    assert not sample.spans


def test_parts_that_are_numbered_take_their_own_images(samples, save):
    messages = chat(BARE | {"index": 1}, BARE | {"index": 0}, "Which?", answer="Both.")
    row = {"messages": messages, "images": [data_uri(A), data_uri(B)]}
    (sample,) = samples(save({"rows.jsonl": jsonl([row])}))
    assert contents(sample) == [B, A]


def test_a_marker_places_the_image_of_its_own_message(samples, processor, save):
    asked = {"role": "user", "content": "What?<image>", "image": data_uri(A)}
    row = {"messages": [asked, {"role": "assistant", "content": "Noise."}]}
    (sample,) = samples(save({"rows.jsonl": jsonl([row])}))
    assert sample.ids.tolist() == expected(processor, chat("What?", BARE, answer="Noise."), [WIDE])


def test_a_rows_images_share_the_limit_of_pixels(problem, save, monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 1000)
    row = {"text": "Two.", "images": [data_uri(A), data_uri(B)]}
    assert "images have more than 1,000 pixels" in problem(save({"rows.jsonl": jsonl([row])}))


@pytest.mark.parametrize(("mode", "form"), [("I;16", "PNG"), ("I", "TIFF"), ("F", "TIFF")])
def test_a_picture_that_8_bits_would_clip_is_refused(mode, form):
    with pytest.raises(ValueError, match="save it in 8 bits"):
        decode(saved(PIL.Image.new(mode, (2, 2), 1000), form))


def test_a_picture_is_turned_upright_and_put_on_white():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # The camera was turned to the right.
    assert decode(saved(WIDE, "JPEG", exif=exif)).size == (20, 40)
    assert decode(saved(PIL.Image.new("RGBA", (2, 2)))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("seed", [None, 1])
def test_the_samples_images_are_not_held_in_memory(samples, save, seed):
    # Pillow ignores what follows a picture's end.
    rows = [{"text": "Noise.", "image": A + os.urandom(2**19)} for _ in range(64)]
    file = save({"rows.parquet": parquet(rows, row_group_size=8)})
    samples(file, samples=1)  # The imports are not measured.
    tracemalloc.start()
    try:
        found = samples(file, seed=seed)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert {content for each in found for content in contents(each)} == {r["image"] for r in rows}
    assert peak < 2**25 / 2
