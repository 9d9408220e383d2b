import gc


def pytest_collection_finish():
    """Or each forked rank searches all that the imports have made for models, and copies it."""
    gc.freeze()
