import functools

import pytest
from variants import write_gguf


@pytest.fixture(scope="session")
def path_of(tmp_path_factory):
    """Gives a variant's GGUF file, which tests must leave as it is."""
    return functools.cache(lambda variant: write_gguf(tmp_path_factory.mktemp("model"), variant))
