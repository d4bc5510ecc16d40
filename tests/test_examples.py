from pathlib import Path

import pytest
from scripts import run_script, working_in

EXAMPLES = Path(__file__).parents[1] / "examples"
UNSEEN_BY_USERS = (DeprecationWarning, PendingDeprecationWarning, ResourceWarning)


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_runs_and_reports(script, tmp_path, capsys, recwarn):
    with working_in(tmp_path):
        run_script(script)
    printed = capsys.readouterr()
    assert any(letter.isdigit() for letter in printed.out)
    assert "Warning:" not in printed.err
    assert [str(w) for w in recwarn if not issubclass(w.category, UNSEEN_BY_USERS)] == []
