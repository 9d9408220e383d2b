import pytest

pytest.register_assert_rewrite("diff_command")


@pytest.fixture
def diff():
    """Runs `rankwise diff --json`."""
    import diff_command

    return diff_command.diff


@pytest.fixture
def save(tmp_path):
    """Saves under a file name, with the library that its extension stands for."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)

    def to_file(name, state, **options):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        if path.suffix == ".safetensors":
            save_file({key: value.contiguous().clone() for key, value in state.items()}, path)
        else:
            torch.save(state, path, **options)
        return path

    return to_file
