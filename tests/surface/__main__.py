"""Write public.yaml again. It refuses to drop or change a promise, unless told that no released doc showed it."""

import argparse
import sys

from tests.surface import promises
from tests.surface.gathering import surface

parser = argparse.ArgumentParser(prog="python -m tests.surface", description=__doc__)
parser.add_argument("--unpromised", action="store_true", help="no released doc shows what this changes")
unpromised = parser.parse_args().unpromised
promised, actual = promises.load(), surface()
if (broken := list(promises.broken(promised, actual))) and not unpromised:
    sys.exit("\n".join([*broken, "Nothing was written. If no released doc shows these, add --unpromised."]))
print(
    *(f"broken: {each}" for each in broken), *(f"new: {each}" for each in promises.unlisted(promised, actual)), sep="\n"
)
promises.save(actual)
