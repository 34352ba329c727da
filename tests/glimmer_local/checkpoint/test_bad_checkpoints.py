import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from glimmer_local import load
from tests.support.commands import chat_json, refusal

MODULE = "model.language_model.layers.2.mlp.up_proj"


def change_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: t.pop(f"{MODULE}.weight_scale"), f"no tensor {MODULE}.weight_scale"),
        (lambda t: t.pop(f"{MODULE}.weight_packed"), f"no tensor {MODULE}.weight_packed"),
        (lambda t: t.pop("lm_head.weight"), "no tensor lm_head.weight"),
        (lambda t: t.pop("model.vision_tower.ln_post.bias"), "no tensor model.vision_tower.ln_post.bias"),
        (lambda t: t.update({f"{MODULE}.bias": torch.ones(96)}), f"unexpected tensor, {MODULE}.bias"),
        (
            lambda t: t.update({"lm_head.weight": torch.ones(5, 64)}),
            "[5, 64], but the model's settings imply [512, 64]",
        ),
        (lambda t: t.update({f"{MODULE}.weight_packed": torch.ones(96, 8).int()}), "is stored as int32"),
        (lambda t: t.update({f"{MODULE}.weight_zero_point": torch.ones(1)}), "unexpected tensor"),
        (lambda t: t.update({"model.layers.0.post_attn_norm.weight": torch.ones(64)}), "legacy tensor names"),
    ],
)
def test_a_wrong_tensor_is_named(small, copy_of, change, named):
    assert named in refusal("chat", "Hi", "-m", change_tensors(copy_of(small), change))


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("model.safetensors", lambda data: data[:-1], "bytes"),
        ("model.safetensors", lambda data: b"", "no safetensors header"),
        ("model.safetensors", lambda data: b"\xff" * 64, "no safetensors header"),
        ("model.safetensors", lambda data: data.replace(b"shape", b"shapf", 1), "header makes no sense"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", None, "No such file"),
        ("config.json", lambda data: data[:-5], "not valid JSON"),
        ("config.json", lambda data: data.replace(b'"muse_glimmer"', b'"qwen3"'), 'model_type is "qwen3"'),
        ("config.json", lambda data: data.replace(b'"qk_scale_factor"', b'"q"'), "qk_scale_factor is missing"),
        ("config.json", lambda data: data.replace(b'"default"', b'"yarn"'), 'rope_type is "yarn"'),
        ("config.json", lambda data: b'{"use_ij_pos_encoding": true,' + data[1:], "use_ij_pos_encoding is true"),
        ("config.json", lambda data: b'{"video_compression_ratio": 2,' + data[1:], "video_compression_ratio is 2"),
        ("config.json", lambda data: b'{"quantization_config": {"quant_method": "awq"},' + data[1:], 'is "awq"'),
        ("config.json", None, "has no"),
        ("tokenizer.json", lambda data: data[:100], "Cannot read"),
        ("processor_config.json", None, "--text-only"),
    ],
)
def test_a_wrong_file_is_named(small, copy_of, name, change, named):
    path = copy_of(small) / name
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    message = refusal("chat", "Hi", "-m", path.parent)
    assert name in message
    assert named in message


def test_a_pickle_is_never_opened(small, copy_of):
    folder = copy_of(small)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pytorch_model.bin is a pickle" in refusal("chat", "Hi", "-m", folder)


def test_an_index_cannot_point_outside_its_folder(small, copy_of):
    folder = copy_of(small)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../a.safetensors"}}))
    assert "not a safetensors file beside it" in refusal("chat", "Hi", "-m", folder)


def test_weights_that_give_nan_are_an_error_and_not_an_answer(small, copy_of):
    folder = change_tensors(copy_of(small), lambda t: t[f"{MODULE}.weight_global_scale"].fill_(torch.nan))
    assert "not a number" in refusal("chat", "Hi", "-m", folder, status=1)


def test_text_only_needs_no_vision_weights(small, copy_of):
    folder = change_tensors(copy_of(small), lambda t: [t.pop(name) for name in list(t) if "vision" in name])
    assert "--text-only" in refusal("chat", "Hi", "-m", folder)
    flags = ("Hi", "--max-tokens", 4)
    assert chat_json(*flags, "-m", folder, "--text-only")["token_ids"] == chat_json(*flags, "-m", small)["token_ids"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_floats_and_files_saved_on_windows_load(small_bf16, copy_of, dtype):
    folder = change_tensors(copy_of(small_bf16), lambda t: t.update({name: t[name].to(dtype) for name in t}))
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    flags = ("Hi", "--max-tokens", 4, "--dtype", "float32")
    assert chat_json(*flags, "-m", folder)["token_ids"] == chat_json(*flags, "-m", small_bf16)["token_ids"]


@pytest.mark.parametrize("scales_shape", [(1,), (512, 1), (4, 1)], ids=["for the table", "for each row", "for blocks"])
def test_an_embedding_table_in_fp8_is_read_a_few_rows_at_a_time(small, copy_of, scales_shape):
    name = "model.language_model.embed_tokens.weight"
    path = copy_of(small) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    codes = tensors[name].to(torch.float8_e4m3fn)
    scales = 1 + torch.rand(scales_shape, generator=torch.Generator().manual_seed(0))
    values = codes.float() * scales.view(-1, 1).repeat_interleave(len(codes) // len(scales), 0)
    rows = []
    for stored in ({name: codes, f"{name}_scale": scales}, {name: values}):
        save_file(tensors | stored, path)
        with load(path.parent, text_only=True) as model:
            rows.append(model._engine.runner.spec.embedding.rows([300, 5, 511]))
    assert torch.equal(*rows)
