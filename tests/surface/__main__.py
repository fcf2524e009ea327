"""Write public.yaml again. It refuses to drop or change a promise, unless told that it was never released."""

import argparse
import sys

from tests.surface import promises
from tests.surface.gathering import surface

parser = argparse.ArgumentParser(prog="python -m tests.surface", description=__doc__)
parser.add_argument("--unreleased", action="store_true", help="what this breaks is in no release")
unreleased = parser.parse_args().unreleased
promised, actual = promises.load(), surface()
if (broken := list(promises.broken(promised, actual))) and not unreleased:
    sys.exit("\n".join([*broken, "Nothing was written. Put these back; or, if no release had them, add --unreleased."]))
print(
    *(f"broken: {each}" for each in broken), *(f"new: {each}" for each in promises.unlisted(promised, actual)), sep="\n"
)
promises.save(actual)
