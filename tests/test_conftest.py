import subprocess
import sys

from tests.support import ROOT


def test_no_skips_fails_a_skipped_test_and_a_skipped_module(tmp_path):
    (tmp_path / "test_one.py").write_text("import pytest\ndef test(): pytest.skip('no tool')")
    (tmp_path / "test_all.py").write_text("import pytest\npytest.importorskip('not_installed')")
    options = "-p", "tests.conftest", "--no-skips", "--continue-on-collection-errors"
    command = [sys.executable, "-m", "pytest", *options, f"--rootdir={tmp_path}", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "no tool (--no-skips)" in done.stdout
    assert "1 failed, 1 error" in done.stdout
