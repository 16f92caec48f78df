from folder_fixtures import data, fresh_start  # noqa: F401
