import pytest
from support import jupyter


@pytest.fixture(scope="module")
def browser():
    with jupyter.browser() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """A laptop's window. An error in the viewer's script fails the test."""
    context, errors = browser.new_context(viewport={"width": 1280, "height": 720}), []
    context.set_default_timeout(90_000)
    context.on("weberror", lambda error: errors.append(error.error.stack or ""))
    yield context.new_page()
    context.close()
    assert not [error for error in errors if "blob:" in error or "file:" in error]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jupyter")
    with jupyter.server(folder) as address:
        yield folder, address
