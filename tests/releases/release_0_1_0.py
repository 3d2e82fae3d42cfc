"""Where release 0.1.0 is pinned, and the facts that go with its store."""

import json
from datetime import datetime
from pathlib import Path

FOLDER = Path(__file__).with_name("0.1.0")
REVISION = "0003"
FACTS = json.loads((FOLDER / "facts.json").read_text("utf-8"))
NOW = datetime.fromisoformat(FACTS["now"])
