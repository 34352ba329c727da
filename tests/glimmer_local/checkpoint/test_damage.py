"""Whatever happens to a header or a file's length, the model loads or the error is a clear one."""

import json
import shutil
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glimmer_local import DoesNotFitError, InputError, load

EXTREMES = [0, 1, 3, 255, 2**16, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1]


def loads_or_is_refused(model, **options):
    tracemalloc.start()
    try:
        with suppress(InputError, DoesNotFitError):
            load(model, context=64, dtype="float32", **options).close()
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def damaged(data, places):
    """Cut short, or with one to eight bytes overwritten at one of the places."""

    def overwritten(at, value, width):
        return data[:at] + (value % 256**width).to_bytes(width, "little") + data[at + width :]

    values = st.sampled_from(EXTREMES) | st.integers(0, 255)
    cut = (places | st.integers(0, len(data))).map(lambda length: data[:length])
    return st.builds(overwritten, places, values, st.sampled_from([1, 1, 4, 8])) | cut


@pytest.mark.parametrize("name", ["toy-Q4_K_M.gguf", "mmproj-toy-F16.gguf"])
@pytest.mark.slow
def test_a_damaged_gguf_loads_or_is_refused(toy, tmp_path, name):
    import gguf

    model, tower = (
        shutil.copyfile(toy / "gguf" / one, tmp_path / one) for one in ("toy-Q4_K_M.gguf", "mmproj-toy-F16.gguf")
    )
    load(model, context=64, dtype="float32").close()  # compiles the kernels, outside the count
    data, reader = (toy / "gguf" / name).read_bytes(), gguf.GGUFReader(toy / "gguf" / name)
    numbers = [  # where each length, type, count, value, shape and offset is
        field.offset + sum(part.nbytes for part in field.parts[:index])
        for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:12])]
        for index in range(min(len(field.parts), 7))
    ]

    @settings(max_examples=70)
    @given(st.data())
    def check(draws):
        (tmp_path / name).write_bytes(
            draws.draw(damaged(data, st.sampled_from(numbers) | st.integers(0, reader.data_offset)))
        )
        loads_or_is_refused(model, mmproj=tower)

    check()


def test_a_damaged_safetensors_file_loads_or_is_refused(small, copy_of):
    path = copy_of(small) / "model.safetensors"
    load(small, context=64, dtype="float32").close()
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    numbers = st.sampled_from([*EXTREMES, -1, 1.5, None, "8", 16, 64])
    values = st.lists(numbers, max_size=3) | numbers | st.sampled_from(["U8", "I32", "F8_E4M3", "F32", "F4"])

    def edited(name, key, value):
        text = json.dumps(header | {name: header[name] | {key: value}}).encode()
        return len(text).to_bytes(8, "little") + text + data[8 + length :]

    edits = st.builds(
        edited, st.sampled_from(sorted(header)), st.sampled_from(["dtype", "shape", "data_offsets"]), values
    )

    @settings(max_examples=200)
    @given(st.data())
    def check(draws):
        path.write_bytes(draws.draw(edits | damaged(data, st.integers(0, 8) | st.integers(0, length))))
        loads_or_is_refused(path.parent)

    check()


@pytest.mark.slow
def test_a_config_with_an_odd_value_loads_or_is_refused(small, copy_of):
    path = copy_of(small) / "config.json"
    load(small, context=64, dtype="float32").close()
    config = json.loads(path.read_text())
    keys = [(section, key) for section in ("text_config", "vision_config") for key in config[section]]

    @settings(max_examples=100)
    @given(st.sampled_from(keys), st.sampled_from([*EXTREMES, -1, 0.5, 1e308, None, "x", [], {}, True]))
    def check(place, value):
        path.write_text(json.dumps(config | {place[0]: config[place[0]] | {place[1]: value}}))
        loads_or_is_refused(path.parent)

    check()


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"shape": [0, 10**20]}, "too large"),
        ({"shape": [0, 2**31, 2**31, 2**31]}, "too large"),
        ({"shape": [0] + [2] * 1000}, "dimensions"),
        ({"shape": [0], "note": [[]] * 600_000}, "too many values"),
    ],
)
def test_a_safetensors_header_with_absurd_sizes_is_refused(small, copy_of, entry, reason):
    path = copy_of(small) / "model.safetensors"
    text = json.dumps({"empty": {"dtype": "U8", "data_offsets": [0, 0]} | entry}).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    with pytest.raises(InputError, match=f"is damaged: .*{reason}"):
        load(path.parent)
