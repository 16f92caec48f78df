from folder_fixtures import fresh_start  # noqa: F401
