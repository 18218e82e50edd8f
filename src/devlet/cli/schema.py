"""`devlet schema`."""

import json


def schema() -> None:
    """Print the config file's JSON Schema, for editors.

    Example: devlet schema > devlet.schema.json
    """
    from devlet.config.json_schema import config_schema

    print(json.dumps(config_schema(), indent=2))
