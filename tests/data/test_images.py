import base64
import functools
import http.server
import io
import json
import threading

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from rljob import usercode
from rljob.core import images
from rljob.data.dataset import load_data
from rljob.errors import UserError
from support.tiny import make_spec


def png(colour="red", size=(6, 4)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()


RED, BLUE = png(), png("blue")
RED_URI = "data:image/png;base64," + base64.b64encode(RED).decode()


def load(source, folder=None, image_tokens=lambda size: size[0], **data):
    """A prompt's text takes 10 tokens, and an image one for each column of pixels."""
    spec = make_spec(data={"train": [source], "imagesField": "image"} | data, rewards=[{"type": "regex"}])
    usercode.install(spec.code, folder)
    return load_data(spec, lambda chats: [10] * len(chats), 10**6, images=image_tokens)


def files_of(data):
    return [[images.read_image(image) for image in prompt.images] for prompt in data.train.in_file_order()]


def test_paths_urls_and_data_uris(tmp_path, monkeypatch):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/red.png").write_bytes(RED)
    (tmp_path / "blue.png").write_bytes(BLUE)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        cells = ["red.png", ["../blue.png", RED_URI], f"{site}/blue.png", {"bytes": None, "path": "red.png"}, None]
        (tmp_path / "set/rows.jsonl").write_text("\n".join(json.dumps({"prompt": "?", "image": c}) for c in cells))
        data = load({"path": str(tmp_path / "set/rows.jsonl")})
        assert files_of(data) == [[RED], [BLUE, RED], [BLUE], [RED], []]
        assert files_of(load({"path": f"{site}/set/rows.jsonl", "limit": 1})) == [[RED]]
        with pytest.raises(UserError, match=r"gone\.png does not exist"):
            load({"rows": [{"prompt": "?", "image": f"{site}/gone.png?signature=secret"}]})
        large = bytes(range(256)) * 2**14  # which arrives in many pieces
        (tmp_path / "large").write_bytes(large)
        assert images.read_image(f"{site}/large") == large
        monkeypatch.setattr(images, "MAX_BYTES", len(large) - 1)
        with pytest.raises(UserError, match="over the limit"):
            images.read_image(f"{site}/large")
        server.shutdown()
    asked = [prompt.messages[0]["content"] for prompt in data.train.in_file_order()]
    assert asked == ["<image>?", "<image><image>?", "<image>?", "<image>?", "?"]
    assert files_of(load({"rows": [{"prompt": "?", "image": "blue.png"}]}, tmp_path)) == [[BLUE]]


def test_bytes_in_parquet_stay_out_of_rows_and_memory_but_in_the_fingerprint(tmp_path):
    def with_image(image):
        rows = [{"prompt": "Is <image> red?", "image": [{"bytes": image, "path": "a.png"}], "copy": image}]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
        return load({"path": str(tmp_path / "rows.parquet")})

    red, blue = with_image(RED), with_image(BLUE)
    assert (files_of(red), files_of(blue)) == ([[RED]], [[BLUE]])
    assert red.train.fingerprint == with_image(RED).train.fingerprint != blue.train.fingerprint
    prompt = red.train.prompt(0)
    assert prompt.messages == [{"role": "user", "content": "Is <image> red?"}]
    assert "PNG" not in json.dumps(prompt.fields) + repr(prompt) + repr(red.train.sources[0]._pickles)


def test_parts_of_messages_place_images_or_hold_them():
    text = {"type": "text", "text": "or"}
    placing = [{"type": "image"}, text, {"type": "image"}]
    holding = [{"type": "image_url", "image_url": {"url": RED_URI}}, text, {"type": "image", "image": BLUE}]
    rows = [
        {"prompt": [{"role": "user", "content": parts}], "image": image}
        for parts, image in ((placing, [RED, BLUE]), (holding, None))
    ]
    data = load({"rows": rows})
    assert files_of(data) == [[RED, BLUE]] * 2
    for prompt in data.train.in_file_order():
        assert prompt.messages == [{"role": "user", "content": "<image>or<image>"}]
        assert "base64" not in json.dumps(prompt.fields)


def test_the_tokens_of_images_count_towards_the_limit():
    rows = [{"prompt": "?", "image": [png(size=(width, 2))] * 2} for width in (11, 12)]
    data = load({"rows": rows}, maxPromptTokens=30)
    assert [prompt.row for prompt in data.train.in_file_order()] == [0]
    assert "dropped 1 of 2 rows" in data.notices[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"picture": RED}, r"no column 'image' \(data.imagesField\)"),
        ({"image": "gone.png"}, r"gone.png does not exist"),
        ({"image": b"%!PS-Adobe-3.0 EPSF-3.0"}, "an image is not a PNG, JPEG"),
        ({"image": 7}, "but one is 7"),
        ({"image": "data:image/png;base64,A"}, "not in base64"),
        ({"image": png(size=(40, 30))}, "40 by 30 pixels, over the limit of 1,000"),
        ({"image": RED + bytes(2**20)}, "over the limit of 1 MiB"),
        ({"image": RED, "prompt": "<image> or <image>"}, "has 2 of <image>, but the row has 1 images"),
        ({"image": [], "prompt": "<image>?"}, "has 1 of <image>, but the row has 0 images"),
        ({"image": None, "prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "but no image"),
    ],
)
def test_a_bad_image_is_named_with_its_row(row, message, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    monkeypatch.setattr(images, "MAX_BYTES", 2**20)
    with pytest.raises(UserError, match=rf"^data.train\[0\].rows, row 2: .*{message}"):
        load({"rows": [{"prompt": "?", "image": RED}, {"prompt": "?"} | row]})


def test_a_model_and_data_that_do_not_match():
    assert "the model gets no images" in load({"rows": [{"prompt": "?", "picture": RED}]}, imagesField=None).notices[0]
    with pytest.raises(UserError, match="is read as a text model"):
        load({"rows": [{"prompt": "?", "image": RED}]}, image_tokens=None)


@pytest.mark.parametrize(
    ("columns", "is_noticed"),
    [
        ({"images": [{"bytes": None, "path": "figures/1.JPG"}]}, True),
        ({"image": RED}, True),
        ({"image": RED_URI}, True),
        ({"image": "python:3.12", "images": []}, False),
    ],
    ids=["path", "bytes", "uri", "container"],
)
def test_a_text_model_does_not_silently_train_without_its_rows_images(columns, is_noticed):
    data = load({"rows": [{"prompt": "?"}, {"prompt": "?"} | columns]}, image_tokens=None, imagesField=None)
    assert any("set data.imagesField to image" in notice for notice in data.notices) == is_noticed


def test_images_are_upright_and_opaque():
    turned, clear, exif = io.BytesIO(), io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (6, 4)).save(turned, "JPEG", exif=exif)
    Image.new("RGBA", (1, 1), (0, 0, 0, 0)).save(clear, "PNG")
    assert images.image_size(turned.getvalue()) == images.decoded(turned.getvalue()).size == (4, 6)
    assert images.decoded(clear.getvalue()).getpixel((0, 0)) == (255, 255, 255)
