import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"

# The relative error that each example's format causes on normal values.
ERRORS = {"matvec.py": 0.086, "experts.py": 0.013, "fp8.py": 0.065, "attention.py": 0.007}


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_example(name, capsys):
    runpy.run_path(str(EXAMPLES / name))
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(ERRORS[name], rel=0.3)
