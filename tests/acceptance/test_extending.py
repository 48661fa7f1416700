"""What docs/architecture.md says about adding things is enough."""

import re
import shutil

from harness import ROOT


def test_a_launcher_is_one_file_and_one_line(project):
    page = (ROOT / "docs/architecture.md").read_text()
    name, source = re.search(r"^```python\n# (\S+\.py)\n(.*?)^```", page, re.M | re.S).groups()
    line = re.search(r"add the line `(.*?)` to `LAUNCHERS`", page)[1]
    copy = project.private / "copy"
    shutil.copytree(ROOT / "pytest_ortrocm", copy / "pytest_ortrocm")
    (copy / name).write_text(source)
    extensions = copy / "pytest_ortrocm/spec/extensions.py"
    extensions.write_text(extensions.read_text().replace("LAUNCHERS = {", f"LAUNCHERS = {{{line}"))
    project.setenv("PYTHONPATH", str(copy))

    project.code(
        "test_it.py",
        """
        import pytest
        @pytest.mark.rocm(gpus=3, launcher="xargs")
        def test_it(rank, world_size): mark(rank, world_size)
        """,
    )
    assert project.run("--rocm-emulate=3").outcomes == {"test_it": "passed"}
    assert [project.marked(rank) for rank in range(3)] == [3] * 3
    assert project.cli("exec", "--emulate=1", "--launcher=xargs", "--", "true").status == 0
