"""Manifests, vars and exclusion files, read without pytest."""

import codecs

import pytest
from harness import SHARED, needs_shared

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.spec.exclusions import read_exclusions
from pytest_ortrocm.spec.filling import fill_in
from pytest_ortrocm.spec.manifest import read_manifest
from pytest_ortrocm.spec.variables import EmptyVar

SUITE = '[suites.a]\nscript = "train.py"\n'


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "train.py").touch()
        (tmp_path / "suites.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_manifest(tmp_path / "suites.toml", taken={"skip"})

    return read


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (SUITE + "gpu = 2", "suite 'a': unknown key 'gpu'; did you mean 'gpus'?"),
        (SUITE + 'gpus = "2"', "suite 'a': key 'gpus': expected a whole number from 0 to 4096 or 'all', not '2'"),
        (SUITE + "gpus = true", "key 'gpus': expected a whole number"),
        (SUITE + "gpus = 2", "key 'launcher' is needed with gpus = 2"),
        (SUITE + 'gpus = "all"', "key 'launcher' is needed"),
        (SUITE + 'launcher = "mpiexec"', "key 'launcher': unknown value 'mpiexec'"),
        (SUITE + 'launcher = "direct"\nranks = 2', "key 'ranks': the launcher direct starts one process"),
        (SUITE + 'launcher = "mpirun"\nnodes = 2\ngpus = 3', "3 cannot be spread evenly over 2 nodes"),
        ('[suites.a]\ngtest = "train.py"\nargs = ["--gtest_output=xml"]', "--gtest_output is set for each launch"),
        ('[suites.a]\ngtest = "train.py"\nargs = ["--gtest_filter=A"]\nfilter = "B"', "both select tests"),
        (SUITE + "min_gpus = 2", "key 'min_gpus' goes with"),
        (SUITE + "timeout = nan", "key 'timeout': expected a number"),
        (SUITE + "timeout = 0", "key 'timeout': expected seconds"),
        (SUITE + "min_vram = 32", "key 'min_vram': expected a size with its unit"),
        (SUITE + 'args = "-x"', "key 'args': expected a list"),
        (SUITE + 'args = ["{rank}"]', "key 'args': unknown var {rank}; did you mean 'ranks'?"),
        (SUITE + "args = ['{\"a\": 1}']", "write {{ for a brace"),
        (SUITE + 'env = {HIP_VISIBLE_DEVICES = "0"}', "HIP_VISIBLE_DEVICES is set for each launch"),
        (SUITE + 'requires = ["scikit-learn"]', "key 'requires': expected a module's name"),
        (
            SUITE + 'command = ["true"]',
            "exactly one of the keys pytest, script, command, gtest; it has script and command",
        ),
        (SUITE + 'filter = "A.*"', "key 'filter' is for gtest suites only"),
        (SUITE + 'cwd = "train.py"', "is not a folder"),
        ('[suites.a]\nscript = "trian.py"', "trian.py does not exist; did you mean 'train.py'?"),
        ('[suites.a]\ncommand = "make check"', "key 'command': expected a list of words"),
        ('[suites.a]\ncommand = ["./gone"]', "gone does not exist"),
        ('[suites.skip]\nscript = "train.py"', "suite 'skip': a suite's name is a marker"),
        ('[suites.a-b]\nscript = "train.py"', "suite 'a-b': expected a name"),
        ("[suite.a]", "unknown key 'suite'; did you mean 'suites'?"),
        ("[defaults]\ntimout = 1\n" + SUITE, "[defaults]: unknown key 'timout'"),
        ('[vars]\na = "{b}"\nb = "{a}"\n' + SUITE, "vars refer to each other"),
        ("[vars]\ngpus = 1\n" + SUITE, "'gpus' is built in"),
        ("[vars]\nbatch = 1\n[vars.MI100_32G]\nbach = 2\n" + SUITE, "MI100_32G: unknown key 'bach'"),
        (SUITE + "gpus = ", "not valid TOML"),
        ("", "has no [suites.NAME] table"),
        (b"# caf\xe9\n", "line 1: not UTF-8"),
    ],
)
def test_a_wrong_manifest_names_the_file_the_place_and_the_cause(read, tmp_path, text, error):
    with pytest.raises(InputError) as raised:
        read(text)
    assert str(raised.value).startswith(f"{tmp_path / 'suites.toml'}: ")
    assert error in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_on_windows_reads_like_a_clean_one(read, encoding):
    assert read(SUITE.replace("\n", "  \r\n").encode(encoding)).suites == read(SUITE).suites


def test_defaults_are_replaced_except_env_which_merges(read):
    text = '[defaults]\nargs = ["x"]\ntimeout = 5\nenv = {A = 1, B = "b"}\n' + SUITE + 'args = []\nenv = {B = "own"}'
    suite = read(text + '\nmin_vram = "1.5 GiB"').suites["a"]
    assert (suite.args, suite.timeout, dict(suite.env), suite.min_vram) == ((), 5, {"A": "1", "B": "own"}, 3 * 2**29)


