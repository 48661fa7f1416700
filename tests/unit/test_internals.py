"""Where a private name of pytest, xdist or a plugin has gone, the run stops and names it."""

import sys
from types import SimpleNamespace

import pytest
from _pytest import junitxml, runner, skipping

from pytest_ortrocm.internals import of_plugins, of_pytest, of_xdist


@pytest.fixture
def item(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return pytester.getitem("def test_func(): pass")


# For each: what holds the name, the name, whose it is, and a call that needs it.
NAMES = [
    (lambda item: item.config, "_parser", "pytest", lambda item: of_pytest.parse_known(item.config, [])),
    (lambda item: item.config, "_parser", "pytest", lambda item: of_pytest.option_actions(item.config)),
    (lambda item: item.config._parser, "_groups", "pytest", lambda item: of_pytest.option_groups(item.config)),
    (lambda item: item.config, "_tmp_path_factory", "pytest", lambda item: of_pytest.base_temp(item.config)),
    (lambda item: item.session, "_setupstate", "pytest", lambda item: of_pytest.tear_down_for(item.session, None)),
    (lambda _: runner.SetupState, "teardown_exact", "pytest", lambda item: of_pytest.tear_down_for(item.session, None)),
    (lambda _: runner, "pytest_runtest_protocol", "pytest", lambda item: of_pytest.run_protocol(item, None)),
    (lambda _: skipping, "evaluate_skip_marks", "pytest", of_pytest.held_back_by_marks),
    (lambda _: skipping, "evaluate_xfail_marks", "pytest", of_pytest.held_back_by_marks),
    (lambda _: junitxml, "xml_key", "pytest", lambda item: of_pytest.junit_writer(item.config)),
    (
        lambda item: item.config.pluginmanager.get_plugin("lfplugin"),
        "lastfailed",
        "pytest",
        lambda item: of_pytest.last_failed(item.config),
    ),
    (
        lambda item: item.config.pluginmanager,
        "_inner_hookexec",
        "pluggy",
        lambda item: of_pytest.stop_selecting(item.config),
    ),
]


@pytest.mark.parametrize(("holder", "name", "whose", "call"), NAMES, ids=[entry[1] for entry in NAMES])
def test_a_name_of_pytest(item, holder, name, whose, call):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(holder(item), name)
        with pytest.raises(pytest.UsageError, match=f"relies on {name}, which this version of {whose} does not"):
            call(item)


def fake_config(options=None, plugins=None, **attributes):
    plugins = plugins or {}
    manager = SimpleNamespace(get_plugin=plugins.get, has_plugin=plugins.__contains__)
    return SimpleNamespace(getoption=(options or {}).get, pluginmanager=manager, **attributes)


def test_names_of_other_plugins(monkeypatch):
    monkeypatch.setitem(sys.modules, "pytest_timeout", object())
    monkeypatch.setitem(sys.modules, "hypothesis.core", SimpleNamespace())
    covered = {"cov_source": ["."]}
    calls = [
        ("_env_timeout", of_plugins.timeout_setting, fake_config({"timeout_method": "signal"})),
        ("the plugin _cov", of_plugins.coverage_settings, fake_config(covered)),
        ("cov_controller", of_plugins.coverage_settings, fake_config(covered, {"_cov": object()})),
        ("topdir", of_plugins.coverage_settings, fake_config(covered, {"_cov": SimpleNamespace(cov_controller=1)})),
        ("global_force_seed", of_plugins.seed_hypothesis, 1),
    ]
    for name, call, argument in calls:
        with pytest.raises(pytest.UsageError, match=f"relies on {name}, "):
            call(argument)


def test_names_of_xdist(tmp_path):
    with pytest.raises(pytest.UsageError, match="relies on shouldstop, which this version of pytest-xdist"):
        of_xdist.stop_dealing(fake_config(plugins={"dsession": object()}), "enough")
    factory = SimpleNamespace(getbasetemp=lambda: tmp_path / "elsewhere")
    worker = fake_config({"basetemp": "."}, {"tmpdir": 1}, workerinput={"workerid": "gw0"}, _tmp_path_factory=factory)
    with pytest.raises(pytest.UsageError, match="relies on each worker's temp folder"):
        of_xdist.shared_folder(worker)
    worker.workerinput = {}
    with pytest.raises(pytest.UsageError, match="relies on workerid"):
        of_xdist.shared_folder(worker)
