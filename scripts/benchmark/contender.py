"""One contender's turn: `contender.py MODULE.FUNCTION ARGUMENTS_JSON RESULT_FILE`."""

import importlib
import json
import sys
import warnings
from pathlib import Path

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    module, function = sys.argv[1].split(".")
    measure = getattr(importlib.import_module(f"scripts.benchmark.{module}"), function)
    Path(sys.argv[3]).write_text(json.dumps(measure(*json.loads(sys.argv[2]))))