def filled(manifest, shell=None, sku="cpu", **given):
    return fill_in(
        manifest.suites["a"], manifest.variables(given, {"gpus": "2", "sku": sku}, shell or manifest.path.parent)
    )


def test_an_empty_var_drops_its_entry_or_else_stops_the_suite(read):
    head = '[vars]\ndata = ""\nmnist = "{data}/mnist"\n' + SUITE
    manifest = read(head + 'args = ["{{{gpus}}}", ["--data", "{mnist}"]]\nenv = {D = "{data}", E = ""}')
    assert (filled(manifest).args, filled(manifest).env) == (("{2}",), (("E", ""),))
    assert filled(manifest, data="/d{x}").args == ("{2}", "--data", "/d{x}/mnist")
    for use in ('args = ["{mnist}"]', 'needs = ["mnist"]', 'cwd = "{mnist}"'):
        with pytest.raises(EmptyVar, match=r"^data$"):
            filled(read(head + use))


def test_a_relative_path_means_what_it_does_where_it_was_written(read, tmp_path):
    (shell := tmp_path / "shell").joinpath("data").mkdir(parents=True)
    manifest = read('[vars]\nb = "../build"\nd = ""\nm = ""\n[suites.a]\ngtest = "{b}/t"\nargs = ["--d={d}", "{m}"]')
    assert filled(manifest, shell, d="data", m="base").target == (str(tmp_path.parent / "build/t"),)
    suite = filled(manifest, shell, b="out", d="data/new.csv", m="org/bert")
    assert (suite.target, suite.args) == ((str(shell / "out/t"),), (f"--d={shell}/data/new.csv", "org/bert"))


def test_vars_can_differ_by_gpu_model(read):
    manifest = read('[vars]\nn = 1\n[vars."MI2*"]\nn = 2\n[vars.MI250_64G]\nn = 3\n' + SUITE + 'args = ["{n}"]')
    assert [filled(manifest, sku=sku).args[0] for sku in ("MI100_32G", "MI210_64G", "MI250_64G")] == ["1", "2", "3"]
    assert filled(manifest, sku="MI250_64G", n="9").args == ("9",)


@pytest.fixture
def exclusions(tmp_path):
    text = """\
        # a comment
        test_grad[fp32]   # flaky on Tuesdays
        *grad*
        ddp
        zero::*
        test_a#b
        [gfx94*]  # only there
        Conv.?d
        [*]
        Last.One"""
    (tmp_path / "x.txt").write_bytes(codecs.BOM_UTF8 + text.replace("\n", " \r\n").encode())
    return read_exclusions([tmp_path / "x.txt"])


def test_only_star_and_question_mark_are_special(exclusions):
    assert exclusions.of_case("test_grad[fp32]", [], []) == "excluded by x.txt:2: flaky on Tuesdays"
    excluded = {name: bool(exclusions.of_case(name, [], [])) for name in ("test_a#b", "test_a", "Last.One", "LastxOne")}
    assert excluded == {"test_a#b": True, "test_a": False, "Last.One": True, "LastxOne": False}


def test_a_suite_is_excluded_only_by_its_exact_name(exclusions):
    assert [bool(exclusions.of_suite(name, [])) for name in ("ddp", "zero", "autograd")] == [True, True, False]


def test_a_section_limits_entries_to_an_architecture(exclusions):
    assert [bool(exclusions.of_case("Conv.2d", [], [arch])) for arch in ("gfx942", "gfx90a")] == [True, False]


def test_an_id_pasted_with_its_colours_matches(tmp_path):
    (tmp_path / "x.txt").write_text("\x1b[31ma.py::\x1b[1mtest_a\x1b[0m\n")
    assert read_exclusions([tmp_path / "x.txt"]).of_case("test_a", ["a.py::test_a"], []) == "excluded by x.txt:1"


def test_a_broken_section_names_its_line(tmp_path):
    (tmp_path / "x.txt").write_text("a\n[gfx90a\n")
    with pytest.raises(InputError, match=r"x\.txt: line 2: expected one architecture"):
        read_exclusions([tmp_path / "x.txt"])


@needs_shared
def test_onnx_runtimes_own_lists():
    lists = [read_exclusions([path]) for path in sorted((SHARED / "excluded-tests").iterdir())]
    assert [len(exclusions.entries) for exclusions in lists] == [131, 15]
    assert all(exclusions.of_case("GatherOpTest.Gather_invalid_index_cpu", [], []) for exclusions in lists)


def test_a_models_vars_apply_in_either_letter_case(read, tmp_path):
    manifest = read('[vars]\nsize = 4\n[vars."MI2*"]\nsize = 64\n' + SUITE)
    assert manifest.variables({}, {"sku": "mi210"}, tmp_path).text("{size}", None) == "64"
