import pytest
from support import stored


@pytest.fixture(scope="session")
def web_folder(tmp_path_factory):
    """The files of `support.stored`. No test changes these."""
    return stored.write(tmp_path_factory.mktemp("web"))


@pytest.fixture(scope="session")
def web_bucket(store, web_folder):
    """A private copy of them, which no test changes either."""
    return store.bucket(web_folder)


@pytest.fixture(scope="session")
def public_web_bucket(store, web_folder):
    bucket = store.bucket(web_folder)
    bucket.make_public()
    return bucket
