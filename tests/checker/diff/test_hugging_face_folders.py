"""Folders that transformers wrote."""

import json
import shutil

import pytest
import torch

TENSORS = 28


@pytest.fixture(scope="module")
def model():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 8, "n_positions": 8, "vocab_size": 11}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


@pytest.fixture
def whole(model, tmp_path):
    model.save_pretrained(tmp_path / "whole")
    return tmp_path / "whole"


@pytest.fixture
def sharded(model, tmp_path):
    model.save_pretrained(tmp_path / "sharded", max_shard_size=3000)
    return tmp_path / "sharded"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_reads_shards_with_or_without_their_index(diff, whole, sharded):
    index = sharded / "model.safetensors.index.json"
    diff(whole, sharded).assert_equal(TENSORS)
    diff(whole, index).assert_equal(TENSORS)
    index.unlink()
    diff(whole, sharded).assert_equal(TENSORS)
    second = next(sharded.glob("model-00002-*"))
    second.unlink()
    diff(whole, sharded).assert_refused(second.name, "missing")


def test_follows_the_index_past_stray_files(diff, save, whole, sharded):
    save("sharded/model.safetensors", {"transformer.wte.weight": torch.zeros(11, 8)})
    outcome = diff(whole, sharded)
    outcome.assert_equal(TENSORS)
    assert "did not read model.safetensors" in outcome.notes


def test_passes_over_an_index_whose_shards_are_all_gone(diff, whole, sharded):
    shutil.copy(sharded / "model.safetensors.index.json", whole)
    outcome = diff(sharded, whole)
    outcome.assert_equal(TENSORS)
    assert "none of the shards" in outcome.notes
    shutil.copy(next(sharded.glob("model-00001-*")), whole)
    diff(sharded, whole).assert_refused("missing")


@pytest.mark.parametrize("family", ["t5", "bert"])
def test_finds_ties_in_a_copy_that_shares_no_storage(diff, save, family, tmp_path):
    import transformers as hf

    if family == "t5":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        tied = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=8, **sizes))
        head = "lm_head.weight"
    else:
        sizes = {"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        tied = hf.BertForMaskedLM(hf.BertConfig(vocab_size=8, hidden_size=8, **sizes))
        head = "cls.predictions.decoder.weight"
    folder = tmp_path / "tied"
    tied.save_pretrained(folder)
    state = {name: value.bfloat16() for name, value in tied.state_dict().items()}
    diff(folder, save("a.pt", state)).assert_equal(len(state))
    drifted = state | {head: state[head] + 1, "extra.bias": torch.zeros(8).bfloat16()}
    assert diff(folder, save("a.pt", drifted)).causes == {head: "missing", "extra.bias": "missing"}


def test_reads_json_as_people_save_it(diff, whole, sharded):
    for path in sharded.glob("*.json"):
        backwards = dict(reversed(json.loads(path.read_text()).items()))
        path.write_text(json.dumps(backwards, indent="\t"), encoding="utf-8-sig", newline="\r\n")
    diff(whole, sharded).assert_equal(TENSORS)


def test_an_index_that_does_not_fit_its_shards_is_named(diff, whole, sharded):
    index = sharded / "model.safetensors.index.json"
    first = next(sharded.glob("model-00001-*")).name
    for file, words in [
        ("gone.safetensors", ["gone.safetensors is missing"]),
        ("../whole/model.safetensors", ["not a file within its folder"]),
        (first, [first, 'lacks tensor "w"']),
        (7, ['"w"']),
    ]:
        edit_json(index, weight_map={"w": file})
        diff(whole, sharded).assert_refused(index.name, *words)


def test_reads_pytorch_model_bin_with_its_head_and_masks(diff, save, model, whole):
    masks = {"transformer.h.0.attn.bias": torch.ones(8, 8), "h.0.attn.masked_bias": torch.ones(())}
    old = save("old/pytorch_model.bin", model.state_dict() | masks).parent
    save("old/training_args.bin", {"lr": 1})
    for outcome in (diff(whole, old), diff(old, whole)):
        outcome.assert_equal(TENSORS + 1)
        assert "as they are tied" in outcome.notes
        assert "skipped 2 tensors: GPT-2's constant masks" in outcome.notes


def test_matches_the_base_model_and_a_nested_state_dict(diff, save, model, whole, tmp_path):
    model.transformer.save_pretrained(tmp_path / "base")
    diff(whole, tmp_path / "base").assert_equal(TENSORS)
    diff(whole, save("a.pt", {"state_dict": model.state_dict()})).assert_equal(TENSORS + 1)


def test_a_head_that_contradicts_the_config_is_reported(diff, save, model, whole):
    state = model.state_dict()
    twice = save("twice/model.safetensors", state).parent
    shutil.copy(whole / "config.json", twice)
    diff(whole, twice).assert_equal(TENSORS + 1)

    save("twice/model.safetensors", state | {"lm_head.weight": torch.randn(11, 8)})
    assert "config.json ties the two" in diff(whole, twice).finding("lm_head.weight")["detail"]
    assert diff(twice, twice).causes == {"lm_head.weight": "replicas_differ"}
    files = whole / "model.safetensors", twice / "model.safetensors"
    assert diff(*files).causes == {"lm_head.weight": "missing"}

    edit_json(whole / "config.json", tie_word_embeddings=False)
    assert diff(whole, save("a.pt", state)).causes == {"lm_head.weight": "missing"}
    assert diff(whole, whole).causes == {"lm_head.weight": "missing"}


def test_a_folder_without_readable_weights_is_named(diff, whole, tmp_path):
    diff(whole, tmp_path).assert_refused("holds no weights", "whole")
    diff(whole, tmp_path / "nope").assert_refused("nope does not exist")
    (tmp_path / "tf_model.h5").write_bytes(b"\x89HDF")
    diff(whole, tmp_path).assert_refused("only tf_model.h5")
