"""Rewrite what `hedgerow list` shows from the components: `python .ci/write_catalogue.py`."""

import io
from contextlib import redirect_stdout

from hedgerow.cli.catalogue import BUILT_IN, print_catalogue

with redirect_stdout(io.StringIO()) as text:
    print_catalogue()
BUILT_IN.write_text(text.getvalue(), encoding="utf-8")
