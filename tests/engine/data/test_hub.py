import hashlib
import http.server
import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from python_steps.main import run
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

DATA = Path(__file__).parents[3] / "src/engine/data"

WORDS = ["the", "thé", "a", "cat's", "日本", "12345", " ", " ", " ", "  ", "\n", "\n\n", "\t", "."]
TEXT = "".join(random.Random(0).choices(WORDS, k=20_000))


def trained(style):
    tokenizer = Tokenizer(models.BPE())
    if style == "gpt2":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:  # marks its start, and merges across words
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"]
    )
    tokenizer.train_from_iterator([TEXT[:5000]], trainer)
    return tokenizer


def ids_of(folder, text):
    (folder / "text").write_bytes(text)
    assert run("tokenize", str(folder / "ids.npy"), str(folder), str(folder / "text"))[0] == 0
    return np.load(folder / "ids.npy").tolist()


@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_text_in_pieces_gets_the_ids_of_the_whole(style, tmp_path, monkeypatch):
    monkeypatch.setattr("python_steps.text.PIECE", 300)
    tokenizer = trained(style)
    expected = tokenizer.encode(TEXT).ids
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=1000)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert ids_of(tmp_path, TEXT.encode()) == expected
    assert ids_of(tmp_path, TEXT.replace("\n", "\r\n").encode("utf-16")) == expected
    assert ids_of(tmp_path, b"") == []


@pytest.mark.slow
def test_vocabulary_and_merges_give_the_ids_of_transformers(tmp_path):
    from transformers import GPT2Tokenizer

    trained("gpt2").model.save(str(tmp_path))
    text = f"{TEXT}<|endoftext|>{TEXT}"
    assert ids_of(tmp_path, text.encode()) == GPT2Tokenizer.from_pretrained(tmp_path).encode(text)


class Mirror(http.server.BaseHTTPRequestHandler):
    """Serves the one model "us/sharded" as the hub would."""

    def do_HEAD(self):
        repository, _, rest = self.path.partition("/resolve/")
        body = (
            self.server.files.get(rest.partition("/")[2]) if repository == "/us/sharded" else None
        )
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("Content-Length", len(body or b""))
        if body:
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
        else:
            known = repository == "/us/sharded"
            self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *args):
        pass


@pytest.fixture
def download(tmp_path):
    """Runs a step against a mirror, and gives the downloaded files' names or the refusal."""
    server = http.server.HTTPServer(("127.0.0.1", 0), Mirror)
    names = ["config.json", "tokenizer.json", "1.safetensors", "2.safetensors", "pytorch_model.bin"]
    server.files = {name: name.encode() for name in names}
    index = b'{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}'
    server.files["model.safetensors.index.json"] = index
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    environment = {"PATH": os.defpath, "HF_HOME": str(tmp_path), "HF_ENDPOINT": endpoint}

    def download(step, name, without=None):
        server.files.pop(without, None)
        command = [
            sys.executable,
            "-m",
            "python_steps.main",
            step,
            name,
            "tokenizer.json",
            "vocab.json",
        ]
        result = subprocess.run(command, cwd=DATA, env=environment, capture_output=True, text=True)
        return result.stdout if result.returncode else set(os.listdir(result.stdout))

    yield download
    server.shutdown()
    server.server_close()


def test_only_what_we_read_is_downloaded(download):
    small = {"config.json", "tokenizer.json"}
    weights = {"model.safetensors.index.json", "1.safetensors", "2.safetensors"}
    assert download("download-without-weights", "us/sharded") == small
    assert download("download", "us/sharded") == small | weights


def test_what_the_hub_lacks_is_named(download):
    assert "us/other is neither a folder nor a model on the hub" in download("download", "us/other")
    assert "names 2.safetensors" in download("download", "us/sharded", without="2.safetensors")
