from tests.adapters.project import project  # noqa: F401
