"""Projects with what the generator does not make."""

from comparison import Sample

CHILDREN = Sample(
    {
        "cases/test_children.py": """
        import concurrent.futures, multiprocessing, os, sys
        import probe, pytest

        STATE = []
        methods = pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])

        def child(action, queue):
            queue.put((os.environ.get("SET_LATE"), len(STATE), os.getcwd()))
            exec(action)

        @methods
        @pytest.mark.parametrize("action", ["pass", "assert 0"])
        def test_process(method, action, monkeypatch, tmp_path):
            monkeypatch.setenv("SET_LATE", "1")
            monkeypatch.setattr(sys.modules[__name__], "STATE", [1])
            monkeypatch.chdir(tmp_path)
            context = multiprocessing.get_context(method)
            queue = context.SimpleQueue()
            process = context.Process(target=child, args=(action, queue))
            process.start()
            late, state, folder = queue.get()
            process.join()
            probe.ran(late, state, folder == str(tmp_path), process.exitcode)
            assert process.exitcode == 0

        @methods
        def test_pool(method, monkeypatch):
            monkeypatch.setenv("SET_LATE", "1")
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
                probe.ran(pool.submit(abs, -2).result())
                pool.submit(int, "x").result()
        """
    }
)

STATE = Sample(
    {
        "conftest.py": """
        import pytest

        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(item, call):
            report = yield
            setattr(item, f"report_of_{call.when}", report)
            if "incremental" in item.keywords and report.failed:
                item.parent.has_failed = True
            return report

        def pytest_runtest_setup(item):
            if getattr(item.parent, "has_failed", False):
                pytest.xfail("an earlier step failed")
        """,
        "cases/test_steps.py": """
        import logging, threading
        import probe, pytest

        SEEN = []

        @pytest.mark.incremental
        class TestSteps:
            def test_first(self): probe.ran()
            def test_second(self): probe.ran(); assert 0
            def test_third(self): probe.ran()

        @pytest.fixture(scope="module")
        def once():
            SEEN.append("set up")

        @pytest.fixture
        def after_failure(request):
            yield
            probe.ran(request.node.report_of_call.outcome)

        def test_fails(once, after_failure): assert 0
        @pytest.mark.skip
        def test_skipped(once): pass
        def test_kept(once, after_failure): probe.ran(SEEN)

        def test_captures(capsys, caplog, recwarn):
            print("said")
            logging.getLogger().warning("logged")
            probe.ran(capsys.readouterr().out, caplog.messages)

        @pytest.mark.xfail
        def test_only_its_teardown_fails(request): request.addfinalizer(probe.break_own)
        def test_both_fail(request): request.addfinalizer(probe.break_own); assert 0
        def test_skips_and_then_fails(request): request.addfinalizer(probe.break_own); pytest.skip("no")

        def test_reads_input():
            probe.ran()
            input()

        async def test_never_awaited(): probe.ran()

        @pytest.mark.filterwarnings("error")
        def test_thread_fails():
            thread = threading.Thread(target=lambda: 1 / 0)
            thread.start()
            thread.join()
        """,
    },
    ini=["markers = incremental"],
    workers=1,
)

_PASSES = "import probe, pytest\ndef test_passes(): probe.ran()\n"

# In each of these, one thing alone decides the exit status.
ENDINGS = {
    "all-skipped": Sample({"cases/test_a.py": "import pytest\ndef test_a(): pytest.skip('no')"}),
    "import-error": Sample({"cases/test_a.py": _PASSES, "cases/test_b.py": "import no_such_module"}),
    "exit": Sample({"cases/test_a.py": _PASSES + "def test_exits(): pytest.exit('enough')"}, stops=True),
    "stop": Sample(
        {"cases/test_a.py": _PASSES + "def test_stops(request): request.session.shouldstop = 'enough'"}, stops=True
    ),
    # The last test has a launch of its own, so there the module ends after the xfail.
    "teardown-beside-xfail": Sample(
        {
            "cases/test_a.py": "import probe, pytest\n"
            + "@pytest.fixture(scope='module')\ndef server(): yield; probe.break_shared('server')\n"
            + "@pytest.mark.xfail\ndef test_known_bug(server): probe.ran(); assert 0\n"
            + "@pytest.mark.rocm(isolate=True)\ndef test_passes(): probe.ran()"
        },
        ini=["markers = rocm"],
    ),
    "teardown-after-xfail": Sample(
        {
            "cases/test_a.py": _PASSES
            + "@pytest.fixture(scope='module')\ndef server(): yield; probe.break_shared('server')\n"
            + "@pytest.mark.xfail\ndef test_known_bug(server): probe.ran(); assert 0\n"
        }
    ),
    "session-teardown": Sample(
        {
            "cases/test_a.py": _PASSES
            + "@pytest.fixture(scope='session', autouse=True)\ndef server(): yield; probe.break_shared('server')\n"
            + "@pytest.mark.skip\ndef test_skipped(): pass"
        }
    ),
}
