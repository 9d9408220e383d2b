"""Downloads a model."""

from pathlib import Path

from python_steps.files import Refusal, read_json


def download(name: str, tokenizer_files: list[str], with_weights: bool) -> Path:
    """Fills the hub's cache, and returns the snapshot's folder."""
    from huggingface_hub import errors, hf_hub_download

    files: list[Path] = []

    def fetch(file: str) -> bool:
        revision = files[0].parent.name if files else None
        try:
            files.append(Path(hf_hub_download(name, file, revision=revision)).absolute())
        except errors.RepositoryNotFoundError:
            raise
        except Exception as error:
            # Mirrors answer with a bare 404. Without an answer, the file may well exist.
            answer = getattr(error.__cause__ or error, "response", getattr(error, "response", None))
            if answer is None or answer.status_code != 404:
                raise
            return False
        return True

    def fetch_weights(file: str) -> bool:
        if fetch(file):
            return True
        if not fetch(f"{file}.index.json"):
            return False
        for shard in sorted(set(read_json(files[-1])["weight_map"].values())):
            if not fetch(shard):
                raise Refusal(f"the index of {name} names {shard}, which the hub does not have")
        return True

    try:
        if not fetch("config.json"):
            raise Refusal(f"{name} is not a folder, and the hub has no config.json by that name")
        for file in [*tokenizer_files, "generation_config.json"]:
            fetch(file)
        if with_weights and not any(map(fetch_weights, ["model.safetensors", "pytorch_model.bin"])):
            raise Refusal(f"{name} has neither model.safetensors nor pytorch_model.bin on the hub")
    except errors.GatedRepoError:
        raise Refusal(f"{name} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise Refusal(
            f"{name} is neither a folder nor a model on the hub: "
            "check the spelling, or set HF_TOKEN if it is private"
        ) from None
    except (Refusal, ImportError):
        raise
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise Refusal(
            f"{name} is not a folder, and the hub did not deliver it ({reason}): "
            "check the spelling and the network, or give a folder"
        ) from None
    return files[0].parent
